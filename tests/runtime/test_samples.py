"""Sample inputs are ones that the model accepts, whatever its constraints."""

import numpy as np
import pytest

import primserve
from tests.support import OnnxBuilder, assert_matches_onnxruntime, normal


def recogniser(b):
    """Only a height of 48 leaves one row."""
    x = b.Conv(b.input("x", "n", 1, "h", "w"), b.weight(2, 1, 48, 4))
    return b.Squeeze(x, [2])


def pyramid(b):
    """Each side must be a multiple of 96."""
    x = b.input("x", "n", 1, "h", "w")
    small = b.MaxPool(x, kernel_shape=[96, 96], strides=[96, 96])
    return b.Concat(x, b.Resize(small, "", np.float32([1, 1, 96, 96])), axis=1)


def patches(b):
    """37 by 37 patches of 14 pixels, where neither side can be mended alone."""
    x = b.Conv(b.input("x", "n", 1, "h", "w"), b.weight(1, 1, 14, 14), strides=[14, 14])
    return b.MatMul(b.Reshape(x, [0, -1]), b.weight(37 * 37, 2))


def decoder(b):
    """The mask is as long as the cache and the new tokens together."""
    keys = b.Concat(b.input("past", "n", "past", 4), b.input("new", "n", "new", 4), axis=1)
    return b.Concat(keys, b.Unsqueeze(b.input("mask", "n", "past + new"), [2]), axis=2)


def sound(b):
    """Ten seconds at 16 kHz."""
    return b.Add(b.Reshape(b.input("x", "n", "samples"), [0, 400, 400]), b.weight(400))


def shape_from_values(b):
    return b.Reshape(b.input("x", 6, 7), b.input("shape", 2, dtype=np.int64))


@pytest.mark.parametrize("build", [recogniser, pyramid, patches, decoder, sound, shape_from_values])
def test_samples_meet_the_constraints(tmp_path, build):
    b = OnnxBuilder()
    path = b.save(tmp_path, build(b))
    model = primserve.load(path)
    trial = model.sampler.random(next(model.sampler.trial_sizes({})))
    for inputs in (model.sample_inputs(), trial):
        assert all(each.size for each in inputs.values())
        assert_matches_onnxruntime(model, path, inputs, 1e-4)


def test_the_other_sizes_follow_those_that_are_given(tmp_path):
    b = OnnxBuilder()
    shapes = primserve.load(b.save(tmp_path, decoder(b))).sample_shapes(
        {"past": 90, "new": 3, "n": 2}
    )
    assert shapes == {"past": (2, 90, 4), "new": (2, 3, 4), "mask": (2, 93)}


def test_random_indices_stay_within_the_smallest_table(tmp_path):
    b = OnnxBuilder()
    ids = b.Reshape(b.input("ids", "n", "length", dtype=np.int64), [-1])
    model = primserve.load(b.save(tmp_path, b.Gather(normal(9), ids), b.Gather(normal(4), ids)))
    assert set(model.sampler.random({"n": 2, "length": 50})["ids"].flat) == {0, 1, 2, 3}
