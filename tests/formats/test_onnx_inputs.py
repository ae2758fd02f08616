"""Which axes of an ONNX model's inputs must agree, and which inputs may be left out."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from tests.architectures import TRANSFORMER_STYLES, convolutional, images, tokens, transformer
from tests.support import OnnxBuilder, assert_matches_onnxruntime, normal


def shapes_of(model):
    return [info.shape for info in model.inputs]


def saved(path):
    return primserve.load(write_network(formats.read(path), path.parent / "saved"))


def renamed(path, rename):
    """`rename` gives each free axis of the inputs a name, from its input's name and its index."""
    model = onnx.load(path)
    for info in model.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_param:
                dim.dim_param = rename(info.name, axis)
    onnx.save(model, path)
    return path


def stream(model, inputs):
    return [(step.primitive, step.post_ops, step.shapes) for step in model.profile(inputs, runs=1)]


def test_texts_and_images_need_not_be_as_many(tmp_path):
    b = OnnxBuilder()
    ids = b.input("ids", "batch", "sequence", dtype=np.int64)
    pixels, mask = b.input("pixels", "batch", 6), b.input("mask", "batch", "sequence")
    weights = b.Softmax(b.Add(b.Gather(normal(9), ids), mask))
    texts = b.ReduceSum(
        b.Mul(b.Gather(normal(9, 4), ids), b.Unsqueeze(weights, [2])), [1], keepdims=0
    )
    path = b.save(tmp_path, b.Gemm(b.MatMul(pixels, b.weight(6, 4)), texts, transB=1))
    for model in (primserve.load(path), saved(path)):
        assert shapes_of(model) == [("batch", "sequence"), ("batch_2", 6), ("batch", "sequence")]
        assert "may mix the rows" in model.batching_obstacle
        inputs = {"ids": np.arange(6).reshape(3, 2), "pixels": normal(2, 6), "mask": normal(3, 2)}
        assert_matches_onnxruntime(model, path, inputs)
    assert model.sample_shapes({"batch": 4})["pixels"] == (4, 6)


@pytest.mark.parametrize("name", ["-1", "*", "?", "", "past + 1", "past_length + length", "N"])
@pytest.mark.parametrize(
    ("compute", "a", "c"),
    [
        (lambda b: b.Concat("a", "c", axis=0), (2, 3), (5, 3)),
        (lambda b: b.MatMul("a", "c"), (2, 3), (3, 4)),
        (lambda b: b.Add("a", "c"), (2, 1), (1, 3)),
        (lambda b: b.Reshape("a", b.Shape("c")), (2, 6), (3, 4)),
        (lambda b: b.Equal(b.Shape("a"), b.Shape("c")), (2, 3), (2, 4)),
    ],
    ids=["concat", "matmul", "add", "reshape", "equal"],
)
def test_one_name_on_every_axis(tmp_path, name, compute, a, c):
    b = OnnxBuilder()
    b.input("a", name, name), b.input("c", name, name)
    path = b.save(tmp_path, compute(b))
    assert_matches_onnxruntime(primserve.load(path), path, {"a": normal(*a), "c": normal(*c)})


def test_axes_that_an_op_equates_stay_one_dimension(tmp_path):
    b = OnnxBuilder()
    path = b.save(tmp_path, b.Concat(b.input("a", "n", "m"), b.input("c", "n", "m"), axis=1))
    model = primserve.load(path)
    assert shapes_of(model) == [("n", "m"), ("n", "m_2")]
    assert model.sample_shapes({"m": 7}) == {"a": (1, 7), "c": (1, 7)}
    with pytest.raises(primserve.InputError, match="but 'a' has n = 2"):
        model.run({"a": normal(2, 3), "c": normal(1, 3)})


def test_axes_that_broadcast_may_not_differ_otherwise(tmp_path):
    b = OnnxBuilder()
    model = primserve.load(b.save(tmp_path, b.Add(b.input("a", "n"), b.input("c", "n"))))
    assert model.batching_obstacle is None
    with pytest.raises(primserve.InputError, match=r"n = 2, n_2 = 3.*expected 2 or 1, got 3"):
        model.run({"a": normal(2), "c": normal(3)})


@pytest.mark.parametrize("style", TRANSFORMER_STYLES)
def test_a_transformer_loses_nothing_when_every_axis_is_called_minus_one(tmp_path, style):
    path, inputs = transformer(tmp_path, style, classify=True), tokens(3, 7)
    expected = stream(primserve.load(path), inputs)
    assert "attention" in {primitive for primitive, *_ in expected}
    model = primserve.load(renamed(path, lambda *_: "-1"))
    assert shapes_of(model) == [("ids_0", "ids_1")] * 2
    assert stream(model, inputs) == expected
    assert model.batching_obstacle is None


@pytest.mark.parametrize("style", TRANSFORMER_STYLES)
def test_a_transformer_with_a_name_for_each_axis_can_be_batched(tmp_path, style):
    path = renamed(transformer(tmp_path, style), lambda name, axis: f"unk__{name}{axis}")
    model = primserve.load(path)
    assert_matches_onnxruntime(model, path, tokens(3, 7))
    assert model.batching_obstacle is None


