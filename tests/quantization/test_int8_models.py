"""Quantised ONNX models, against the maths and against ONNX Runtime."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from tests.architectures import (
    QUANTIZED_FORMS,
    images,
    quantized,
    quantized_transformer,
    requantized,
    tokens,
)
from tests.support import (
    OnnxBuilder,
    assert_close,
    load_network,
    network,
    normal,
    op,
    unfused_onnxruntime,
)


def random_bytes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape, dtype)


def without_fusion(path, inputs):
    """ONNX Runtime's own int8 kernels saturate on AVX2, so it is made to use floats."""
    return unfused_onnxruntime(path).run(None, inputs)


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512_vnni"])
def test_the_largest_bytes_never_saturate(tmp_path, isa):
    b = OnnxBuilder()
    x = b.input("x", 1, 4, dtype=np.uint8)
    sums = b.MatMulInteger(x, np.full((4, 1), 127, np.int8))
    image = b.ConvInteger(b.Reshape(x, [1, 1, 2, 2]), np.full((1, 1, 2, 2), 127, np.int8))
    script = (
        f"import primserve; model = primserve.load({str(b.save(tmp_path, sums, image))!r});"
        "print(model.precision, *(y.item() for y in model.run({'x': [[255] * 4]}).values()))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PRIMSERVE_MAX_ISA": isa}
    )
    assert printed.split() == [b"int8", b"129540", b"129540"]


@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("w_type", [np.uint8, np.int8])
@pytest.mark.parametrize("is_constant", [True, False])
def test_integer_matmuls_are_exact_with_any_zero_points(tmp_path, x_type, w_type, is_constant):
    x, w = random_bytes(x_type, 2, 5, 3001), random_bytes(w_type, 3001, 7)
    x[0, 0], w[:, 0] = np.iinfo(x_type).max, np.iinfo(w_type).max
    x_zeros, w_zeros = random_bytes(x_type, 2, 5, 1), random_bytes(w_type, 7)
    b, inputs = OnnxBuilder(), {"x": x} | ({} if is_constant else {"w": w})
    given = {name: b.input(name, *each.shape, dtype=each.dtype) for name, each in inputs.items()}
    model = primserve.load(
        b.save(tmp_path, b.MatMulInteger("x", given.get("w", w), x_zeros, w_zeros))
    )
    expected = (x.astype(int) - x_zeros) @ (w.astype(int) - w_zeros)
    assert np.abs(expected).max() > 2**24
    assert_close(*model.run(inputs).values(), expected)


