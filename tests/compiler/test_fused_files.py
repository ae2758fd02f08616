"""An optimised or block-quantised file runs on the primitives of its plain one."""

from collections import Counter

import numpy as np
import onnx
import pytest

import primserve
from tests.architectures import WIDTH, tokens, transformer
from tests.fused_architectures import FUSED_STYLES, block_transformer, fused_transformer
from tests.support import OnnxBuilder, assert_matches_onnxruntime, normal


def layers(model, inputs):
    """The heavy primitives, each with its result's shape and what it skips or fuses."""
    return Counter(
        (
            step.primitive.removeprefix("block_"),
            tuple(step.shapes["dst"]),
            tuple(step.post_ops),
            *(role in step.shapes for role in ("bias", "live_rows", "live_keys")),
        )
        for step in model.profile(inputs, 1)
        if step.primitive in ("matmul", "block_matmul", "attention") and step.shapes["dst"][-1] > 2
    )


@pytest.mark.parametrize("style", FUSED_STYLES)
@pytest.mark.parametrize("classify", [False, True])
def test_a_fused_encoder(tmp_path, style, classify):
    plain = primserve.load(transformer(tmp_path, classify=classify))
    path, inputs = fused_transformer(tmp_path, style, classify), tokens(4, 11)
    model = primserve.load(path)
    assert_matches_onnxruntime(model, path, inputs)
    assert model.batching_obstacle is None
    found, expected = layers(model, inputs), layers(plain, inputs)
    if style == "standard":  # it has no bias before its attention
        found, expected = (
            Counter(key[:3] + key[4:] for key in c.elements()) for c in (found, expected)
        )
    assert found == expected
    wide = [s for s in model.profile(inputs, 1) if s.shapes["dst"][-1] == WIDTH]
    assert Counter(step.primitive for step in wide)["binary"] == 1


def test_a_row_that_is_all_padding_keeps_its_scores(tmp_path):
    """Adding the default mask value of -10,000 rounds them to a thousandth."""
    path = fused_transformer(tmp_path)
    assert_matches_onnxruntime(primserve.load(path), path, tokens(5, 11), tolerance=2e-3)


def test_a_block_quantised_encoder(tmp_path):
    plain, inputs = primserve.load(transformer(tmp_path, classify=True)), tokens(7, 29)
    path = block_transformer(tmp_path)
    model = primserve.load(path)
    assert_matches_onnxruntime(model, path, inputs)
    assert (model.precision, model.batching_obstacle) == ("int4", None)
    assert layers(model, inputs) == layers(plain, inputs)


@pytest.mark.parametrize("form", ["divide", "reciprocal", "one over"])
def test_rms_norm_is_one_primitive(tmp_path, form):
    def compute(b, x):
        root = b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2.0), axes=[-1]), 1e-6))
        inverse = b.Reciprocal(root) if form == "reciprocal" else b.Div(1.0, root)
        return b.Mul(normal(20), b.Div(x, root) if form == "divide" else b.Mul(x, inverse))

    x = normal(3, 20) + np.float32(2)
    b = OnnxBuilder()
    path = b.save(tmp_path, compute(b, b.input("x", "n", 20)))
    model = primserve.load(path)
    assert_matches_onnxruntime(model, path, {"x": x})
    assert [step.primitive for step in model.profile({"x": x}, 1)] == ["layer_normalization"]


@pytest.mark.parametrize("style", ["sdpa", "causal"])
def test_requests_merge_when_the_mask_is_indexed_by_the_sizes_of_the_ids(tmp_path, style):
    """PyTorch's exporter writes that, and no op then says that the two inputs agree."""
    path = transformer(tmp_path, style)
    proto = onnx.load(path)
    for node in proto.graph.node:
        if node.op_type == "Shape" and node.input[0].startswith("Cast"):
            node.input[0] = "ids"
    assert proto != onnx.load(path)
    onnx.save(proto, path)
    model = primserve.load(path)
    assert model.batching_obstacle is None
    assert_matches_onnxruntime(model, path, tokens(4, 11))
