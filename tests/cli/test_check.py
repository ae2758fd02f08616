"""`check` says what is so: of models that work, of those that cannot, and of wrong answers."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization
from typer.testing import CliRunner

import primserve
from primserve.bench.oracle import Oracle
from primserve.cli import app
from tests.architectures import transformer
from tests.runtime.test_samples import recogniser
from tests.support import OnnxBuilder, network, normal, op


def check(*arguments, status=0):
    result = CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def saved(folder, compute, *shape):
    b = OnnxBuilder()
    results = compute(b, b.input("x", *shape))
    return b.save(folder, *([results] if isinstance(results, str) else results))


@pytest.fixture
def spoil(monkeypatch):
    """Makes our outputs wrong, by a function of each."""
    run = primserve.Model.run

    def by(change):
        def wrong(*arguments, **options):
            return {name: change(each) for name, each in run(*arguments, **options).items()}

        monkeypatch.setattr(primserve.Model, "run", wrong)

    return by


def test_a_model_that_works(tmp_path):
    text = check(transformer(tmp_path))
    assert "ids [2, 32]" in text
    assert "requests can be batched: yes" in text
    assert 0 < float(text.partition("ONNX Runtime: ")[2].split()[0]) < 2e-5
    assert "0 is allowed" in check(tmp_path, "--tolerance", "0", status=3)


def test_an_input_may_have_any_name(tmp_path):
    b = OnnxBuilder()
    assert "ONNX Runtime: 0.0e+00" in check(b.save(tmp_path, b.Relu(b.input("file", 8))))


def test_it_finds_sizes_or_says_how_to_give_them(tmp_path):
    b = OnnxBuilder()
    path = b.save(tmp_path, recogniser(b))
    assert "runs: yes, on x [2, 1, 48, 32]" in check(path)
    text = check(path, "--dim", "h=50", status=1)
    assert "runs: no. On x [1, 1, 50, " in text
    assert "--dim NAME=SIZE" in text
    assert "dimensions are n, h, w." in text


def test_it_finds_values_that_give_something_to_compare(tmp_path):
    assert "allowed" in check(saved(tmp_path, lambda b, x: b.ReduceSum(b.Log(x)), "n", 8))


def test_every_obstacle_is_named_at_once(tmp_path):
    b, inner = OnnxBuilder(), OnnxBuilder()
    x = b.Frobnicate(b.Frobnicate(b.input("x", "n", 2)))
    x = b.Sigmoid(b.Relu(x, slope=1, bias=2), steep=1)
    inner.nodes += [
        helper.make_node("Twiddle", [x], ["twiddled"]),
        helper.make_node("Tanh", ["twiddled"], ["y"], steep=1),
    ]
    branch = helper.make_graph(inner.nodes, "", [], [helper.make_empty_tensor_value_info("y")])
    y = b.If(True, then_branch=branch, else_branch=branch)
    wave = b.Identity(b.input("wave", 2, dtype=np.complex64))
    text = check(b.save(tmp_path, y, wave, b.Cast(y, to=TensorProto.COMPLEX128)), status=1)
    for obstacle in (
        "Frobnicate: 2",
        "Twiddle: 2",
        "Relu (attribute 'slope' is not",
        "Relu (attribute 'bias' is not",
        "Sigmoid (attribute 'steep' is not",
        "Tanh (attribute 'steep' is not",
        "type COMPLEX64 is not supported: 1",
        "Cast (type COMPLEX128 is not",
    ):
        assert f"\n  {obstacle}" in text
    assert text.count("\n  ") == 8


def test_outputs_near_zero_raise_no_alarm(tmp_path, spoil):
    path = saved(tmp_path, lambda b, x: b.Sigmoid(b.Sub(x, 19.0)), "n", 8)
    assert "near zero" in check(path)
    spoil(lambda y: y + 1e-5)
    check(path, status=3)


@pytest.mark.parametrize("opset", [13, 22])
def test_the_oracle_draws_new_rounding_errors_at_any_opset(tmp_path, opset):
    text = f"""<ir_version: 10, opset_import: ["": {opset}]> g (float[999] x) => (uint8[999] y) {{
        scale = Constant<value = float {{1.0}}>()
        y = QuantizeLinear(x, scale)
    }}"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    x = np.linspace(0, 255, 999, dtype=np.float32)
    with Oracle(path) as oracle:
        first, second = (oracle.run({"x": x}, "dithered")["y"] for _ in range(2))
    assert (first != second).any()
    assert np.abs(first - x).max() < 1


def test_int8_may_differ_by_its_rounding_and_no_more(tmp_path, spoil):
    proto = onnx.load(plain := transformer(tmp_path))
    proto.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    onnx.save(proto, plain)
    options = {"DefaultTensorType": TensorProto.FLOAT}
    quantization.quantize_dynamic(plain, path := tmp_path / "int8.onnx", extra_options=options)
    check(path)
    spoil(lambda y: y * 1.005)
    assert "differs from itself" in check(path)
    spoil(lambda y: y * 1.2)
    check(path, status=3)


