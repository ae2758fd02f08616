"""Weights that are quantised by blocks."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import primserve
from tests.formats.one_node import Given, assert_gives, check_node, integers, one_node
from tests.support import OnnxBuilder, normal, unfused_onnxruntime


def stored(n, k, bits, block_size, zeros=None):
    """The inputs of MatMulNBits after its first, and its attributes."""
    count = -(-k // block_size)
    points = {
        None: None,
        "packed": integers(np.uint8, n, -(-count * bits // 8)),
        "float": normal(n, count) + np.float32(2 ** (bits - 1)),
    }[zeros]
    inputs = [integers(np.uint8, n, count, block_size * bits // 8), normal(n, count), points]
    return inputs, {"K": k, "N": n, "bits": bits, "block_size": block_size}


@pytest.mark.parametrize(
    ("bits", "zeros"), [*itertools.product([2, 4, 8], [None, "packed"]), (4, "float")]
)
@pytest.mark.parametrize(("k", "block_size"), [(96, 32), (70, 16), (40, 128)])
def test_matmul(tmp_path, bits, zeros, k, block_size):
    inputs, sizes = stored(37, k, bits, block_size, zeros)
    x = Given(normal(2, 13, k), "bs")
    model = check_node(tmp_path, "MatMulNBits", x, *inputs, None, normal(37), **sizes)
    assert model.precision == f"int{bits}"
    assert model.batching_obstacle is None


def test_matmul_of_a_vector_by_weights_that_are_inputs(tmp_path):
    inputs, sizes = stored(5, 40, 4, 16, "packed")
    check_node(tmp_path, "MatMulNBits", Given(normal(40)), *map(Given, inputs), **sizes)


def test_matmul_in_f16(tmp_path):
    (codes, scales, _), sizes = stored(9, 64, 4, 32)
    x, scales = normal(3, 64).astype(np.float16), scales.astype(np.float16)
    check_node(tmp_path, "MatMulNBits", Given(x, "b"), codes, scales, **sizes, tolerance=1e-3)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("level", [0, 1, 2, 3, 4])
def test_only_accuracy_level_4_rounds_the_activations(tmp_path, bits, level):
    inputs, sizes = stored(37, 96, bits, 32, "packed")
    x = normal(11, 96)
    blocks = x.reshape(11, 3, 32)
    step = np.abs(blocks).max(-1, keepdims=True) / 127
    rounded = (np.rint(blocks / step) * step).reshape(x.shape)
    path, feed = one_node(
        tmp_path, "MatMulNBits", Given(rounded if level == 4 else x), *inputs, **sizes
    )
    expected = unfused_onnxruntime(path).run(None, feed)
    node = one_node(tmp_path, "MatMulNBits", Given(x, "b"), *inputs, **sizes, accuracy_level=level)
    assert_gives(*node, expected)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("n", "k"), [(200, 256), (40, 8192)])
def test_a_row_has_the_same_bits_alone_and_in_any_batch(tmp_path, level, n, k):
    inputs, sizes = stored(n, k, 4, 32, "packed")
    x = normal(50, k)
    path, _ = one_node(
        tmp_path, "MatMulNBits", Given(x, "b"), *inputs, **sizes, accuracy_level=level
    )
    alone, threaded = primserve.load(path, threads=1), primserve.load(path, threads=3)
    rows = np.concatenate([alone.run({"x0": row[None]})["y0"] for row in x])
    for count in (1, 2, 7, 16, 50):
        np.testing.assert_array_equal(threaded.run({"x0": x[:count]})["y0"], rows[:count])


@pytest.mark.parametrize("level", [0, 4])
def test_special_values_stay_in_their_rows(tmp_path, level):
    inputs, sizes = stored(9, 64, 4, 32)
    x = normal(5, 64)
    x[0, 3], x[1, 40], x[2], x[3] = np.nan, np.inf, 0, x[3] * np.float32(1e-37)
    path, feed = one_node(tmp_path, "MatMulNBits", Given(x), *inputs, **sizes, accuracy_level=level)
    y = primserve.load(path).run(feed)["y0"]
    assert np.isnan(y[0]).all()
    assert not np.isfinite(y[1]).any()
    assert not y[2].any()
    assert (np.abs(y[3]) < 1e-33).all()
    assert np.isfinite(y[4]).all()


def test_weights_stay_packed_in_a_later_stage(tmp_path):
    inputs, sizes = stored(9, 64, 4, 32)
    b, feed = OnnxBuilder(), {"x": normal(5, 64), "rows": np.int64([3])}
    x = b.Slice(b.input("x", "n", 64), [0], b.input("rows", 1, dtype=np.int64))
    path = b.save(tmp_path, b.MatMulNBits(x, *inputs[:2], **sizes, domain="com.microsoft"))
    assert assert_gives(path, feed, unfused_onnxruntime(path).run(None, feed)).precision == "int4"


def test_weights_stay_packed(tmp_path):
    n, k = 256, 1024
    inputs, sizes = stored(n, k, 4, 32)
    model = check_node(tmp_path, "MatMulNBits", Given(normal(1, k)), *inputs, **sizes)
    # Half a byte for each weight, and four for each block's scale.
    packed = n * k // 2 + 4 * n * k // 32
    assert packed <= model.memory["weights"] < packed * 1.05
    assert (tmp_path / "saved" / "weights.safetensors").stat().st_size < packed * 1.05


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 3}, primserve.UnsupportedError, "bits 3"),
        ({"weight_prepacked": 1}, primserve.UnsupportedError, "weight_prepacked"),
        ({"block_size": 0}, primserve.ModelError, "block_size"),
        ({"N": 10}, primserve.ModelError, "reshaping"),
        ({"K": 63}, primserve.ModelError, "inner size"),
    ],
)
def test_a_matmul_that_does_not_add_up_is_refused(tmp_path, change, error, message):
    inputs, sizes = stored(9, 64, 4, 32)
    path, _ = one_node(tmp_path, "MatMulNBits", Given(normal(1, 64)), *inputs, **sizes | change)
    with pytest.raises(error, match=message):
        primserve.load(path)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_by_the_levels_of_bitsandbytes(tmp_path, quant_type):
    sizes = {"K": 45, "N": 7, "block_size": 16, "quant_type": quant_type}
    inputs = Given(normal(3, 45), "b"), integers(np.uint8, 158), normal(20)
    check_node(tmp_path, "MatMulBnb4", *inputs, **sizes, tolerance=1e-6)


INDICES = Given(np.int64([[0, 8, -1], [3, 3, 5]]), "bs")


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
def test_gather_of_packed_bytes(tmp_path, bits, zeros):
    (codes, scales, points), _ = stored(9, 48, bits, 16, zeros)
    inputs = codes.reshape(9, -1), INDICES, scales, points
    model = check_node(tmp_path, "GatherBlockQuantized", *inputs, bits=bits, block_size=16)
    assert model.batching_obstacle is None


TYPES = {"int4": ml_dtypes.int4, "uint4": ml_dtypes.uint4, "int8": np.int8, "uint8": np.uint8}


def whole_range(name, *shape, seed=0):
    limits = ml_dtypes.iinfo(TYPES[name])
    return integers(np.int16, *shape, low=limits.min, high=limits.max, seed=seed).astype(
        TYPES[name]
    )


@pytest.mark.parametrize("name", ["int4", "uint4"])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0), (0, 0)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_of_nibbles(tmp_path, name, axes, has_zeros):
    gather_axis, quantize_axis = axes
    blocks = (2, 37) if quantize_axis == 0 else (21, 3)
    inputs = whole_range(name, 21, 37), INDICES, normal(*blocks)
    check_node(
        tmp_path,
        "GatherBlockQuantized",
        *inputs,
        *[whole_range(name, *blocks)] * has_zeros,
        block_size=16,
        gather_axis=gather_axis,
        quantize_axis=quantize_axis,
    )


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(("block_size", "has_zeros"), [(32, False), (64, True), (7, True)])
@pytest.mark.parametrize("reader", ["MatMul", "Gemm", "Gather", "Add"])
def test_dequantize_linear_by_blocks(tmp_path, name, block_size, has_zeros, reader):
    b, k, n = OnnxBuilder(21), 160, 64
    axis = int(reader != "MatMul")
    shape, blocks = ((n, size) if axis else (size, n) for size in (k, -(-k // block_size)))
    parameters = normal(*blocks), *[whole_range(name, *blocks)] * has_zeros
    weights = b.DequantizeLinear(
        whole_range(name, *shape), *parameters, axis=axis, block_size=block_size
    )
    x = INDICES.array if reader == "Gather" else normal(1 if reader == "Add" else 3, k)
    operands = b.input("x", *x.shape, dtype=x.dtype), weights
    options = {"transB": 1} if reader == "Gemm" else {}
    y = getattr(b, reader)(*operands[:: -1 if reader == "Gather" else 1], **options)
    path = b.save(tmp_path, y)
    model = assert_gives(path, {"x": x}, unfused_onnxruntime(path).run(None, {"x": x}))
    if reader != "Add" and block_size > 16:
        assert model.memory["weights"] < k * n * (1 if "4" in name else 1.5)
