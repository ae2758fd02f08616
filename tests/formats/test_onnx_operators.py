"""What the `onnx` package's cases leave out: free sizes, and the rarer forms of operators."""

import itertools

import numpy as np
import onnx
import pytest

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from tests.support import OnnxBuilder, assert_close, assert_matches_onnxruntime, check_onnx, normal

FLOAT, INT32, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32, onnx.TensorProto.INT64


@pytest.mark.parametrize(
    "equation",
    [
        "bij,bjk->bik",
        "bij,kj",
        "ii",
        "bii->ib",
        "i,j",
        "...ij,j->i...",
        "bi,bi->b",
        "bij,jk,kb->ki",
        "ij,kl->",
        "b...,i...->b...i",
    ],
)
def test_einsum(tmp_path, equation):
    sizes = {"b": [2], "i": [3], "j": [4], "k": [5], "l": [1], ".": [6, 2]}
    terms = equation.partition("->")[0].replace("...", ".").split(",")
    arrays = {
        f"x{n}": normal(*itertools.chain(*map(sizes.get, term)), seed=n)
        for n, term in enumerate(terms)
    }
    b = OnnxBuilder()
    names = [b.input(name, *["b" if e == 2 else e for e in a.shape]) for name, a in arrays.items()]
    model = primserve.load(b.save(tmp_path, b.Einsum(*names, equation=equation)))
    assert_close(*model.run(arrays).values(), np.einsum(equation, *arrays.values()))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("ragged", [False, True])
def test_recurrent_layers(tmp_path, kind, direction, ragged):
    b, count = OnnxBuilder(), 1 + (direction == "bidirectional")
    rows, states = {"RNN": 5, "GRU": 15, "LSTM": 20}[kind], ["h", "c"][: 1 + (kind == "LSTM")]
    results = getattr(b, kind)(
        b.input("x", "steps", "n", 3),
        *(b.weight(count, *shape) for shape in ((rows, 3), (rows, 5), (2 * rows,))),
        b.input("lengths", "n", dtype=np.int32) if ragged else "",
        *(b.input(name, count, "n", 5) for name in states),
        outputs=1 + len(states),
        hidden_size=5,
        direction=direction,
        **({"linear_before_reset": count - 1} if kind == "GRU" else {}),
    )
    path = b.save(tmp_path, *results)
    inputs = {"x": normal(6, 4, 3)} | {name: normal(count, 4, 5, seed=ord(name)) for name in states}
    if ragged:
        inputs["lengths"] = np.int32([6, 1, 0, 4])
        inputs["x"][4:, 3] = np.nan
    saved = write_network(formats.read(path), tmp_path / "saved")
    for file in (path, saved):
        assert_matches_onnxruntime(primserve.load(file), path, inputs)


