"""Converters for ONNX's own Attention and RotaryEmbedding."""

import math

from primserve.formats.onnx import heads
from primserve.formats.onnx.maths import add, equal, less, subtract, where
from primserve.formats.onnx.node import Node, converts
from primserve.graph.dims import Dim
from primserve.graph.ops.indexing import Gather, Pad
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.reduction import ReduceMax
from primserve.graph.ops.rotary import rotated
from primserve.graph.tensor import Tensor, apply, constant


def _given_bias(node: Node, keys: Dim) -> Tensor | None:
    """attn_mask as a bias of four dimensions. The keys beyond its end are masked."""
    if not node.optional(3):
        return None
    mask = node.ranked(3, 0, 4)
    bias = where(mask, 0.0, -math.inf) if mask.dtype == "boolean" else mask
    if bias.rank:
        bias = apply(Pad(-1, 0, keys - bias.shape[-1]), bias, constant(-math.inf, "f32"))
    return reshape(bias, (1,) * (4 - bias.rank) + bias.shape)


def _bias(node: Node, queries: Tensor, keys: Dim, past: Dim) -> Tensor | None:
    batch, _, count, _ = queries.shape
    first: Tensor | Dim = past
    masks = []
    if lengths := node.optional(6):
        node.check.that(not node.optional(4), "nonpad_kv_seqlen does not go with past_key")
        lengths = heads.per_sequence(lengths, batch)
        first, masks = subtract(lengths, count), [less(heads.key_positions(keys), lengths)]
    left, right = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    node.check.that(min(left, right) >= -1, "a window's size is -1, or not negative")
    right = 0 if node.flag("is_causal") else right
    masks += heads.window(heads.query_positions(count, first), keys, left, right)
    given, own = _given_bias(node, keys), heads.as_bias(masks)
    return add(given, own) if given and own else given or own


@converts("Attention")
def _attention(node: Node) -> list[Tensor]:
    node.ignore("softmax_precision")  # it is always f32
    is_merged = node.ranked(0, 3, 4).rank == 3
    q, k, v = (node.ranked(index, node[0].rank, node[0].rank) for index in range(3))
    q_heads, kv_heads = (node.attribute(f"{each}_num_heads", 0) for each in ("q", "kv"))
    if is_merged:
        q = heads.split_heads(node.check, q, q_heads)
        k, v = (heads.split_heads(node.check, each, kv_heads) for each in (k, v))
    past_keys, past_values = node.optional(4), node.optional(5)
    node.check.that(bool(past_keys) == bool(past_values), "past_key and past_value go together")
    k, v = heads.after_past(past_keys, k), heads.after_past(past_values, v)
    bias = _bias(node, q, k.shape[2], past_keys.shape[2] if past_keys else 0)
    scale, softcap = node.attribute("scale", None, "FLOAT"), node.attribute("softcap", 0.0)
    y, *scores = heads.attend(node.check, q, k, v, bias, scale=scale, softcap=softcap)
    # A query that may see no key gives zeros. Causality alone always leaves it the first key.
    if bias and (
        node.optional(3) or node.optional(6) or node.attribute("left_window_size", -1) >= 0
    ):
        is_empty = equal(apply(ReduceMax((3,), keep_dims=True), bias), -math.inf)
        y, scores[3] = where(is_empty, 0.0, y), where(is_empty, 0.0, scores[3])
    if node.output_count > 2:
        node.result_floats[2] = node.input_type(2)
    step = node.choice("qk_matmul_output_mode", 0, 1, 2, 3)
    return [heads.merge_heads(y) if is_merged else y, k, v, scores[step]]


def rotate_heads(node: Node, count: Dim, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates input 0, which has `count` heads, by angles [batch, tokens, pairs]."""
    x = node.ranked(0, 3, 4)
    split = heads.split_heads(node.check, x, count) if x.rank == 3 else x
    size = node.attribute("rotary_embedding_dim", 0) or split.shape[3]
    for each in (cos, sin):
        node.check.that(each.rank == 3, f"expected angles for each token, got {each}")
        node.check.equal("the rotated channels, two for each angle", 2 * each.shape[2], size)
    cos, sin = (reshape(each, (each.shape[0], 1, *each.shape[1:])) for each in (cos, sin))
    y = rotated(node.check, split, cos, sin, node.flag("interleaved"))
    return heads.merge_heads(y) if x.rank == 3 else y


@converts("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Tensor:
    cos, sin = node[1], node[2]
    if positions := node.optional(3):
        cos, sin = (apply(Gather(0), each, positions) for each in (cos, sin))
    return rotate_heads(node, node.attribute("num_heads", 0), cos, sin)