def test_the_layers_of_a_cache_are_as_long_as_each_other(tmp_path):
    b = OnnxBuilder()
    x = b.input("x", "batch", 1, 4)
    for layer in range(3):
        keys = b.Concat(b.input(f"past.{layer}", "batch", "past", 4), x, axis=1)
        x = b.MatMul(b.Softmax(b.MatMul(x, b.Transpose(keys, perm=[0, 2, 1]))), keys)
    assert shapes_of(primserve.load(b.save(tmp_path, x)))[1:] == [("batch", "past", 4)] * 3


@pytest.mark.parametrize(
    ("compute", "can_merge"),
    [
        (lambda b: b.MatMul(b.Concat("a", "c", axis=1), b.weight(4, 3)), True),
        (lambda b: b.Mul("a", b.Relu("c")), True),
        (lambda b: b.Gemm("a", "c", transB=1), False),
        (lambda b: b.Concat("a", "c", axis=0), False),
        (lambda b: b.Mul("a", b.ReduceMax("c", axes=[0])), False),
        (lambda b: b.Mul("a", b.Cast(b.Shape("c"), to=1)), False),
    ],
)
def test_unnamed_first_axes_are_merged_only_if_rows_stay_apart(tmp_path, compute, can_merge):
    b = OnnxBuilder()
    b.input("a", None, 2), b.input("c", None, 2)
    assert (primserve.load(b.save(tmp_path, compute(b))).batching_obstacle is None) == can_merge


def with_default(folder, shape=(), default=2):
    b = OnnxBuilder()
    b.initializers.append(numpy_helper.from_array(np.float32(default), "temperature"))
    b.input("temperature", *shape)
    return b.save(folder, b.Div(b.MatMul(b.input("x", "n", 3), b.weight(3, 3)), "temperature"))


def test_an_input_with_an_initializer_is_optional(tmp_path):
    path, x = with_default(tmp_path), normal(2, 3)
    for model in (primserve.load(path), saved(path)):
        assert [[each.name for each in i] for i in (model.inputs, model.optional_inputs)] == [
            ["x"],
            ["temperature"],
        ]
        assert model.batching_obstacle is None
        for inputs in ({"x": x}, {"x": x, "temperature": np.array(4, np.float32)}, {"x": x}):
            assert_matches_onnxruntime(model, path, inputs)
        with pytest.raises(primserve.InputError, match="missing input 'x'"):
            model.run({"temperature": 4})
        with pytest.raises(primserve.InputError, match="did you mean 'temperature'"):
            model.run({"x": x, "temprature": 4})


def test_a_default_need_not_have_the_size_that_its_name_suggests(tmp_path):
    path = with_default(tmp_path, ("n", 3), 2 + np.float32([[1, 2, 3]]))
    model, x = primserve.load(path), normal(4, 3)
    assert model.batching_obstacle is None
    assert_matches_onnxruntime(model, path, {"x": x})
    assert_matches_onnxruntime(model, path, {"x": x, "temperature": 5 + x})


def test_a_default_may_decide_a_size(tmp_path):
    b = OnnxBuilder()
    b.initializers.append(numpy_helper.from_array(np.int64([2]), "k"))
    path = b.save(
        tmp_path, *b.TopK(b.input("x", "n", 5), b.input("k", 1, dtype=np.int64), outputs=2)
    )
    for given in ({}, {"k": np.int64([4])}):
        assert_matches_onnxruntime(primserve.load(path), path, {"x": normal(2, 5), **given})


def test_a_default_of_another_shape_is_refused(tmp_path):
    with pytest.raises(primserve.ModelError, match=r"'temperature': its default is f32\[\]"):
        primserve.load(with_default(tmp_path, (3,)))


@pytest.mark.parametrize("ir_version", [3, 9])
def test_a_file_that_lists_its_weights_as_inputs_compiles_as_any_other(tmp_path, ir_version):
    path = convolutional(tmp_path)
    expected, proto = stream(primserve.load(path), images(1)), onnx.load(path)
    proto.ir_version = ir_version
    for each in proto.graph.initializer:
        proto.graph.input.append(
            helper.make_tensor_value_info(each.name, each.data_type, each.dims)
        )
    onnx.save(proto, path)
    model = primserve.load(path)
    assert (len(model.inputs), model.optional_inputs) == (1, [])
    assert stream(model, images(1)) == expected


def unranked(folder):
    b = OnnxBuilder()
    b.inputs += [helper.make_tensor_value_info(name, 1, None) for name in ("x", "z")]
    return b.save(folder, b.Add(b.Softmax(b.MatMul("x", b.weight(3, 4))), "z"))


def test_inputs_of_unknown_rank_take_any(tmp_path):
    path = unranked(tmp_path)
    for model in (primserve.load(path), saved(path)):
        for x, z in [((3,), ()), ((2, 3), (4,)), ((3,), (2, 1, 4)), ((2, 1, 5, 3), (5, 1))]:
            assert_matches_onnxruntime(model, path, {"x": normal(*x), "z": np.asarray(normal(*z))})
        with pytest.raises(primserve.InputError, match=r"expected 3, got 2|expected 2, got 3"):
            model.run({"x": normal(3, 2), "z": normal(1)})
        model.run(model.sample_inputs())
