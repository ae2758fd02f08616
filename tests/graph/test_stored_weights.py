"""Matmuls and gathers on weights that stay as their file has them."""

import numpy as np
import pytest

import primserve
from primserve.graph.ops.ggml import GGML_TYPES
from primserve.native import DTYPES
from tests.graph.ggml_blocks import random_blocks
from tests.support import assert_close, load_network, network, normal, op

KINDS = [*GGML_TYPES, "bf16", "f16", "f32"]


def stored(kind, rows, length, seed=0):
    """A constant, and the weights that it stands for."""
    if kind in GGML_TYPES:
        random = np.random.default_rng(seed)
        return random_blocks(random, kind, rows, length // GGML_TYPES[kind].size)
    data = normal(rows, length, seed=seed).astype(DTYPES[kind])
    return data, data.astype(np.float32)


def length_of(kind):
    """Three blocks of 32 leave one without a partner."""
    return 512 if kind.endswith("K") else 96


def linear(kind, x, weights, y, bias=""):
    return [
        op("DequantizeGgml", weights, f"{weights}.f32", type=kind)
        if kind in GGML_TYPES
        else op("WidenWeights", weights, f"{weights}.f32"),
        op("MatMul", f"{x} {weights}.f32 {bias}", y, transpose_b=True),
    ]


def as_multiplied(kind, x):
    if kind not in GGML_TYPES:
        return x.astype(np.float64)
    blocks = x.reshape(len(x), -1, 32)
    peak = np.abs(blocks).max(-1, keepdims=True)
    return (np.rint(blocks * (127 / peak)).astype(np.float64) * peak / 127).reshape(x.shape)


def primitives(model, inputs):
    return [step.primitive for step in model.profile(inputs, 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_tied_weights_are_one_copy_of_the_size_of_the_file(tmp_path, kind):
    data, weights = stored(kind, 64, 512)
    inputs = {"x": ["rows", 512], "ids": ("s32", ["batch", 3])}
    ops = [*linear(kind, "x", "w", "y"), op("Gather", "w.f32 ids", "rows")]
    model = load_network(tmp_path, network(inputs, *ops, outputs=("y", "rows"), w=data))
    x, ids = normal(5, 512), np.array([[63, 0, -1], [17, 32, 17]], np.int32)
    found = model.run({"x": x, "ids": ids})
    assert_close(found["y"], as_multiplied(kind, x) @ weights.T)
    np.testing.assert_array_equal(found["rows"], weights[ids])
    assert data.nbytes <= model.memory["weights"] <= 1.01 * data.nbytes
    assert model.precision == (f"int{kind[1]}" if kind in GGML_TYPES else kind)
    with pytest.raises(primserve.Error, match="index 64 is outside a table of 64"):
        model.run({"x": x, "ids": ids + 1})


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_has_the_same_bits_in_any_batch(tmp_path, kind):
    length = length_of(kind)
    (data, weights), bias, x = stored(kind, 75, length), normal(75), normal(70, length)
    description = network(
        {"x": ["rows", length]}, *linear(kind, "x", "w", "y", "b"), w=data, b=bias
    )
    one, three = (load_network(tmp_path, description, threads=threads) for threads in (1, 3))
    whole = three.run({"x": x})["y"]
    assert_close(whole, as_multiplied(kind, x) @ weights.T + bias)
    for rows in (slice(69, 70), slice(3, 5), slice(1, 8), slice(9, 42), slice(0, 70)):
        np.testing.assert_array_equal(one.run({"x": x[rows]})["y"], whole[rows])


@pytest.mark.parametrize("kind", ["bf16", "f16"])
@pytest.mark.parametrize("rows", [1, 8, 21])
def test_weights_of_16_bits_give_the_bits_of_f32(tmp_path, kind, rows):
    x, ops = normal(rows, 96), linear(kind, "x", "w", "y")
    narrow, wide = (
        load_network(tmp_path, network({"x": [rows, 96]}, *ops, w=each)).run({"x": x})["y"]
        for each in stored(kind, 150, 96)
    )
    np.testing.assert_array_equal(narrow, wide)


def test_rounding_tied_weights_to_bf16_leaves_one_copy(tmp_path):
    ops = [op("Gather", "w.f32 ids", "x"), *linear("f32", "x", "w", "y")]
    weights = normal(64, 96)
    description = network({"ids": ("s32", [2])}, *ops, w=weights)
    model = load_network(tmp_path, description, fpmath="bf16")
    rounded = weights.astype(DTYPES["bf16"]).astype(np.float64)
    assert_close(model.run({"ids": [5, 63]})["y"], rounded[[5, 63]] @ rounded.T)
    assert model.memory["weights"] == weights.nbytes // 2


@pytest.mark.parametrize(
    ("kinds", "matmuls"), [("Q4_K Q4_K Q4_K", 1), ("Q5_0 Q5_0 Q8_0", 2), ("bf16 bf16 bf16", 1)]
)
def test_siblings_of_one_type_merge(tmp_path, kinds, matmuls):
    layers = dict(zip("qkv", kinds.split(), strict=True))
    made = {y: stored(kind, 9 + ord(y) % 9, 256, ord(y)) for y, kind in layers.items()}
    ops = [each for y, kind in layers.items() for each in linear(kind, "x", f"w{y}", y)]
    constants = {f"w{y}": data for y, (data, _) in made.items()}
    model = load_network(tmp_path, network({"x": [3, 256]}, *ops, outputs="qkv", **constants))
    inputs = {"x": normal(3, 256)}
    for y, found in model.run(inputs).items():
        assert_close(found, as_multiplied(layers[y], inputs["x"]) @ made[y][1].T)
    assert sum(each.endswith("matmul") for each in primitives(model, inputs)) == matmuls


@pytest.mark.parametrize(
    ("gate_kind", "up_kind", "steps"),
    [("Q4_0", "Q4_0", 1), ("Q6_K", "Q6_K", 1), ("Q4_0", "Q8_0", 2)],
)
def test_swiglu_is_one_matmul(tmp_path, gate_kind, up_kind, steps):
    (gate_data, gate), (up_data, up) = stored(gate_kind, 41, 256), stored(up_kind, 41, 256, 1)
    ops = [*linear(gate_kind, "x", "g", "gate"), *linear(up_kind, "x", "u", "up")]
    ops += [op("Swish", "gate", "open"), op("Multiply", "open up")]
    model = load_network(tmp_path, network({"x": ["rows", 256]}, *ops, g=gate_data, u=up_data))
    inputs = {"x": normal(37, 256) * 8}
    x = as_multiplied(gate_kind, inputs["x"])
    found = model.run(inputs)["y"]
    assert_close(found, x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T))
    np.testing.assert_array_equal(model.run({"x": inputs["x"][36:]})["y"], found[36:])
    assert primitives(model, inputs) == ["block_matmul"] * steps


@pytest.mark.parametrize("kind", ["Q5_0", "bf16"])
def test_requests_can_merge(tmp_path, kind):
    ops = [op("Gather", "w.f32 ids", "x"), *linear(kind, "x", "w", "y")]
    data, weights = stored(kind, 70, 96)
    model = load_network(tmp_path, network({"ids": ("s64", ["batch"])}, *ops, w=data))
    found = model.run({"ids": [69, 3]})["y"]
    assert_close(found, as_multiplied(kind, weights[[69, 3]]) @ weights.T)
    assert model.batching_obstacle is None


def test_a_nan_spoils_its_own_row_alone(tmp_path):
    description = network(
        {"x": [3, 64]}, *linear("Q8_0", "x", "w", "y"), w=stored("Q8_0", 5, 64)[0]
    )
    x = normal(3, 64)
    x[1, 40] = np.nan
    found = load_network(tmp_path, description).run({"x": x})["y"]
    assert np.isnan(found).tolist() == [[False] * 5, [True] * 5, [False] * 5]


def test_what_is_no_constant_of_whole_blocks_is_refused(tmp_path):
    statement = op("DequantizeGgml", "w", type="Q4_0")
    with pytest.raises(primserve.Error, match="Q4_0 blocks of 18 bytes"):
        load_network(tmp_path, network({}, statement, w=np.zeros((2, 20), np.uint8)))
    with pytest.raises(primserve.Error, match="takes a constant"):
        load_network(tmp_path, network({"w": ("u8", [2, 18])}, statement))
