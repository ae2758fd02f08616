import json

import numpy as np
import pytest
import safetensors.numpy

import primserve
from tests.architectures import images, residual, tokens, transformer
from tests.support import DIGITS, network, normal, op, primserve_command


def error(found, expected):
    (a,), (b,) = found.values(), expected.values()
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def test_dynamic_scales_keep_requests_apart(tmp_path):
    path, inputs = transformer(tmp_path), tokens(4, 9)
    text = primserve_command("quantize", path, "-o", tmp_path / "int8")
    assert "12 layers in int8, and 0 kept in f32" in text
    model = primserve.load(tmp_path / "int8")
    assert (model.precision, model.batching_obstacle) == ("int8", None)
    together = model.run(inputs)
    assert 0 < error(together, primserve.load(path).run(inputs)) < 0.03
    alone = model.run({name: array[:1] for name, array in inputs.items()})
    assert np.array_equal(*alone.values(), next(iter(together.values()))[:1])
    assert "--force" in primserve_command("quantize", path, "-o", tmp_path / "int8", status=1)


def test_calibrated_scales_keep_activations_in_bytes(tmp_path):
    path, inputs = residual(tmp_path), images(2)
    np.savez(tmp_path / "samples.npz", **images(20))
    primserve_command(
        "quantize", path, "-o", tmp_path / "int8", "--calibration", tmp_path / "samples.npz"
    )
    model = primserve.load(tmp_path / "int8")
    assert 0 < error(model.run(inputs), primserve.load(path).run(inputs)) < 0.05
    convolutions = [step for step in model.profile(inputs, 1) if step.primitive == "convolution"]
    assert all("int8" in step.implementation for step in convolutions)
    assert all("dst_scales" in step.shapes for step in convolutions[:-1])
    assert not any(step.post_ops for step in model.profile(inputs, 1))


@pytest.mark.parametrize("option", ["--samples", "--calibration"])
def test_an_embedding_is_stored_as_int8_with_a_scale_for_each_entry(tmp_path, option):
    table, ids = normal(300, 64) * np.logspace(-3, 3, 300, dtype="f")[:, None], np.arange(-1, 299)
    description = network({"ids": ("s64", ["n"])}, op("Gather", "table ids"), table=table)
    (tmp_path / "model.json").write_text(json.dumps(description))
    np.save(tmp_path / "ids.npy", ids)
    primserve_command("quantize", tmp_path, "-o", tmp_path / "int8", option, tmp_path / "ids.npy")
    model = primserve.load(tmp_path / "int8")
    assert model.memory["weights"] < 0.28 * table.nbytes
    half_steps = abs(table[ids]).max(1, keepdims=True) / 127 / 2
    assert (abs(model.run({"ids": ids})["y"] - table[ids]) <= half_steps * 1.001).all()


@pytest.mark.parametrize(
    ("layer", "x", "w", "summed", "outputs"),
    [
        (op("MatMul", "x w"), [4, 63], (63, 40), 0, 1),
        (op("Convolution", "x w", weights_format="OIX"), [2, 5, 5, 15], (24, 15, 3, 3), 1, 0),
    ],
)
def test_no_pair_of_weights_can_overflow_16_bits(tmp_path, layer, x, w, summed, outputs):
    (tmp_path / "model.json").write_text(json.dumps(network({"x": x}, layer, w=normal(*w))))
    np.save(samples := tmp_path / "x.npy", normal(*x, seed=1))
    primserve_command("quantize", tmp_path, "-o", tmp_path / "int8", "--calibration", samples)
    saved = safetensors.numpy.load_file(tmp_path / "int8/weights.safetensors")
    (rounded,) = (each.astype(int) for each in saved.values() if each.shape == w)
    for channel in np.moveaxis(rounded, (outputs, summed), (0, 1)):
        pairs = abs(channel[:-1:2] + channel[1::2])
        assert 255 * pairs.max() < 2**15
        assert max(pairs.max(), abs(channel).max()) >= 126, "precision is wasted"


def test_a_layer_that_hurts_stays_in_f32(tmp_path):
    """One input dwarfs the rest, which then round to 0, and the weights ignore just that one."""
    gain, deaf = np.float32([1e4] + [1] * 31), normal(32, 32, seed=1)
    deaf[0] = 0
    ops = (
        op("MatMul", "x w", "first"),
        op("ReLU", "first", "a"),
        op("Multiply", "a gain", "b"),
        op("MatMul", "b deaf", "y"),
    )
    (tmp_path / "model.json").write_text(
        json.dumps(network({"x": ["n", 32]}, *ops, w=normal(32, 32), gain=gain, deaf=deaf))
    )
    np.save(tmp_path / "x.npy", x := normal(16, 32))
    text = primserve_command(
        "quantize", tmp_path, "-o", tmp_path / "int8", "--samples", tmp_path / "x.npy"
    )
    assert "1 layers in int8, and 1 kept in f32\n  y: alone" in text
    assert (
        error(*(primserve.load(each).run({"x": x}) for each in (tmp_path / "int8", tmp_path)))
        < 0.03
    )


@pytest.mark.parametrize(
    ("samples", "option", "message"),
    [
        (np.ones((2, 3)), (), "x.npy: input 'image': expected shape"),
        (np.ones((0, 1, 8, 8)), (), "x.npy holds no samples"),
        (np.full((1, 1, 8, 8), np.inf), (), "is not finite"),
        (normal(3, 1, 8, 8), ("--tolerance", "0"), "even one int8 layer"),
    ],
)
def test_a_failure_is_explained_and_writes_nothing(tmp_path, samples, option, message):
    np.save(tmp_path / "x.npy", samples)
    arguments = ("-o", tmp_path / "out", "--calibration", tmp_path, *option)
    assert message in primserve_command("quantize", DIGITS, *arguments, status=1)
    assert not (tmp_path / "out").exists()
