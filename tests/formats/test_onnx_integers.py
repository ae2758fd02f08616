"""Integers keep all their digits, in tensors and in shape arithmetic, or the model is refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from tests.support import (
    OnnxBuilder,
    assert_matches_onnxruntime,
    check_onnx,
    normal,
    onnx_model,
    run_onnx,
)

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64


def wide_integers(dtype, seed):
    """Pairs of neighbours that f32, and for int64 also f64, cannot tell apart."""
    limit = np.iinfo(dtype).max
    values = np.random.default_rng(seed).integers(limit // 64, limit, 4, dtype) * dtype([1, -1] * 2)
    return np.stack([values, values + dtype(1), values - dtype(1)], axis=1)


def scattered(ufunc, x, y):
    result = x.copy()
    ufunc.at(result, [0, 0, 3, 0], y)
    return result


ROWS = [[0], [0], [3], [0]]
# For each operator: how to build it from x and y, and NumPy's answer.
EXACT = {
    "Add": (lambda b, x, y: b.Add(b.Mul(x, y), y), lambda x, y: x * y + y),
    "Sub": (lambda b, x, y: b.Sub(b.Neg(x), b.Abs(y)), lambda x, y: -x - abs(y)),
    "Div": (lambda b, x, y: b.Div(x, b.Sign(y)), lambda x, y: x * np.sign(y)),
    "Mod": (lambda b, x, y: b.Mod(x, y), np.mod),
    "fmod": (lambda b, x, y: b.Mod(x, y, fmod=1), np.fmod),
    "Max": (lambda b, x, y: b.Max(x, b.Min(x, y), y), np.maximum),
    "Where": (lambda b, x, y: b.Where(b.Less(x, y), x, y), np.minimum),
    "Equal": (
        lambda b, x, y: b.Equal(x, b.ReduceMax(x, axes=[1])),
        lambda x, y: x == x.max(1, keepdims=True),
    ),
    "Clip": (
        lambda b, x, y: b.Clip(x, b.ReduceMin(y, keepdims=0), b.ReduceMax(y, keepdims=0)),
        lambda x, y: x.clip(y.min(), y.max()),
    ),
    "ArgMin": (lambda b, x, y: b.ArgMin(x, axis=1, keepdims=0), lambda x, y: x.argmin(1)),
    "TopK": (lambda b, x, y: b.TopK(x, [3], outputs=2)[0], lambda x, y: np.sort(x)[:, ::-1]),
    "CumSum": (lambda b, x, y: b.CumSum(x, 1), lambda x, y: x.cumsum(1, x.dtype)),
    "Pad": (
        lambda b, x, y: b.Pad(x, [1, 1, 1, 1], b.ReduceMax(y, keepdims=0)),
        lambda x, y: np.pad(x, 1, constant_values=y.max()),
    ),
    "Trilu": (lambda b, x, y: b.Trilu(x), lambda x, y: np.triu(x)),
    "Resize": (lambda b, x, y: b.Resize(x, "", "", [4, 6]), lambda x, y: x.repeat(2, 1)),
    "scatter add": (
        lambda b, x, y: b.ScatterND(x, ROWS, y, reduction="add"),
        lambda x, y: scattered(np.add, x, y),
    ),
    "scatter mul": (
        lambda b, x, y: b.ScatterND(x, ROWS, y, reduction="mul"),
        lambda x, y: scattered(np.multiply, x, y),
    ),
    "Einsum": (lambda b, x, y: b.Einsum(x, y, equation="ij,ij->ij"), np.multiply),
    "Pow": (lambda b, x, y: b.Pow(x, 3), lambda x, y: x * x * x),
    "Pow of a whole float": (lambda b, x, y: b.Pow(x, 2.0), lambda x, y: x * x),
    "Cast": (lambda b, x, y: b.Cast(x, to=TensorProto.INT16), lambda x, y: x.astype(np.int16)),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_wide_integers_are_exact_at_run_time_and_when_folded(tmp_path, name, dtype):
    (compute, oracle), x, y = EXACT[name], wide_integers(dtype, 0), wide_integers(dtype, 1)
    for found in (
        run_onnx(tmp_path, compute, x=x, y=y),
        run_onnx(tmp_path, lambda b: compute(b, x, y)),
    ):
        assert_array_equal(found, oracle(x, y), strict=True)


@pytest.mark.parametrize("operator", ["ReduceSum", "ReduceProd", "ReduceMean"])
def test_an_int32_reduction_saturates_as_in_onnxruntime(tmp_path, operator):
    x = np.int32([[2**31 - 1, 5, 9], [2**24 + 1, 1, -1], [-(2**31), -7, -1]])
    check_onnx(tmp_path, lambda b, x: getattr(b, operator)(x, [1]), 18, x=x)
    check_onnx(tmp_path, lambda b: getattr(b, operator)(x, [1]), 18)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_integer_to_a_float_power(tmp_path, dtype):
    x = dtype([4097**2 - 1, 4097**2, 2**31 - 1, 2**24 + 1, 4097, -3, 5])
    exponents = np.float32([0.5, 0.5, 0.75, 1, 2, 3, -1])
    expected = dtype([int(int(a) ** float(b)) for a, b in zip(x, exponents, strict=True)])
    for found in (
        run_onnx(tmp_path, lambda b, x, y: b.Pow(x, y), x=x, y=exponents),
        run_onnx(tmp_path, lambda b, x: b.Pow(x, exponents), x=x),
    ):
        assert_array_equal(found, expected, strict=True)


def test_a_whole_float_power_is_exact_beyond_f64(tmp_path):
    found = run_onnx(tmp_path, lambda b, x, y: b.Pow(x, y), x=np.int64([3]), y=np.float32([39]))
    assert found.tolist() == [3**39]


def test_a_large_odd_integer_power_keeps_its_sign(tmp_path):
    x, odd = np.float32([-1, 1]), np.array(2**24 + 1)
    check_onnx(tmp_path, lambda b, x: b.Pow(x, odd), x=x)
    check_onnx(tmp_path, lambda b, x, y: b.Pow(x, y), x=x, y=odd)


def test_the_lowest_integer_over_minus_one_wraps_when_folded(tmp_path):
    found = run_onnx(tmp_path, lambda b: b.Div([-(2**63), -7, 7], [-1, 2, -2]))
    assert found.tolist() == [-(2**63), -3, -3]


def high_u8(*shape):
    return np.random.default_rng(shape).integers(200, 256, shape, np.uint8)


@pytest.mark.parametrize(
    ("left", "right", "left_zero", "right_zero"),
    [
        ((1023,), (1023, 8), (), (8,)),
        ((3, 1023), (1023,), (3,), ()),
        ((1023,), (1023,), (), ()),
        ((1023,), (2, 1023, 8), (), ()),
        ((2, 3, 1023), (2, 1023, 8), (2, 3, 1), (2, 1, 8)),
        ((2, 60001), (60001, 3), (), ()),  # too long for int32, so it wraps
    ],
)
@pytest.mark.parametrize("stored", [False, True])
def test_matmul_integer_is_exact_in_every_form(
    tmp_path, left, right, left_zero, right_zero, stored
):
    x, w = high_u8(*left), high_u8(*right)
    zeros = [np.uint8(high_u8(*shape) % 7) for shape in (left_zero, right_zero)]
    inputs = {"x": x} if stored else {"x": x, "w": w}
    b = OnnxBuilder()
    names = [b.input(name, *each.shape, dtype=np.uint8) for name, each in inputs.items()]
    path = b.save(tmp_path, b.MatMulInteger(*names, *[w] * stored, *zeros))
    by_row = zeros[0][:, None] if len(left_zero) == 1 else zeros[0]
    expected = ((x.astype(int) - by_row) @ (w.astype(int) - zeros[1])).astype(np.int32)
    for file in (path, write_network(formats.read(path), tmp_path / "saved")):
        assert_array_equal(*primserve.load(file).run(inputs).values(), expected, strict=True)


def test_a_part_of_an_integer_matmul_is_exact(tmp_path):
    x, w = high_u8(2, 5, 1023), high_u8(1023, 8)
    found = run_onnx(tmp_path, lambda b, x: b.Gather(b.MatMulInteger(x, w), 1, axis=1), x=x)
    assert_array_equal(found, x[:, 1].astype(int) @ w)


@pytest.mark.parametrize("group", [1, 2])
def test_conv_integer_is_exact(tmp_path, group):
    def convolve(b, x):
        w = high_u8(4, 130 // group, 3, 3)
        return b.ConvInteger(x, w, np.uint8(3), np.uint8(1), pads=[1] * 4, group=group)

    check_onnx(tmp_path, convolve, x=high_u8(2, 130, 5, 6))


def test_integer_sums_that_only_f32_could_compute_are_refused(tmp_path):
    def convolve(b, x):
        return b.ConvInteger(x, high_u8(4, 130, 3, 3), high_u8(130))

    with pytest.raises(primserve.UnsupportedError, match="zero points"):
        run_onnx(tmp_path, convolve, x=high_u8(2, 130, 5, 6))


@pytest.mark.parametrize(
    "compute",
    [
        lambda b, n: b.Equal(b.Sub(n, 1), -1),
        lambda b, n: b.Equal(-1, b.Sub(b.Mul(n, n), 5)),
        lambda b, n: b.Cast(b.Where(b.Equal(b.Sub(n, 3), -1), 7, n), to=INT32),
        lambda b, n: b.Mul(b.Cast(n, to=INT32), np.int32(1_000_000_007)),
        lambda b, n: b.Cast(b.Add(n, 2**31), to=INT32),
        lambda b, n: b.Cast(b.Mul(b.Cast(n, to=FLOAT), 5_592_407.0), to=INT64),
        lambda b, n: b.Cast(b.Cast(b.Add(n, 2**24), to=FLOAT), to=INT64),
        lambda b, n: b.Mul(n, 2**62 + 1),
        lambda b, n: b.Range(0.5, b.Cast(b.Squeeze(n), to=FLOAT), 0.75),
        lambda b, n: b.Range(b.Cast(b.Squeeze(n), to=FLOAT), 0.0, -2.0),
    ],
)
def test_a_value_computed_from_a_size(tmp_path, compute):
    path = onnx_model(tmp_path, lambda b, x: compute(b, b.Shape(x)), {"x": normal(2)})
    model = primserve.load(path)
    for length in range(8):
        assert_matches_onnxruntime(model, path, {"x": normal(length)}, 0)


@pytest.mark.parametrize(("code", "factor"), [(FLOAT, 100_001), (INT32, 10_000_001)])
def test_a_size_too_large_for_the_type_it_passes_through_is_refused(tmp_path, code, factor):
    def compute(b, x):
        return b.Add(b.Cast(b.Cast(b.Mul(b.Shape(x), factor), to=code), to=INT64), 1)

    path = onnx_model(tmp_path, compute, {"x": normal(2)})
    for file in (path, write_network(formats.read(path), tmp_path / "saved")):
        model = primserve.load(file)
        assert_matches_onnxruntime(model, path, {"x": normal(101)})
        with pytest.raises(primserve.InputError, match=r"is exact in [fs]32"):
            model.run({"x": normal(301)})


def test_expanding_to_a_size_that_cannot_be_proved_to_differ_from_minus_one(tmp_path):
    def expand(b, x):
        shape = b.Shape(b.Conv(x, b.weight(1, 1, 3)))
        return b.Expand(normal(1, 1, 1), b.Where(b.Equal(shape, -1), 1, shape))

    check_onnx(tmp_path, expand, x=normal(2, 1, 7))