@pytest.mark.parametrize(
    "mapping", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_to_the_size_of_another_input(tmp_path, mode, mapping):
    b = OnnxBuilder()
    x, sizes = b.input("x", "n", 2, "h", "w"), b.Shape(b.input("like", "n", 2, "y", "z"))
    path = b.save(
        tmp_path,
        b.Resize(
            x,
            "",
            "",
            sizes,
            mode=mode,
            coordinate_transformation_mode=mapping,
            nearest_mode="floor",
        ),
    )
    model = primserve.load(path)
    for size in ((8, 12), (3, 2), (1, 13)):
        assert_matches_onnxruntime(
            model, path, {"x": normal(2, 2, 4, 7), "like": normal(2, 2, *size)}
        )


@pytest.mark.parametrize(("opset", "operator"), [(9, "Upsample"), (10, "Resize")])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_in_old_opsets(tmp_path, opset, operator, mode):
    b, scales = OnnxBuilder(opset), np.float32([1, 1, 2.5, 2 if opset == 9 else 0.75])
    path = b.save(tmp_path, getattr(b, operator)(b.input("x", 1, 2, "h", "w"), scales, mode=mode))
    assert_matches_onnxruntime(primserve.load(path), path, {"x": normal(1, 2, 5, 9)})


@pytest.mark.parametrize(
    "length",
    [
        lambda b, n: b.Floor(b.Mul(b.Cast(n, to=FLOAT), 1.25)),
        lambda b, n: b.Ceil(b.Div(b.Cast(n, to=FLOAT), 3.0)),
        lambda b, n: b.Add(b.Cast(b.Div(b.Sub(b.Cast(n, to=FLOAT), 4.0), 2.0), to=INT64), 2),
        lambda b, n: b.Add(b.Mul(b.Cast(n, to=INT32), np.int32(3)), np.int32(1)),
        lambda b, n: b.Add(b.Div(b.Sub(n, 5), 3), 2),
        lambda b, n: b.Add(b.Div(7, b.Sub(b.Mul(n, 2), 7)), 8),
        lambda b, n: b.Add(b.Mod(b.Sub(n, 5), 3, fmod=1), 2),
        lambda b, n: b.Mod(-1, n),
        lambda b, n: b.Mod(b.Sub(4, b.Mod(n, 4)), 4),
    ],
)
def test_shape_arithmetic_in_other_types(tmp_path, length):
    b = OnnxBuilder()
    path = b.save(
        tmp_path, b.ConstantOfShape(b.Cast(length(b, b.Shape(b.input("x", "n"))), to=INT64))
    )
    model = primserve.load(path)
    for count in range(1, 10):
        assert_matches_onnxruntime(model, path, {"x": normal(count)})


@pytest.mark.parametrize("size", [9, 10, 90])
def test_a_length_that_hangs_on_how_floats_round(tmp_path, size):
    def zeros(b, x):
        return b.ConstantOfShape(b.Cast(b.Mul(b.Cast(b.Shape(x), to=FLOAT), 0.7), to=INT64))

    check_onnx(tmp_path, zeros, x=normal(size))


@pytest.mark.parametrize("dtype", [np.int32, np.int16, np.int8, np.uint8])
def test_integers_wrap(tmp_path, dtype):
    b, limits = OnnxBuilder(), np.iinfo(dtype)
    x = np.array([limits.min, limits.max, 7], dtype)
    wide, code = (
        np.int64([2**40 + 3, -(2**33) - 1, 200]),
        onnx.helper.np_dtype_to_tensor_dtype(x.dtype),
    )
    b.input("x", 3, dtype=dtype), b.input("wide", 3, dtype=np.int64)
    path = b.save(tmp_path, b.Add("x", "x"), b.Mul("x", "x"), b.Abs("x"), b.Cast("wide", to=code))
    results = primserve.load(path).run({"x": x, "wide": wide}).values()
    for found, expected in zip(results, (x + x, x * x, abs(x), wide.astype(dtype)), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("declared", [onnx.TensorProto.FLOAT16, onnx.TensorProto.UNDEFINED])
def test_a_model_in_f16(tmp_path, declared):
    b, x, w = OnnxBuilder(), normal(3, 40).astype(np.float16), normal(40, 5).astype(np.float16)
    path = b.save(tmp_path, b.Relu(b.MatMul(b.input("x", "n", 40, dtype=np.float16), w)))
    proto = onnx.load(path)
    proto.graph.output[0].type.tensor_type.elem_type = declared
    onnx.save(proto, path)
    (y,) = primserve.load(path).run({"x": x}).values()
    assert y.dtype == np.float16
    assert_close(y, np.maximum(x.astype(float) @ w, 0), 2**-11)


def test_float_types_are_inferred_as_onnxruntime_does(tmp_path):
    b, half = OnnxBuilder(), onnx.numpy_helper.from_array(np.float16([0.1]))
    narrow, wide = b.input("narrow", 2, 3, dtype=np.float16), b.input("wide", 2, 3)
    path = b.save(
        tmp_path,
        b.Cast(narrow, to=FLOAT),
        b.CastLike(narrow, wide),
        b.CastLike(wide, b.Abs(narrow)),
        b.Where(b.Less(wide, 0.0), b.Constant(value=half), narrow),
        b.ConstantOfShape(b.Shape(wide), value=half),
        *b.Split(narrow, outputs=2),
        *b.LayerNormalization(narrow, np.float16([0, 0, 0]), outputs=3),
    )
    inputs = {"narrow": normal(2, 3).astype(np.float16), "wide": normal(2, 3, seed=1)}
    assert_matches_onnxruntime(primserve.load(path), path, inputs)


def test_a_cast_like_f16_rounds(tmp_path):
    b, x = OnnxBuilder(), np.float32([0.1, 1e5])
    path = b.save(tmp_path, b.Cast(b.CastLike(b.input("x", 2), np.float16(0)), to=FLOAT))
    assert_close(*primserve.load(path).run({"x": x}).values(), np.float16([0.1, np.inf]), 0)


@pytest.mark.parametrize("operator", ["ArgMax", "ArgMin"])
def test_nan_wins_a_search_as_in_numpy(tmp_path, operator):
    b, x = OnnxBuilder(), np.float32([[1, np.nan, -5, np.nan], [2, 0, 2, -0.0]])
    model = primserve.load(
        b.save(tmp_path, getattr(b, operator)(b.input("x", 2, 4), axis=1, keepdims=0))
    )
    assert_close(*model.run({"x": x}).values(), getattr(np, operator.lower())(x, 1))
