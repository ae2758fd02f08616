"""Each pass changes the stream as it should, and leaves the results as they were."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import primserve
from primserve.compiler import passes, program
from primserve.graph.ops.binary import Add
from primserve.graph.tensor import apply
from primserve.runtime.workspaces import workspaces
from tests.architectures import (
    LOWEST,
    TRANSFORMER_STYLES,
    convolutional,
    detector,
    images,
    one_hot_classifier,
    quantized,
    quantized_activation,
    tokens,
    transformer,
)
from tests.fused_architectures import block_transformer
from tests.support import (
    OnnxBuilder,
    assert_close,
    assert_matches_onnxruntime,
    load_network,
    network,
    normal,
    op,
)

CLASSIFIERS = [
    (partial(transformer, style=style, classify=True), tokens(7, 29))
    for style in TRANSFORMER_STYLES
]
CONVOLUTIONAL = (convolutional, images(2))
DETECTOR = (detector, images(2, 8, 12))
QUANTIZED = (quantized, images(2))
MODELS_FOR_PASS = {
    "arrange_quantization": [QUANTIZED],
    "fuse_block_weights": [(block_transformer, tokens(7, 29))],
    "fuse_int8_gemms": [QUANTIZED],
    "fuse_requantization": [QUANTIZED],
    "tabulate_int8": [(quantized_activation, images(2))],
    "simplify": [CLASSIFIERS[1]],
    "recognise": [CONVOLUTIONAL, *CLASSIFIERS],
    "fuse_attention": CLASSIFIERS,
    "fold_affine": [CONVOLUTIONAL, CLASSIFIERS[0]],
    "hoist_slices": CLASSIFIERS,
    "merge_matmuls": CLASSIFIERS,
    "skip_padding": CLASSIFIERS,
    "fuse_post_ops": [CONVOLUTIONAL, CLASSIFIERS[0]],
    "join_chains": [CONVOLUTIONAL],
    "concat_in_place": [CONVOLUTIONAL],
    "compute_in_place": [DETECTOR],
    "sink_views": [DETECTOR],
    "shrink_pointwise": [DETECTOR],
    "merge_transposes": [DETECTOR],
    "gather_products": [(one_hot_classifier, {"ids": np.arange(-7, 9)})],
}


def stream(model, inputs):
    return [(step.primitive, step.shapes, step.post_ops) for step in model.profile(inputs, 1)]


@pytest.mark.parametrize(
    "name", sorted({each.__name__ for each in passes.PASSES + program.CALL_PASSES})
)
def test_results_are_the_same_without_a_pass(tmp_path, monkeypatch, name):
    for build, inputs in MODELS_FOR_PASS[name]:
        path = build(tmp_path)
        with_pass = primserve.load(path)
        with monkeypatch.context() as patch:
            for module, listed in ((passes, "PASSES"), (program, "CALL_PASSES")):
                patch.setattr(
                    module, listed, [p for p in getattr(module, listed) if p.__name__ != name]
                )
            without = primserve.load(path)
        assert stream(with_pass, inputs) != stream(without, inputs)
        # Sums in another order may tip a rounding to int8, by one step of 255.
        tolerance = 3 / 255 if build is quantized else 1e-5
        assert_close(*with_pass.run(inputs).values(), *without.run(inputs).values(), tolerance)


def test_a_constraint_that_a_pass_adds_is_checked(tmp_path, monkeypatch):
    def add_the_inputs(graph):
        graph.outputs = {"y": apply(Add("none"), *graph.inputs)}

    monkeypatch.setattr(passes, "PASSES", [add_the_inputs])
    model = load_network(tmp_path, network({"a": ["m"], "b": ["n"]}, op("Concat", "a b", axis=0)))
    with pytest.raises(primserve.InputError, match="expected 2, got 3"):
        model.run({"a": normal(2), "b": normal(3)})


@pytest.mark.parametrize("style", TRANSFORMER_STYLES)
def test_a_transformer_layer_takes_seven_primitives(tmp_path, style):
    steps = primserve.load(transformer(tmp_path, style)).profile(tokens(2, 9), 1)
    counts = Counter(step.primitive for step in steps if step.shapes["dst"][-1] >= 16)
    embedding = {"gather": 2, "binary": 1}
    assert counts == {**embedding, "matmul": 2 * 4, "attention": 2, "layer_normalization": 2 * 2}


def test_a_classifier_computes_one_token_in_its_last_layer(tmp_path):
    steps = primserve.load(transformer(tmp_path, classify=True)).profile(tokens(2, 9), 1)
    matmuls = [
        step for step in steps if step.primitive == "matmul" and len(step.shapes["dst"]) == 3
    ]
    assert Counter((step.shapes["dst"][1], "live_rows" in step.shapes) for step in matmuls) == {
        (9, True): 5,
        (1, False): 4,
    }


@pytest.mark.parametrize("style", TRANSFORMER_STYLES)
def test_skipped_rows_never_reach_an_output(tmp_path, style):
    path = transformer(tmp_path, style, classify=True)
    model, random = primserve.load(path), np.random.default_rng(0)
    for _ in range(15):
        inputs = tokens(4, 33)
        inputs["mask"] = np.cumsum(random.random((4, 33)) < random.random((4, 1)) ** 3, axis=1) % 2
        model.run(inputs)
        workspaces._idle[-1].memory[:] = 0xFF  # NaN, wherever a skipped row lies
        assert_matches_onnxruntime(model, path, inputs)


def test_padded_outputs_are_skipped_only_on_request(tmp_path):
    path, inputs = transformer(tmp_path), tokens(5, 29)
    (whole,) = primserve.load(path).run(inputs).values()
    (skipped,) = primserve.load(path, skip_padding=True).run(inputs).values()
    live = (inputs["mask"] | ~inputs["mask"].any(axis=1, keepdims=True)).astype(bool)
    assert whole[~live].all()
    assert_close(skipped, whole * live[..., None])


def attention_model(folder, mask_of):
    b = OnnxBuilder()
    x, mask = b.input("x", 1, 2, "s", 8), b.input("mask", 1, 1, 1, "s")
    q, k, v = (b.MatMul(x, b.weight(8, 8)) for _ in range(3))
    scores = mask_of(b, b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), mask)
    return b.save(folder, b.Gather(b.MatMul(b.Softmax(scores), v), -1, axis=2))


@pytest.mark.parametrize(
    "mask_of",
    [
        lambda b, scores, mask: b.Add(scores, mask),
        lambda b, scores, mask: b.Mul(b.Add(scores, mask), 0.5),
        lambda b, scores, mask: b.Where(b.Less(mask, 0.0), -5.0, scores),
        lambda b, scores, mask: b.Add(b.Where(b.Less(mask, 0.0), LOWEST, scores), mask),
    ],
)
@pytest.mark.parametrize("low", [-3, -1e4, -1e31])
def test_masks_that_only_look_like_padding(tmp_path, mask_of, low):
    path = attention_model(tmp_path, mask_of)
    inputs = {
        "x": normal(1, 2, 20, 8),
        "mask": np.float32([0] * 5 + [low] * 15).reshape(1, 1, 1, 20),
    }
    assert_matches_onnxruntime(primserve.load(path), path, inputs)


def test_a_row_that_two_masks_hide_stays_uniform(tmp_path):
    def twice(b, scores, mask):
        return b.Where(b.Less(mask, 1.0), LOWEST, b.Add(scores, mask))

    path = attention_model(tmp_path, twice)
    inputs = {"x": normal(1, 2, 4, 8), "mask": np.float32([[[[0, 0, LOWEST, LOWEST]]]])}
    assert_matches_onnxruntime(primserve.load(path), path, inputs)


def test_a_residual_is_not_overwritten_by_a_part_of_something_larger(tmp_path):
    b = OnnxBuilder()
    x = b.input("x", 1, 16, 1, 1)
    first, residual, last = (b.Conv(x, b.weight(16, 16, 1, 1)) for _ in range(3))
    joined = b.Concat(b.Add(first, b.Softmax(residual, axis=1)), last, axis=1)
    path = b.save(tmp_path, b.Softmax(joined, axis=1), b.Softmax(b.Abs(joined), axis=1))
    assert_matches_onnxruntime(primserve.load(path), path, {"x": normal(1, 16, 1, 1)})


def test_a_tensor_with_other_readers_is_neither_fused_away_nor_overwritten(tmp_path):
    b = OnnxBuilder()
    x = b.input("x", 1, 8, "h", "w")
    first = b.Conv(x, b.weight(8, 8, 1, 1))
    scaled, residual = b.Mul(first, 3.0), b.Relu(first)
    same = b.Add(b.Conv(residual, b.weight(8, 8, 3, 3), pads=[1] * 4), residual)
    later = b.Add(b.Conv(same, b.weight(8, 8, 1, 1)), scaled)
    path = b.save(tmp_path, b.Sub(later, scaled), first)
    assert_matches_onnxruntime(primserve.load(path), path, {"x": normal(1, 8, 9, 9)})
