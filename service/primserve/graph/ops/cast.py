"""Conversion between types."""

from dataclasses import dataclass

import numpy as np

from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.binary import Add, Mod, Subtract
from primserve.graph.tensor import Tensor, apply, constant, numpy_type
from primserve.graph.view import View
from primserve.native import DTYPES, FLOATS, Array


@register
@dataclass(frozen=True)
class TypeCast(Op):
    """x as another type. To integers it rounds to nearest even, and saturates"""

    dtype: str

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        numpy_type(self.dtype)
        (x,) = inputs
        if x.op == TypeCast("f32") and x.inputs[0].dtype == self.dtype and self.dtype in FLOATS:
            return x.inputs[0]
        return x if x.dtype == self.dtype else None

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)

    def fold(self, x: Array) -> Array:
        if DTYPES[self.dtype].kind not in "iu" or x.dtype.kind == "b":
            return x
        limits = np.iinfo(DTYPES[self.dtype])
        if x.dtype.kind in "iu":
            return np.asarray(np.clip(x.astype(np.int64), limits.min, limits.max))
        rounded = np.maximum(np.rint(np.nan_to_num(x.astype(np.float64))), limits.min)
        return np.where(rounded >= limits.max, limits.max, rounded.astype(np.int64))

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        return [axis]

    def lower(self, to: Lowering, result: Tensor) -> View:
        src = to.view(result.inputs[0])
        return to.copy(result, src, to.empty(result, src.order))


def widened(x: Tensor) -> Tensor:
    """bf16 and f16 as f32, which is what ops compute in."""
    return apply(TypeCast("f32"), x) if x.dtype in FLOATS else x


def wrapped(x: Tensor, dtype: str) -> Tensor:
    """Integers as a narrower type, keeping their low bits where TypeCast would saturate."""
    limits = np.iinfo(DTYPES[dtype])
    lowest, count = constant(limits.min, "s64"), constant(2**limits.bits, "s64")
    offset = apply(Mod(), apply(Subtract(), apply(TypeCast("s64"), x), lowest), count)
    return apply(TypeCast(dtype), apply(Add(), offset, lowest))