def test_random_outputs_are_compared_by_their_statistics(tmp_path, spoil):
    path = saved(tmp_path, lambda b, x: b.RandomNormalLike(x, mean=3.0), "n", 500)
    assert "it is random" in check(path)
    spoil(lambda y: y + 1)
    check(path, status=3)


def test_sizes_that_depend_on_values(tmp_path, spoil):
    path = saved(tmp_path, lambda b, x: b.NonZero(b.Greater(x, 0.0)), "n", 8)
    check(path)
    spoil(lambda y: y[:, 1:])
    assert "differs by inf: we give [2, " in check(path, status=3)


def test_a_loop_that_some_samples_never_leave(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17]>
    g (float[8] x) => (float y) {
        zero = Constant<value = float {0}>()
        yes = Constant<value = bool {1}>()
        least = ReduceMin<keepdims = 0>(x)
        y = Loop(, yes, least) <body = b (int64 i, bool going, float a) => (bool more, float c) {
            more = Less(a, zero)
            c = Identity(a)
        }>
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    check(tmp_path)
    np.save(tmp_path / "x.npy", np.ones(8))
    check(tmp_path, "--inputs", tmp_path / "x.npy")


def test_strings(tmp_path, spoil):
    b = OnnxBuilder(20)
    path = b.save(tmp_path, b.StringConcat(*(b.input(name, "n", dtype=object) for name in "ab")))
    check(path)
    spoil(lambda y: y + "!")
    check(path, status=3)


def test_categories_and_the_probabilities_of_classes(tmp_path, spoil):
    text = """<ir_version: 9, opset_import: ["": 17, "ai.onnx.ml": 3]>
    g (string[n, 2] x) => (string[n] label, seq(map(string, float)) chances) {
        column = Constant<value = int64[1] {1}>()
        colour = Gather<axis = 1>(x, column)
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["red", "blue"], zeros = 0>(colour)
        flat = Flatten(hot)
        label, scores = ai.onnx.ml.LinearClassifier<
            classlabels_strings = ["c", "a", "b"], coefficients = [1.0, 2.0, 5.0, 1.0, 3.0, 4.0],
            intercepts = [0.0, 0.0, 0.0], post_transform = "SOFTMAX">(flat)
        chances = ai.onnx.ml.ZipMap<classlabels_strings = ["c", "a", "b"]>(scores)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    check(tmp_path)
    spoil(lambda y: y[:, ::-1] if y.ndim == 2 else y)
    assert "'chances' differs" in check(tmp_path, status=3)


@pytest.mark.parametrize(
    ("compute", "reason"),
    [
        (lambda b, x: b.Sqrt(b.Sub(x, 99.0)), "it has no finite value"),
        (lambda b, x: b.Slice(x, [0], [0]), "it is empty"),
    ],
)
def test_comparing_nothing_is_no_success(tmp_path, compute, reason):
    assert f"was not compared: {reason}" in check(saved(tmp_path, compute, 8), status=4)


def test_a_model_that_onnxruntime_cannot_run_is_not_compared(tmp_path):
    proto = onnx.load(path := saved(tmp_path, lambda b, x: b.Relu(x), 8))
    proto.ir_version = 999
    onnx.save(proto, path)
    assert "unknown, since it could not run the model: " in check(path, status=4)


def test_without_onnxruntime_nothing_is_compared(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "not installed" in check(saved(tmp_path, lambda b, x: b.Relu(x), 8), status=4)


def test_network_json_is_compared_with_the_portable_kernels(tmp_path, spoil):
    (tmp_path / "model.json").write_text(
        json.dumps(network({"x": ["n"]}, op("SoftMax", "x", axis=0)))
    )
    assert "batched: no, SoftMax 'y' may mix the rows" in check(tmp_path)
    spoil(lambda y: y[::-1])
    assert "difference from our portable kernels" in check(tmp_path, status=3)


def test_a_folder_of_versions_or_of_models(tmp_path):
    (first := tmp_path / "good" / "1").mkdir(parents=True)
    (last := tmp_path / "good" / "10").mkdir()
    saved(first, lambda b, x: b.Frobnicate(x), 8)
    saved(last, lambda b, x: b.Add(x, normal(8)), 8)
    assert check(tmp_path / "good").startswith(f"{last / 'model.onnx'}:\n")
    shutil.copytree(first, tmp_path / "bad")
    text = check(tmp_path, status=1)
    assert (text.count("runs: no"), text.count("runs: yes")) == (1, 1)
    (tmp_path / "good" / "config.pbtxt").write_text("version_policy {specific {versions: [1]}}")
    assert "Frobnicate: 1" in check(tmp_path / "good", status=1)
