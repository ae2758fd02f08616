"""Pooling over an export's padded texts.

It works along the axis of tokens alone, so the compiler can still prove that rows are independent.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from primserve.formats.checkpoint.sequences import PoolingMode
from primserve.graph.ops.binary import (
    Divide,
    Equal,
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
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.reduction import CumSum, ReduceMax, ReduceSum
from primserve.graph.tensor import Tensor, apply, constant


def _f32(value: float) -> Tensor:
    return constant(value, "f32")


def _only(is_kept: Tensor, x: Tensor, otherwise: float = 0) -> Tensor:
    """Unlike a product with the mask, this also drops a NaN in the padding."""
    return apply(Select(), is_kept, x, _f32(otherwise))


@dataclass(frozen=True)
class PaddedSequences:
    # Both are f32 [batch, tokens, 1]: 1 for a token that is pooled, and its position from 1.
    pooled: Tensor
    positions: Tensor

    @classmethod
    def of(cls, mask: Tensor) -> Self:
        live = apply(TypeCast("f32"), apply(NotEqual(), mask, constant(0, mask.dtype)))
        return cls(*(reshape(each, (*mask.shape, 1)) for each in (live, apply(CumSum(1), live))))

    def without_prompts(self, prompt_lengths: Tensor) -> Self:
        """Leaves out each sequence's first tokens, but never its last one."""
        lengths = reshape(apply(TypeCast("f32"), prompt_lengths), (*prompt_lengths.shape, 1, 1))
        skipped = apply(Minimum(), lengths, apply(Subtract(), self._last(), _f32(1)))
        return replace(self, pooled=_only(apply(Less(), skipped, self.positions), self.pooled))

    def pool(self, mode: PoolingMode, x: Tensor) -> Tensor:
        """[batch, tokens, hidden] as [batch, hidden]."""
        weights = self.pooled
        if mode == "cls":
            weights = _only(apply(Equal(), apply(CumSum(1), weights), _f32(1)), weights)
        elif mode == "lasttoken":
            weights = _only(apply(Equal(), self.positions, self._last()), weights)
        elif mode == "weightedmean":
            weights = apply(Multiply(), weights, self.positions)
            x = apply(Multiply(), x, weights)
        is_pooled = apply(NotEqual(), weights, _f32(0))
        if mode == "max":
            return apply(ReduceMax((1,)), _only(is_pooled, x, -math.inf))
        total = apply(Maximum(), apply(ReduceSum((1,)), weights), _f32(1))
        if mode == "mean_sqrt_len_tokens":
            total = apply(Sqrt(), total)
        return apply(Divide(), apply(ReduceSum((1,)), _only(is_pooled, x)), total)

    def _last(self) -> Tensor:
        return apply(ReduceMax((1,), keep_dims=True), self.positions)
