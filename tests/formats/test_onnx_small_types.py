"""Small floats and integers, against ml_dtypes and ONNX's reference."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import primserve
from primserve.native import DTYPES, SMALL_TYPES
from tests.formats.test_onnx_types import code_of, results
from tests.support import OnnxBuilder, load_network, network, normal, onnx_model, op

SMALL_FLOATS = [name for name, wider in SMALL_TYPES.items() if wider == "f32" and name != "f8e8m0"]


def every_value(dtype):
    info = ml_dtypes.finfo if SMALL_TYPES[dtype] == "f32" else ml_dtypes.iinfo
    return np.arange(2 ** info(DTYPES[dtype]).bits, dtype=np.uint8).view(DTYPES[dtype])


def assert_same(found, expected):
    """The sign of a zero counts, and that of NaN does not."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert [*map(repr, found.astype(float).flat)] == [*map(repr, expected.astype(float).flat)]


def around_each_tie(dtype):
    grid = np.unique(np.abs(every_value(dtype).astype(np.float32)))
    grid = np.float64(grid[np.isfinite(grid)])
    ties = np.float32([*grid, *(grid[1:] + grid[:-1]) / 2, *grid[-1] * np.linspace(1, 1.25, 57)])
    return np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [np.inf]])


@pytest.mark.parametrize("dtype", SMALL_TYPES)
def test_every_value_is_read_moved_and_written(tmp_path, dtype):
    x = every_value(dtype)[1:].reshape(-1, 3)  # an odd count, which leaves a byte half full

    def compute(b, x):
        return [b.Transpose(x), b.Cast(x, to=TensorProto.FLOAT)]

    for moved, wide in results(tmp_path, compute, x, opset=25):
        assert_same(moved, x.T)
        assert_same(wide, x.astype(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_floats_round_once_to_nearest_even(tmp_path, dtype, saturate):
    x = np.float32(around_each_tie(dtype) * [[1], [-1]])
    largest = float(ml_dtypes.finfo(DTYPES[dtype]).max)
    expected = (x.clip(-largest, largest) if saturate else x).astype(DTYPES[dtype])

    def compute(b, x):
        return b.Cast(x, to=code_of(DTYPES[dtype]), saturate=saturate)

    for (found,) in results(tmp_path, compute, x, opset=25):
        assert_same(found, expected)


@pytest.mark.parametrize("rounding", ["up", "down", "nearest"])
def test_exponents(tmp_path, rounding):
    x = np.float32(around_each_tie("f8e8m0"))
    x = np.float32([*x[(x >= 2**-126) & np.isfinite(x)], 0, np.nan, np.inf])

    def compute(b, x):
        return b.Cast(x, to=TensorProto.FLOAT8E8M0, round_mode=rounding)

    for (found,) in results(tmp_path, compute, x, opset=25):
        reference = ReferenceEvaluator(str(onnx_model(tmp_path, compute, {"x": x}, 25)))
        (expected,) = reference.run(None, {"x": x})
        expected[-1] = 2.0**127  # as the specification has it, where the reference gives NaN
        assert_same(found, expected)


def test_a_cast_to_4_bits_rounds_to_nearest_even_and_wraps(tmp_path):
    x = np.float32([0.5, 0.7, 1.5, -0.7, 9.2, -9, 1000])
    for (found,) in results(tmp_path, lambda b, x: b.Cast(x, to=TensorProto.INT4), x):
        assert_same(found, np.array([0, 1, 2, -1, -7, 7, -8], ml_dtypes.int4))


@pytest.mark.parametrize("dtype", ["s4", "u4", "u2", "f8e4m3fn", "f8e5m2", "f4e2m1"])
def test_a_quantised_layer(tmp_path, dtype):
    w = np.resize(every_value(dtype)[:100], (96, 48))
    zero, x = np.array(SMALL_TYPES[dtype] != "f32", DTYPES[dtype]), normal(5, 96) * 4

    def compute(b, x):
        rounded = b.DequantizeLinear(b.Identity(b.QuantizeLinear(x, 0.5, zero)), 0.5, zero)
        return b.MatMul(rounded, b.DequantizeLinear(w, np.linspace(1, 2, 48, dtype=np.float32)))

    (expected,) = ReferenceEvaluator(str(onnx_model(tmp_path, compute, {"x": x}, 25))).run(
        None, {"x": x}
    )
    for (found,) in results(tmp_path, compute, x, opset=25):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", ["s4", "u2", "f8e4m3fn", "f4e2m1"])
def test_values_that_are_listed_in_the_file(tmp_path, dtype):
    w, b = np.array([1, 0, 3, 2, 1], DTYPES[dtype]), OnnxBuilder(25)
    b.initializers.append(helper.make_tensor("w", code_of(w.dtype), w.shape, w))
    assert_same(*primserve.load(b.save(tmp_path, b.Identity("w"))).run({}).values(), w)


@pytest.mark.parametrize(
    ("dtype", "value"), [("s4", 8), ("u2", -1), ("f4e2m1", 7), ("f8e4m3fn", 0.1)]
)
def test_an_input_must_be_a_value_of_its_type(tmp_path, dtype, value):
    x = np.ones(2, DTYPES[dtype])
    model = primserve.load(onnx_model(tmp_path, lambda b, x: b.Identity(x), {"x": x}, 25))
    assert_same(*model.run({"x": [1, 1.0]}).values(), x)
    with pytest.raises(primserve.InputError, match=rf"values, got {value}.* at \[1\]"):
        model.run({"x": [1, value]})


@pytest.mark.parametrize(
    "description",
    [
        network({"x": ("s4", [2])}, op("Maximum", "x x")),
        network({"x": [2]}, op("TypeCast", "x", dtype="f8e5m2")),
    ],
)
def test_no_op_but_bit_cast_takes_them(tmp_path, description):
    with pytest.raises(primserve.UnsupportedError, match="only BitCast"):
        load_network(tmp_path, description)
