import pytest

from primserve import ModelError
from primserve.serving import layout


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_a_repository_holds_models_in_any_layout(tmp_path):
    touch(tmp_path, "flat/model.json", "triton/2/model.onnx", "triton/10/model.onnx", "loose.onnx")
    touch(tmp_path, "7/1/model.onnx", "named/resnet.onnx", "both.onnx", "both/2/model.json")
    touch(tmp_path, "README.md", "docs/notes.json", ".staged/x/model.json")
    found = layout.find_models([tmp_path])
    assert list(found) == ["7", "both", "flat", "loose", "named", "triton"]
    assert found["both"].is_dir()
    assert list(layout.versions(found["triton"])) == [2, 10]
    assert layout.versions(found["flat"]) == {1: tmp_path / "flat"}


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("m", "m"),
        ("m/3/model.onnx", "m"),
        ("flat", "flat"),
        ("flat/model.json", "flat"),
        ("a.b.onnx", "a.b"),
    ],
)
def test_a_path_may_be_one_model(tmp_path, path, name):
    touch(tmp_path, "m/3/model.onnx", "flat/model.json", "a.b.onnx")
    assert layout.find_models([tmp_path / path]) == {name: tmp_path / path}


def test_two_models_of_one_name_are_refused(tmp_path):
    touch(tmp_path, "a/m/model.json", "b/m.onnx")
    with pytest.raises(ModelError, match="two models are called 'm'"):
        layout.find_models([tmp_path / "a", tmp_path / "b"])
