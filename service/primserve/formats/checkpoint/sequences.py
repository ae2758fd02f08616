"""Which sequence each row of tokens belongs to, and pooling over sequences.

A sequence's rows are always combined in order, so its result has the same bits in any batch.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from primserve.formats.checkpoint.layers import add, attention_scale, merge_heads
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.graph import model_input, name_results
from primserve.graph.ops.binary import (
    Divide,
    Less,
    Maximum,
    Minimum,
    Multiply,
    NotEqual,
    Select,
    Subtract,
)
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Sqrt
from primserve.graph.ops.indexing import Gather, Pad, Range, Scatter, Slice
from primserve.graph.ops.layout import Broadcast, reshape
from primserve.graph.ops.packed import PackedAttention
from primserve.graph.ops.paged_attention import PagedAttention, kv_cache_type
from primserve.graph.ops.reduction import CumSum
from primserve.graph.tensor import Tensor, apply, constant

KV_CACHE = "kv_cache"

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def _s32(value: int) -> Tensor:
    return constant(value, "s32")


def _filled(value: float, dtype: str, *shape: Dim) -> Tensor:
    return apply(Broadcast(shape), constant(value, dtype))


def _numbered(count: Dim) -> Tensor:
    return apply(TypeCast("s32"), apply(Range(count)))


def _column(x: Tensor) -> Tensor:
    return reshape(apply(TypeCast("f32"), x), (x.shape[0], 1))


def _with_zero(x: Tensor, begin: int = 0, end: int = 0) -> Tensor:
    return apply(Pad(0, begin, end), x, _s32(0))


def take(x: Tensor, rows: Tensor | None) -> Tensor:
    """Those rows of a tensor, or else all."""
    return x if rows is None else apply(Gather(), x, rows)


@dataclass(frozen=True)
class Sequences:
    count: Dim
    # For each row, its sequence. Rows that are not pooled have `count`.
    owners: Tensor
    # For each row, its position in its sequence, from 0.
    positions: Tensor

    def without_prompts(self, prompt_lengths: Tensor) -> Self:
        """Leaves out each sequence's first rows, but never its last one."""
        last = self._combined("max", 0, self.positions)
        skipped = take(_with_zero(apply(Minimum(), prompt_lengths, last), end=1), self.owners)
        is_prompt = apply(Less(), self.positions, skipped)
        return replace(self, owners=apply(Select(), is_prompt, _beyond(self.count), self.owners))

    def first_rows(self) -> Tensor:
        rows = _numbered(self.owners.shape[0])
        first = self._combined("min", 2**31 - 1, rows)
        # An empty sequence has no first row, so any will do.
        return apply(Minimum(), first, self._combined("max", 0, rows))

    def last_rows(self) -> Tensor:
        return self._combined("max", 0, _numbered(self.owners.shape[0]))

    def pool(self, mode: PoolingMode, x: Tensor) -> Tensor:
        """[rows, hidden] as [sequences, hidden]."""
        if mode == "cls":
            return take(x, self.first_rows())
        if mode == "lasttoken":
            return take(x, self.last_rows())
        if mode == "max":
            return self._combined("max", -math.inf, x)
        weights = _filled(1, "f32", x.shape[0], 1)
        if mode == "weightedmean":
            weights = add(_column(self.positions), weights)
            x = apply(Multiply(), x, weights)
        total = apply(Maximum(), self._combined("add", 0, weights), constant(1, "f32"))
        if mode == "mean_sqrt_len_tokens":
            total = apply(Sqrt(), total)
        return apply(Divide(), self._combined("add", 0, x), total)

    def _combined(self, reduction: Literal["add", "max", "min"], start: float, x: Tensor) -> Tensor:
        table = _filled(start, x.dtype, self.count + 1, *x.shape[1:])
        return apply(Slice(0, 0, self.count), apply(Scatter(reduction), table, self.owners, x))


def _beyond(count: Dim) -> Tensor:
    return apply(TypeCast("s32"), constant([count]))


class PackedText:
    """The inputs of an encoder whose texts lie end to end, and what follows from their lengths."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.ids = self.add_input("input_ids", "tokens")
        self.lengths = self.add_input("lengths", "sequences")
        self._ends = apply(CumSum(0), self.lengths)

    def add_input(self, name: str, *shape: str) -> Tensor:
        self.inputs.append(model_input(name, "s32", shape))
        return self.inputs[-1]

    @cached_property
    def sequences(self) -> Sequences:
        (tokens,), (count,) = self.ids.shape, self.lengths.shape
        # Lengths that do not fit get their error from attention, which can say what is wrong.
        ends = apply(Minimum(), apply(Maximum(), self._ends, _s32(0)), _beyond(tokens))
        marks = _filled(0, "s32", tokens + 1)
        marks = apply(Scatter("add"), marks, ends, _filled(1, "s32", count))
        owners = apply(CumSum(0), apply(Slice(0, 0, tokens), marks))
        starts = take(_with_zero(ends, begin=1), owners)
        positions = apply(Subtract(), _numbered(tokens), starts)
        name_results("sequences", positions)
        return Sequences(count, owners, positions)

    @property
    def positions(self) -> Tensor:
        return self.sequences.positions

    def positions_after(self, pad_id: int) -> Tensor:
        """RoBERTa's positions, from `pad_id` + 1. A text's own pad tokens are not counted."""
        counts = apply(TypeCast("s32"), apply(NotEqual(), self.ids, _s32(pad_id)))
        counted = apply(CumSum(0), counts)
        starts = apply(Subtract(), _numbered(self.ids.shape[0]), self.sequences.positions)
        own = apply(Subtract(), counted, take(_with_zero(counted, begin=1), starts))
        return add(apply(Multiply(), own, counts), _s32(pad_id))

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, *bias: Tensor, reach: int = -1
    ) -> Tensor:
        """From [tokens, heads, size] to [tokens, hidden]. `reach` is the window on each side."""
        op = PackedAttention(attention_scale(queries), reach, reach)
        return merge_heads(apply(op, queries, keys, values, self.lengths, *bias))

    def attend_causally(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, window: int | None
    ) -> Tensor:
        """As `attend`, but a token sees only the last `window` tokens up to itself."""
        op = PackedAttention(attention_scale(queries), (window or 0) - 1, 0)
        return merge_heads(apply(op, queries, keys, values, self.lengths))


class CachedText(PackedText):
    """The inputs of a decoder's step: new tokens, which follow those in the pages of a KV cache."""

    def __init__(self, layers: int, cache_dtype: Literal["f32", "f16"]) -> None:
        super().__init__()
        self._layers, self._cache_dtype = layers, cache_dtype
        self._past_lengths = self.add_input("past_lengths", "sequences")
        self._page_tables = self.add_input("page_tables", "sequences", "table_length")
        self.logit_rows = self.add_input("logit_rows", "rows")

    @property
    def positions(self) -> Tensor:
        past = take(_with_zero(self._past_lengths, end=1), self.sequences.owners)
        return add(self.sequences.positions, past)

    def attend_causally(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, window: int | None
    ) -> Tensor:
        if layer == 0:  # whose keys give the cache its shape
            heads, size = dims.static(keys.shape[1:])
            dtype, shape = kv_cache_type(1, self._layers, heads, size, self._cache_dtype)
            self.inputs.append(model_input(KV_CACHE, dtype, ["pages", *dims.static(shape[1:])]))
        op = PagedAttention(layer, attention_scale(queries), window or 0)
        cached = (self.lengths, self._past_lengths, self._page_tables, self.inputs[-1])
        return merge_heads(apply(op, queries, keys, values, *cached))
