"""Converters for GroupQueryAttention and RotaryEmbedding."""

import numpy as np

from primserve.formats.onnx import heads
from primserve.formats.onnx.attention import rotate_heads
from primserve.formats.onnx.maths import add, less, maximum, minimum, multiply, subtract, where
from primserve.formats.onnx.microsoft.domain import microsoft, refuse_inputs
from primserve.formats.onnx.node import Node
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather, Pad, Range, Slice
from primserve.graph.ops.layout import Broadcast, Concat, reshape
from primserve.graph.ops.rotary import rotated
from primserve.graph.tensor import Tensor, apply, constant


def _following(first: Tensor, count: Dim) -> Tensor:
    """Positions [batch or 1, count], which count up from each of `first`."""
    return add(reshape(first, (first.size, 1)), apply(Range(count)))


@microsoft("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Tensor:
    node.choice("scale", 1.0)
    node.choice("is_packed_batching", 0)
    x, positions = node.ranked(0, 3, 4), node.ranked(1, 0, 2)
    if positions.rank < 2:
        positions = _following(reshape(positions, ()), x.shape[-2])
    cos, sin = (apply(Gather(0), node.ranked(index, 2, 2), positions) for index in (2, 3))
    count = node.attribute("num_heads", 0)
    if x.rank == 3 and not node.attribute("rotary_embedding_dim", 0):
        node.check.at_least("the number of angles", cos.shape[2], 1)
        count = x.shape[2] // (2 * cos.shape[2])
    return rotate_heads(node, count, cos, sin)


def _queries_keys_values(node: Node) -> list[Tensor]:
    q_heads, kv_heads = node.attribute("num_heads", 0), node.attribute("kv_num_heads", 0)
    counts = (q_heads, kv_heads, kv_heads)
    node.check.that(min(counts) > 0, "expected a positive num_heads and kv_num_heads")
    if node.optional(1):
        parts = [node[0], node[1], node[2]]
    else:
        size = node.ranked(0, 3, 3).shape[2] // sum(counts)
        node.check.equal("the channels of the packed input", node[0].shape[2], size * sum(counts))
        parts = heads.split_last(node[0], *(count * size for count in counts))
    return [heads.split_heads(node.check, *each) for each in zip(parts, counts, strict=True)]


def _lengths(node: Node, batch: Dim, most: Dim) -> Tensor:
    """Each sequence's tokens, old and new. Looking them up refuses a run with any out of range."""
    last = apply(TypeCast("s64"), heads.per_sequence(node[5], batch))
    return apply(Gather(0), apply(Range(most + 1, 1)), where(less(last, 0), most, last))


def _rotate(node: Node, x: Tensor, first: Tensor, is_prompt: Tensor) -> Tensor:
    batch, _, count, _ = x.shape
    positions = _following(first, count)
    if node.optional(9):
        # For a first prompt, ONNX Runtime counts up from the very first position.
        given = node.ranked(9, 2, 2)
        corner = apply(Slice(0, 0, 1), apply(Slice(1, 0, 1), given))
        positions = where(is_prompt, _following(corner, count), given)
    positions = reshape(apply(Broadcast((batch, count)), positions), (batch, 1, count))
    cos, sin = (apply(Gather(0), node.ranked(index, 2, 2), positions) for index in (7, 8))
    return rotated(node.check, x, cos, sin, node.flag("rotary_interleaved"))


def _present(past: Tensor | None, new: Tensor, first: Tensor, capacity: Dim) -> Tensor:
    """For each sequence: its `first` entries of the past, then the new ones, then zeros."""
    batch, count, tokens, size = new.shape
    if not past:
        return apply(Pad(2, 0, capacity - tokens), new, constant(0, "f32"))
    zeros = apply(Broadcast((batch, count, 1, size)), constant(0, "f32"))
    joined = apply(Concat(2), past, new, zeros)
    length, at = joined.shape[2], heads.key_positions(capacity)
    later = where(less(at, add(first, tokens)), add(subtract(at, first), past.shape[2]), length - 1)
    starts = reshape(multiply(apply(Range(batch * count)), length), (batch, count, 1, 1))
    rows = reshape(add(starts, where(less(at, first), at, later)), (batch, count, capacity))
    return apply(Gather(0), reshape(joined, (batch * count * length, size)), rows)


def _sink(node: Node) -> Tensor | None:
    is_smooth = node.choice("smooth_softmax", -1, 0, 1) == 1
    if sinks := node.optional(11):
        return reshape(sinks, (sinks.size, 1, 1))
    return constant(0, "f32") if is_smooth else None


def _refuse_unsupported(node: Node) -> None:
    refuse_inputs(node, k_scale=12, v_scale=13, q_norm_weight=14, k_norm_weight=15)
    refuse_inputs(node, query_seqlens=16)
    node.ignore("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon", "rotary_interleaved")
    for name in ("sliding_window_cache", "qk_output", "kv_cache_bit_width"):
        node.choice(name, 0)
    for name in ("k_quant_type", "v_quant_type"):
        node.choice(name, "NONE")


@microsoft("GroupQueryAttention")
def _group_query_attention(node: Node) -> list[Tensor]:
    """A first prompt is padded on the right. After it, each sequence has its own length."""
    _refuse_unsupported(node)
    q, k, v = _queries_keys_values(node)
    batch, _, count, _ = q.shape
    past_keys, past_values = (node.optional(i) and node.ranked(i, 4, 4) for i in (3, 4))
    node.check.that(bool(past_keys) == bool(past_values), "past_key and past_value go together")
    room = past_keys.shape[2] if past_keys else 0
    totals = node.required_ints(6, "total_sequence_length")
    node.check.equal("the size of total_sequence_length", len(totals), 1)
    (total,) = totals
    node.check.equal("the number of new keys", k.shape[2], count)
    node.check.at_least("total_sequence_length", total, count)
    lengths = _lengths(node, batch, dims.minimum(total, room + count))
    first = maximum(subtract(lengths, count), 0)

    if node.flag("do_rotary"):
        is_prompt = less(constant(np.array(total - count, object)), 1)
        q, k = (_rotate(node, each, first, is_prompt) for each in (q, k))
    else:
        # These serve only to rotate.
        for index in (7, 8, 9):
            node.optional(index)
    capacity = dims.maximum(total, room)
    present = [_present(*each, first, capacity) for each in ((past_keys, k), (past_values, v))]

    reach = node.attribute("local_window_size", -1)
    node.check.that(reach == -1 or reach > 0, "expected a local_window_size of -1, or above 0")
    # A padded query takes the last real position, so that it always sees a key.
    positions = minimum(heads.query_positions(count, first), subtract(lengths, 1))
    masks = [less(heads.key_positions(total), lengths)]
    masks += heads.window(positions, total, max(reach - 1, -1), node.flag("causal", 1) - 1)
    bias = node.optional(10) and apply(Slice(3, 0, total), node.ranked(10, 4, 4))
    attended = heads.attend(
        node.check,
        q,
        *(apply(Slice(2, 0, total), each) for each in present),
        heads.as_bias(masks),
        bias,
        scale=node.attribute("scale", 0.0) or None,
        softcap=node.attribute("softcap", 0.0),
        sink=_sink(node),
    )
    return [heads.merge_heads(attended.result), *present]
