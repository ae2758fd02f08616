"""Conversion between types."""

from dataclasses import dataclass, replace

import numpy as np

from primserve.errors import UnsupportedError
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.binary import Add, Mod, Subtract
from primserve.graph.tensor import Tensor, apply, constant, numpy_type
from primserve.graph.view import View
from primserve.native import DTYPES, FLOATS, SMALL_TYPES, Array


def refuse_small_types(*dtypes: str) -> None:
    for dtype in SMALL_TYPES.keys() & dtypes:
        raise UnsupportedError(f"only BitCast takes or makes {dtype}")


@register
@dataclass(frozen=True)
class TypeCast(Op):
    """x as another type. To integers it rounds to nearest even, and saturates"""

    dtype: str

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        numpy_type(self.dtype)
        refuse_small_types(self.dtype, inputs[0].dtype)
        (x,) = inputs
        if x.op == TypeCast("f32") and x.inputs[0].dtype == self.dtype and self.dtype in FLOATS:
            return x.inputs[0]
        return x if x.dtype == self.dtype else None

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)

    def fold(self, x: Array) -> Array:
        dtype = DTYPES[self.dtype]
        if self.dtype in FLOATS:
            return x.astype(np.float32, copy=False)  # as the library does on the way to 16 bits
        if dtype.kind not in "iu" or x.dtype.kind == "b":
            return x
        limits = np.iinfo(dtype)
        if x.dtype.kind in "iu":
            own = np.iinfo(x.dtype)
            return np.asarray(np.clip(x, max(limits.min, own.min), min(limits.max, own.max)))
        rounded = np.maximum(np.rint(np.nan_to_num(x.astype(np.float64))), float(limits.min))
        return np.where(rounded >= float(limits.max), dtype.type(limits.max), rounded.astype(dtype))

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        return [axis]

    def lower(self, to: Lowering, result: Tensor) -> View:
        src = to.view(result.inputs[0])
        return to.copy(result, src, to.empty(result, src.order))


@register
@dataclass(frozen=True)
class BitCast(Op):
    """The bits of x, read as another type of the same size"""

    dtype: str

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        old, new = numpy_type(x.dtype), numpy_type(self.dtype)
        fits = old.itemsize == new.itemsize and not (old.hasobject or new.hasobject)
        check.that(fits, f"expected numbers of one size, got {x} and {self.dtype}")
        if x.dtype == self.dtype:
            return x
        # A boolean must be 0 or 1.
        if self.dtype == "boolean":
            return apply(TypeCast("boolean"), apply(BitCast("u8"), x))
        # It is not folded, since a file of weights cannot hold every small type.
        return Tensor(self, inputs, self.dtype, x.shape) if self.dtype in SMALL_TYPES else None

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)

    def fold(self, x: Array) -> Array:
        return x.view(DTYPES[self.dtype])

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        return [axis]

    def lower(self, to: Lowering, result: Tensor) -> View:
        return replace(to.view(result.inputs[0]), dtype=self.dtype)


def widened(x: Tensor) -> Tensor:
    """bf16 and f16 as f32, which is what ops compute in."""
    return apply(TypeCast("f32"), x) if x.dtype in FLOATS else x


def wrapped(x: Tensor, dtype: str) -> Tensor:
    """Integers as another type, keeping their low bits where TypeCast would saturate."""
    x = apply(BitCast("s64") if x.dtype == "u64" else TypeCast("s64"), x)
    if dtype in ("s64", "u64"):
        return apply(BitCast(dtype), x)
    limits = np.iinfo(DTYPES[dtype])
    lowest, count = constant(limits.min, "s64"), constant(2**limits.bits, "s64")
    offset = apply(Mod(), apply(Subtract(), x, lowest), count)
    return apply(TypeCast(dtype), apply(Add(), offset, lowest))