@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integer_convolutions_pad_with_the_zero_point(tmp_path, groups, dtype):
    b, x = OnnxBuilder(), random_bytes(dtype, 2, 6, 7, 8)
    weights, window = (
        random_bytes(dtype, 6, 6 // groups, 3, 2),
        {"pads": [1, 0, 2, 1], "strides": [2, 1]},
    )
    y = b.ConvInteger(
        b.input("x", "n", 6, 7, 8, dtype=dtype),
        weights,
        dtype(77),
        dtype(3),
        group=groups,
        **window,
    )
    path = b.save(tmp_path, y)
    (expected,) = ReferenceEvaluator(onnx.load(path)).run(None, {"x": x})
    assert_close(*primserve.load(path).run({"x": x}).values(), expected)


@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
@pytest.mark.parametrize("form", QUANTIZED_FORMS)
def test_a_static_model_stays_in_bytes(tmp_path, form, activations):
    inputs = images(3)
    (expected,) = without_fusion(quantized(tmp_path, "QDQ", activations), inputs)
    path = quantized(tmp_path, form, activations)
    model = primserve.load(path)
    (found,) = model.run(inputs).values()
    # Sums in floats tip a few roundings the other way, and each of those is one step of 255.
    assert_close(found, expected, 3 / 255)
    assert np.mean(found == expected) > 0.5
    steps = model.profile(inputs, 1)
    assert {s.implementation.partition(":")[0] for s in steps if s.flops} == {
        "int8",
        "depthwise_int8",
    }
    assert all(
        "dst_scales" in s.shapes
        for s in steps
        if s.primitive in ("convolution", "pooling", "binary")
    )
    assert model.batching_obstacle is None
    saved = primserve.load(write_network(formats.read(path), tmp_path / "saved"))
    assert_close(*saved.run(inputs).values(), found, 0)


def test_a_static_model_gives_the_same_bits_on_every_instruction_set(tmp_path):
    path, inputs = quantized(tmp_path), images(3)
    np.savez(tmp_path / "inputs.npz", **inputs)
    script = (
        "import sys, numpy, primserve; inputs = dict(numpy.load(sys.argv[2]));"
        "print(*primserve.load(sys.argv[1]).run(inputs).popitem()[1].ravel().tolist())"
    )
    command = [sys.executable, "-c", script, path, tmp_path / "inputs.npz"]
    printed = {
        subprocess.check_output(command, env=os.environ | {"PRIMSERVE_MAX_ISA": isa})
        for isa in ("portable", "avx2", "avx512", "avx512_vnni")
    }
    assert len(printed) == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_activations_and_joins_stay_in_bytes(tmp_path, dtype):
    b, zero = OnnxBuilder(), dtype(np.iinfo(dtype).min)
    x = requantized(b, b.input("x", "n", 5, 8, 8), 0.05, zero + dtype(120))
    gate = requantized(b, b.Sigmoid(x), 1 / 255, zero)
    swish = requantized(b, b.Mul(x, gate), 0.03, zero + dtype(11))
    scaled = requantized(b, b.Tanh(b.Mul(x, np.float32(0.5))), 0.01, zero + dtype(101))
    joined = requantized(b, b.Concat(swish, x, scaled, axis=1), 0.05, zero + dtype(120))
    path = b.save(tmp_path, joined)
    inputs = {"x": np.linspace(-7, 7, 640, dtype=np.float32).reshape(2, 5, 8, 8)}
    model = primserve.load(path)
    (found,), (expected,) = model.run(inputs).values(), without_fusion(path, inputs)
    # A function's last digit may tip a rounding, by one step.
    assert np.abs(found - expected).max() < 0.051
    assert np.mean(found == expected) > 0.98
    on_images = [s.primitive for s in model.profile(inputs, 1) if len(s.shapes["dst"]) == 4]
    assert on_images == ["reorder", "gather", "gather", "concat", "reorder"]


def test_arithmetic_on_two_tensors_or_with_a_vector_is_no_lookup(tmp_path):
    b, zero = OnnxBuilder(), np.uint8(128)
    x, y = (requantized(b, b.input(name, 3, 40), 1 / 32, zero) for name in "xy")
    results = b.Mul(x, y), b.Add(x, np.arange(40, dtype=np.float32) / 16)
    path = b.save(tmp_path, *(requantized(b, each, 1 / 16, zero) for each in results))
    inputs = {"x": normal(3, 40), "y": normal(40, 3).T}
    found = primserve.load(path).run(inputs).values()
    for each, expected in zip(found, without_fusion(path, inputs), strict=True):
        assert_close(each, expected, 0)


@pytest.mark.parametrize("scaled_axis", [0, 1])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_table_stays_in_bytes_whichever_axis_has_the_scales(tmp_path, axis, scaled_axis):
    b, table, ids = (
        OnnxBuilder(),
        random_bytes(np.uint8, 90, 90),
        np.array([[3, -1, 0], [7, 7, 89]]),
    )
    scales, zeros = np.abs(normal(90)), random_bytes(np.uint8, 90)
    floats = b.DequantizeLinear(table, scales, zeros, axis=scaled_axis)
    path = b.save(tmp_path, b.Gather(floats, b.input("ids", "n", 3, dtype=np.int64), axis=axis))
    model = primserve.load(path)
    assert_close(*model.run({"ids": ids}).values(), *without_fusion(path, {"ids": ids}))
    assert model.memory["weights"] < 2 * table.nbytes


def test_a_dynamic_model_has_its_scales_fused_and_is_never_batched(tmp_path):
    path, inputs = quantized_transformer(tmp_path), tokens(3, 11)
    model = primserve.load(path)
    assert_close(*model.run(inputs).values(), *without_fusion(path, inputs), 0.01)
    matmuls = [step for step in model.profile(inputs, 1) if step.primitive == "matmul"]
    assert all(
        s.implementation.startswith("int8") and "binary_mul" not in s.post_ops for s in matmuls
    )
    assert len(matmuls) == 2 * 4  # queries, keys and values are one
    assert "QuantizeByRange" in model.batching_obstacle


@pytest.mark.parametrize(("round_first", "expected"), [(False, [2, 2, 4]), (True, [1, 3, 3])])
def test_an_odd_zero_point_comes_before_or_after_rounding(tmp_path, round_first, expected):
    statement = op("DynamicQuantize", "x s z", dtype="u8", round_first=round_first)
    description = network({"x": [3]}, statement, s=np.float32([2]), z=np.uint8([1]))
    assert load_network(tmp_path, description).run({"x": [1, 3, 5]})["y"].tolist() == expected


def test_a_scale_along_the_sum_is_computed_in_floats(tmp_path):
    x, w, scales = random_bytes(np.uint8, 3, 4), random_bytes(np.int8, 4, 5), [1, 2, 0.5, 4]
    ops = (
        op("Dequantize", "x", "a", scales=[0.25]),
        op("Dequantize", "w", "b", scales=scales, qtype="per_channel", axis=0),
        op("MatMul", "a b"),
    )
    model = load_network(tmp_path, network({"x": ("u8", [3, 4])}, *ops, w=w))
    assert model.precision == "f32"
    assert_close(model.run({"x": x})["y"], x / 4 * scales @ w)


def test_bf16_weights_are_rounded_once_and_take_half_the_memory(tmp_path):
    table, w, filters = normal(200, 64), normal(64, 64), normal(16, 64, 1)
    ops = (
        op("Gather", "table ids", "x"),
        op("MatMul", "x w", "h"),
        op("Convolution", "h filters", weights_format="OIX"),
    )
    description = network({"ids": ("s64", ["n", 5])}, *ops, table=table, w=w, filters=filters)
    strict, narrow = load_network(tmp_path, description), primserve.load(tmp_path, fpmath="bf16")
    assert (strict.precision, narrow.precision) == ("f32", "bf16")
    assert narrow.memory["weights"] * 2 == strict.memory["weights"]
    ids = np.arange(10).reshape(2, 5)
    table, w, filters = (a.astype(ml_dtypes.bfloat16).astype(float) for a in (table, w, filters))
    assert_close(narrow.run({"ids": ids})["y"], table[ids] @ w @ filters[..., 0].T)
    with pytest.raises(primserve.ModelError, match="f32 or bf16, got 'f8'"):
        primserve.load(tmp_path, fpmath="f8")
