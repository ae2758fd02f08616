"""Converters for Attention and MultiHeadAttention, which share their forms of mask."""

import numpy as np

from primserve.formats.onnx import heads
from primserve.formats.onnx.maths import add, less, where
from primserve.formats.onnx.microsoft.domain import microsoft, refuse_inputs
from primserve.formats.onnx.node import Node
from primserve.graph.dims import Dim
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather, Pad, Slice
from primserve.graph.ops.layout import Concat, move_axis, reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.reduction import ReduceMax
from primserve.graph.tensor import Tensor, apply, constant

_LOWEST = float(np.finfo(np.float32).min)

# The default mask_filter_value. It is meant to give a key the weight 0.
_FILTER = -10000.0


def _kept_keys(node: Node, mask: Tensor, batch: Dim, keys: Dim) -> list[Tensor]:
    """A mask has flags for each key, or for each query and key; or ends, and perhaps starts."""
    node.check.that(1 <= mask.rank <= 3, f"expected a mask of 1 to 3 dimensions, got {mask}")
    if mask.rank > 1:
        # ONNX Runtime ignores a mask [batch or 1, 1], since it would shift all scores alike.
        rows, *middle, length = mask.shape
        node.check.equal("the length of the mask", length, keys, 1)
        return [less(0, reshape(mask, (rows, 1, *(middle or [1]), length)))]
    node.check.equal("the length of a mask of positions", mask.size, batch, 2 * batch)
    bounds, positions = apply(TypeCast("s64"), mask), heads.key_positions(keys)
    if mask.size == batch:
        return [less(positions, heads.per_sequence(bounds, batch))]
    bounds = apply(Pad(0, 0, 2 * batch - mask.size), bounds, constant(0, "s64"))
    ends, starts = (heads.per_sequence(e, batch) for e in heads.split_last(bounds, batch, batch))
    return [less(positions, ends), heads.at_least(positions, starts)]


def _mask_bias(node: Node, mask: Tensor | None, q: Tensor, keys: Dim, past: Dim) -> Tensor | None:
    batch, _, count, _ = q.shape
    filler = node.attribute("mask_filter_value", _FILTER)
    bias = heads.as_bias(_kept_keys(node, mask, batch, keys) if mask else [], filler)
    if node.flag("unidirectional") and count != 1:
        (is_past,) = heads.window(heads.query_positions(count, past), keys, -1, 0)
        bias = where(is_past, bias or 0.0, _LOWEST)
    if bias and mask and _LOWEST < filler <= _FILTER:
        # Give those keys exactly that weight, so that padding can be skipped. A query that has no
        # other keys keeps its scores.
        best = apply(ReduceMax((3,), keep_dims=True), bias)
        bias = where(less(bias, best), _LOWEST, bias)
    return bias


def _attend(
    node: Node, qkv: list[Tensor], past: list[Tensor], mask: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """Returns the result, and the keys and values with their past."""
    q, *new = qkv
    k, v = map(heads.after_past, past, new) if past else new
    mask_bias = _mask_bias(node, mask, q, k.shape[2], past[0].shape[2] if past else 0)
    scale = node.attribute("scale", 0.0) or None
    y = heads.attend(node.check, q, k, v, mask_bias, bias, scale=scale).result
    return [heads.merge_heads(y), k, v]


def self_attention(
    node: Node, qkv: list[Tensor], mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """Attention after its projection. `past` has the keys and the values along its first axis."""
    node.choice("do_rotary", 0)
    node.ignore("rotary_embedding_dim")
    node.choice("past_present_share_buffer", 0)
    qkv = [heads.split_heads(node.check, each, node.attribute("num_heads", 0)) for each in qkv]
    earlier = []
    if past:
        node.check.that(past.rank == 5, f"expected a past of 5 dimensions, got {past}")
        node.check.equal("the first size of the past", past.shape[0], 2)
        earlier = [apply(Gather(0), past, constant(index)) for index in (0, 1)]
    y, *present = _attend(node, qkv, earlier, mask, bias)
    if not node.has_output_after_first:
        return [y]
    return [y, apply(Concat(0), *(reshape(each, (1, *each.shape)) for each in present))]


@microsoft("Attention")
def _attention(node: Node) -> list[Tensor]:
    refuse_inputs(node, past_sequence_length=6)
    weights, bias = node.ranked(1, 2, 2), node.optional(2)
    sizes = node.attribute("qkv_hidden_sizes", ()) or (weights.shape[1] // 3,) * 3
    node.check.equal("the length of qkv_hidden_sizes", len(sizes), 3)
    node.check.equal("the columns of the weights", weights.shape[1], sum(sizes))
    # Three matmuls, since only some of the queries may be needed. If all are, they merge again.
    parts = [heads.split_last(each, *sizes) for each in filter(None, (weights, bias))]
    qkv = [apply(MatMul(), node[0], *each) for each in zip(*parts, strict=True)]
    return self_attention(node, qkv, node.optional(3), node.optional(4), node.optional(5))


def _unpacked(x: Tensor, count: int) -> list[Tensor]:
    """The parts of x [batch, tokens, heads, count, size], each with its heads merged."""
    split = move_axis(reshape(x, (*x.shape[:3], count, x.shape[4])), 1, 2)
    return [heads.merge_heads(apply(Gather(3), split, constant(i))) for i in range(count)]


@microsoft("MultiHeadAttention")
def _multi_head_attention(node: Node) -> list[Tensor]:
    refuse_inputs(node, past_sequence_length=8, cache_indirection=9)
    if node.ranked(0, 3, 5).rank == 5:
        qkv = _unpacked(node[0], 3)
    elif node.ranked(1, 3, 5).rank == 5:
        qkv = [node[0], *_unpacked(node[1], 2)]
    else:
        qkv = [node[0], node[1], node.ranked(2, 3, 4)]
    # Keys and values whose heads are split come from an earlier step, and have their bias.
    count = node.attribute("num_heads", 0)
    start: Dim = 0
    for index, x in enumerate(qkv):
        if x.rank != 4 or index == 0:
            if bias := node.optional(3):
                x = add(x, apply(Slice(0, start, start := start + x.shape[-1]), bias))
            qkv[index] = heads.split_heads(node.check, x, count)
    past = [*filter(None, (node.optional(6), node.optional(7)))]
    node.check.that(len(past) != 1, "past_key and past_value go together")
    return _attend(node, qkv, past, node.optional(4), node.optional(5))
