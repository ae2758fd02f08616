"""Converters for GroupQueryAttention and RotaryEmbedding."""

from functools import partial

import numpy as np

from primserve.formats.onnx import heads
from primserve.formats.onnx.attention import rotate_heads
from primserve.formats.onnx.maths import add, less, maximum, minimum, subtract, where
from primserve.formats.onnx.microsoft import kv_cache
from primserve.formats.onnx.microsoft.domain import microsoft, refuse_inputs
from primserve.formats.onnx.node import Node
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather, Range, Slice
from primserve.graph.ops.layout import Broadcast, reshape
from primserve.graph.ops.normalization import RMSNorm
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
    is_interleaved = node.flag("rotary_interleaved")
    if not node.flag("do_rotary"):
        for unused in (7, 8, 9):
            node.optional(unused)
        return x
    batch, _, count, _ = x.shape
    positions = _following(first, count)
    if node.optional(9):
        # For a first prompt, ONNX Runtime counts up from the very first position.
        given = node.ranked(9, 2, 2)
        corner = apply(Slice(0, 0, 1), apply(Slice(1, 0, 1), given))
        positions = where(is_prompt, _following(corner, count), given)
    positions = reshape(apply(Broadcast((batch, count)), positions), (batch, 1, count))
    cos, sin = (apply(Gather(0), node.ranked(index, 2, 2), positions) for index in (7, 8))
    return rotated(node.check, x, cos, sin, is_interleaved)


def _sink(node: Node) -> Tensor | None:
    is_smooth = node.choice("smooth_softmax", -1, 0, 1) == 1
    if sinks := node.optional(11):
        return reshape(sinks, (sinks.size, 1, 1))
    return constant(0, "f32") if is_smooth else None


def _refuse_unsupported(node: Node) -> None:
    refuse_inputs(node, k_scale=12, v_scale=13, query_seqlens=16)
    for name in ("qk_output", "kv_cache_bit_width"):
        node.choice(name, 0)
    for name in ("k_quant_type", "v_quant_type"):
        node.choice(name, "NONE")


def _normalised(node: Node, x: Tensor, side: str, index: int) -> Tensor:
    epsilon = node.attribute(f"{side}_norm_epsilon", node.attribute("qk_norm_epsilon", 1e-6))
    return apply(RMSNorm(epsilon=epsilon), x, node[index]) if node.optional(index) else x


def _attend(
    node: Node, q: Tensor, keys: Tensor, values: Tensor, first: Tensor, lengths: Tensor
) -> Tensor:
    """Each sequence has `lengths` keys, and its queries lie from `first` on among them."""
    total, reach = keys.shape[2], node.attribute("local_window_size", -1)
    node.check.that(reach == -1 or reach > 0, "expected a local_window_size of -1, or above 0")
    # A padded query takes the last real position, so that it always sees a key.
    positions = minimum(heads.query_positions(q.shape[2], first), subtract(lengths, 1))
    masks = [less(heads.key_positions(total), lengths)]
    masks += heads.window(positions, total, max(reach - 1, -1), 0 if node.flag("causal", 1) else -1)
    bias = node.optional(10) and apply(Slice(3, 0, total), node.ranked(10, 4, 4))
    scale, softcap = node.attribute("scale", 0.0) or None, node.attribute("softcap", 0.0)
    attended = heads.attend(
        node.check,
        *(q, keys, values, heads.as_bias(masks), bias),
        scale=scale,
        softcap=softcap,
        sink=_sink(node),
    )
    return heads.merge_heads(attended.result)


@microsoft("GroupQueryAttention")
def _group_query_attention(node: Node) -> list[Tensor]:
    """A first prompt is padded on the right. After it, each sequence has its own length."""
    _refuse_unsupported(node)
    q, k, v = _queries_keys_values(node)
    batch, _, count, _ = q.shape
    node.check.equal("the number of new keys", k.shape[2], count)
    is_windowed = node.flag("sliding_window_cache")
    pasts = [node.ranked(i, 4, 4) for i in (3, 4) if is_windowed or node.optional(i)]
    node.check.that(len(pasts) != 1, "past_key and past_value go together")
    room = pasts[0].shape[2] if pasts else 0
    for each in pasts[1:]:
        node.check.equal("the length of past_value", each.shape[2], room)
    total = node.size(node[6])
    node.check.at_least("total_sequence_length", total, count)
    lengths = _lengths(node, batch, total if is_windowed else dims.minimum(total, room + count))
    first = maximum(subtract(lengths, count), 0)

    is_prompt = less(constant(np.array(total - count, object)), 1)
    q = _rotate(node, _normalised(node, q, "q", 14), first, is_prompt)
    k = _rotate(node, _normalised(node, k, "k", 15), first, is_prompt)
    if is_windowed:
        refuse_inputs(node, attention_bias=10)
        reach = node.attribute("local_window_size", -1)
        node.check.that(reach > 0, "sliding_window_cache needs a local_window_size")
        node.check.at_least("the capacity of the windowed cache", room, reach)
        before, after = (kv_cache.evicted(each, room, reach) for each in (first, lengths))
        first, lengths = subtract(first, before), subtract(lengths, before)
        update = partial(kv_cache.windowed, kept=first, dropped=subtract(after, before))
    else:
        capacity = dims.maximum(total, room)
        update = partial(kv_cache.growing, before=first, total=total, capacity=capacity)
    keys, values = map(update, pasts or (None, None), (k, v))
    return [_attend(node, q, keys.seen, values.seen, first, lengths), keys.present, values.present]
