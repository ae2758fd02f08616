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
    assert found["both"].versions() == {1: tmp_path / "both.onnx", 2: tmp_path / "both" / "2"}
    assert list(found["triton"].versions()) == [2, 10]
    assert found["flat"].versions() == {1: tmp_path / "flat"}


def test_a_model_with_a_number_for_a_name_hides_no_other(tmp_path):
    touch(tmp_path, "2024/model.json", "m/1/model.onnx")
    assert list(layout.find_models([tmp_path])) == ["2024", "m"]


def test_a_file_of_any_name_stays_version_one(tmp_path):
    touch(tmp_path, "m/resnet.onnx", "m/2/model.onnx")
    assert list(layout.find_models([tmp_path])["m"].versions()) == [1, 2]


@pytest.mark.parametrize("file", ["model.onnx", "3/model.onnx", "resnet.onnx", "m/1/model.onnx"])
def test_a_single_model_takes_the_name_that_it_is_given(tmp_path, file):
    touch(tmp_path, file)
    assert list(layout.find_models([tmp_path], "given")) == ["given"]


def test_several_models_cannot_take_one_name(tmp_path):
    touch(tmp_path, "a.onnx", "b.onnx")
    with pytest.raises(ModelError, match="--name needs exactly one model, but there are 2"):
        layout.find_models([tmp_path], "given")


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
    found = layout.find_models([tmp_path / path])
    assert {key: str(source) for key, source in found.items()} == {name: str(tmp_path / path)}


def test_two_models_of_one_name_are_refused(tmp_path):
    touch(tmp_path, "a/m/model.json", "b/m.onnx")
    with pytest.raises(ModelError, match="two models are called 'm'"):
        layout.find_models([tmp_path / "a", tmp_path / "b"])
