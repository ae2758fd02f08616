"""A fused attention treats what lies under its mask as the model's own ops do."""

import numpy as np
import pytest

import primserve
from tests.support import OnnxBuilder, assert_matches_onnxruntime, normal

LOWEST = float(np.finfo(np.float32).min)
MASKINGS = {
    "where": lambda b, scores, keep, fill: b.Where(keep, scores, fill),
    "masked_fill": lambda b, scores, keep, fill: b.Where(b.Not(keep), fill, scores),
    "bias, then where": lambda b, s, keep, fill: b.Where(keep, b.Add(s, normal(2, 3, 5)), fill),
    "where, then bias": lambda b, s, keep, fill: b.Add(b.Where(keep, s, fill), normal(2, 3, 5)),
}


def check(folder, mask_scores, keep, poison):
    b = OnnxBuilder()
    q, k, v = (b.input(name, 2, 2, rows, 4) for name, rows in zip("qkv", (3, 5, 5), strict=True))
    scores = b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2]))
    weights = b.Softmax(mask_scores(b, scores, b.input("keep", *keep.shape, dtype=bool)))
    path = b.save(folder, b.MatMul(weights, v))
    inputs = {"q": normal(2, 2, 3, 4), "k": normal(2, 2, 5, 4), "v": normal(2, 2, 5, 4, seed=1)}
    inputs["k"][:, :, 3, 0] = poison
    inputs["keep"] = keep
    model = primserve.load(path)
    assert "attention" in [step.primitive for step in model.profile(inputs, 1)]
    assert_matches_onnxruntime(model, path, inputs)


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e36])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e31])
@pytest.mark.parametrize("masking", MASKINGS)
def test_a_key_that_where_masks_is_left_out(tmp_path, masking, fill, poison):
    causal = np.tri(3, 5, dtype=bool)
    # The second sample masks every key.
    padding = np.array([[1, 1, 1, 0, 1], [0, 0, 0, 0, 0]], bool).reshape(2, 1, 1, 5)
    for keep in (causal, padding):
        check(tmp_path, lambda *parts: MASKINGS[masking](*parts, fill), keep, poison)


def test_a_nan_goes_through_a_mask_that_is_added(tmp_path):
    def add_mask(b, scores, keep):
        return b.Add(scores, b.Where(keep, 0.0, LOWEST))

    check(tmp_path, add_mask, np.tri(3, 5, dtype=bool), np.nan)


def bart(b, scores, mask):
    return b.Reshape(b.Add(b.Reshape(scores, [-1, 3, 4, 5]), mask), [-1, 4, 5])


def deberta(b, scores, mask):
    biased = b.Reshape(b.Add(scores, normal(4, 5)), [-1, 3, 4, 5])
    return b.Where(b.Less(mask, -0.5), LOWEST, biased)


def swin(b, scores, mask):
    biased = b.Add(b.Reshape(scores, [-1, 3, 4, 5]), normal(3, 4, 5))
    return b.Add(b.Reshape(biased, [-1, 2, 3, 4, 5]), normal(2, 1, 4, 5))


@pytest.mark.parametrize("masking", [bart, deberta, swin, lambda b, scores, mask: scores])
def test_heads_that_are_merged_into_the_batch_are_fused(tmp_path, masking):
    b = OnnxBuilder()
    q, k, v = (
        b.Reshape(
            b.Transpose(b.input(name, "n", 2, rows, 3, 2), perm=[0, 1, 3, 2, 4]), [-1, rows, 2]
        )
        for name, rows in zip("qkv", (4, 5, 5), strict=True)
    )
    scores = b.MatMul(q, b.Transpose(k, perm=[0, 2, 1]))
    weights = b.Softmax(masking(b, scores, b.Reshape(b.input("mask", "n", 2, 5), [-1, 1, 1, 5])))
    y = b.Reshape(b.MatMul(b.Reshape(weights, [-1, 4, 5]), v), [-1, 3, 4, 2])
    path = b.save(tmp_path, b.Transpose(y, perm=[0, 2, 1, 3]))
    inputs = {"q": normal(2, 2, 4, 3, 2), "k": normal(2, 2, 5, 3, 2), "mask": normal(2, 2, 5)}
    inputs["v"] = normal(2, 2, 5, 3, 2, seed=1)
    model = primserve.load(path)
    assert "attention" in [step.primitive for step in model.profile(inputs, 1)]
    assert_matches_onnxruntime(model, path, inputs)
