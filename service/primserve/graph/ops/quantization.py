"""Conversion between floats and 8-bit integers, by a scale and a zero point.

In the canonical forms those are inputs that broadcast, and a zero point has the integers' type.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.binary import Add, Divide, Multiply, Subtract
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Round
from primserve.graph.ops.layout import follow_broadcast, reshape, with_size
from primserve.graph.ops.multi_output import MultiOutputOp
from primserve.graph.tensor import Tensor, apply, check_dtype, constant
from primserve.graph.view import View
from primserve.native import DTYPES, Array, operations

INT8_TYPES = ("s8", "u8")


def as_f32(x: Tensor) -> Tensor:
    return apply(TypeCast("f32"), x)


def parameter_roles(tensor: str, count: int) -> tuple[str, ...]:
    """Names the library's arguments for a tensor's scales, and if `count` is 2, its zero points."""
    return (f"{tensor}_scales", f"{tensor}_zero_points")[:count]


@dataclass(frozen=True, kw_only=True)
class Scaled(Op):
    qtype: Literal["per_tensor", "per_channel", "broadcast"] = "per_tensor"
    axis: int = 1

    arity = (2, 3)

    def shaped(self, check: Checks, dtype: str, x: Tensor, *given: Tensor) -> list[Tensor]:
        """The scales and zero points: as scalars, or with the rank of x."""
        check_dtype("f32", given[0])
        check.that(
            all(t.dtype in (*INT8_TYPES, "s32") for t in given[1:]), "expected integer zero points"
        )
        found = []
        for what, each in zip(("scales", "zero points"), given, strict=False):
            shape = (1,) * (x.rank - each.rank) + each.shape
            if self.qtype == "per_channel":
                axis = check.axis(self.axis, x.rank)
                shape = with_size((1,) * x.rank, axis, x.shape[axis])
            size = 1 if self.qtype == "per_tensor" else dims.product(shape)
            check.equal(f"the number of {what}", each.size, size)
            found.append(reshape(each, () if size == 1 else shape))
            check.stretches(found[-1].shape, x.shape)
        if len(found) > 1 and found[1].is_constant:
            zeros = found.pop()
            fits = np.array_equal(zeros.value.astype(DTYPES[dtype]), zeros.value)
            found += [apply(TypeCast(dtype), zeros) if fits else zeros] * bool(zeros.value.any())
        return found

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return follow_broadcast(result, axis, result.inputs)

    def convert(self, to: Lowering, result: Tensor, side: str) -> View:
        src, *given = (to.view(each).with_rank(result.rank) for each in result.inputs)
        views = dict(zip(parameter_roles(side, len(given)), given, strict=True))
        return to.call(
            result, operations.reorder, src=src, dst=to.empty(result, src.order), **views
        )


@register
@dataclass(frozen=True, kw_only=True)
class DynamicQuantize(Scaled):
    """Of (x, scales, zero points): x / scale + zero point, rounded and saturated to s8 or u8

    With round_first, as in ONNX, the zero point is added after rounding. With the qtype broadcast,
    the parameters have any shape that broadcasts to x.
    """

    dtype: str
    round_first: bool = False

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x = inputs[0]
        check_dtype("f32", x)
        check.that(self.dtype in INT8_TYPES, f"expected a dtype of s8 or u8, got {self.dtype}")
        scales, *zeros = self.shaped(check, self.dtype, *inputs)
        # Ties round to even, so adding the zero point before or after differs only if it is odd.
        is_even = all(each.is_constant and not (each.value % 2).any() for each in zeros)
        if not (self.round_first or is_even) or any(each.dtype != self.dtype for each in zeros):
            return self.decomposed(x, scales, *zeros)
        if self == quantizer(self.dtype) and (x, scales, *zeros) == inputs:
            return None
        return apply(quantizer(self.dtype), x, scales, *zeros)

    def decomposed(self, x: Tensor, scales: Tensor, *zeros: Tensor) -> Tensor:
        y = apply(Divide(), x, scales)
        for each in zeros:
            y = apply(Add(), apply(Round(), y) if self.round_first else y, as_f32(each))
        return apply(TypeCast(self.dtype), y)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)

    def fold(self, x: Array, scales: Array, *zeros: Array) -> Array:
        return TypeCast(self.dtype).fold(np.asarray(sum(zeros, np.rint(np.nan_to_num(x / scales)))))

    def lower(self, to: Lowering, result: Tensor) -> View:
        return self.convert(to, result, "dst")


@register
class DynamicDequantize(Scaled):
    """Of (x, scales, zero points): (x - zero point) scale"""

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x = inputs[0]
        check.that(x.dtype in (*INT8_TYPES, "s32"), f"expected s8, u8 or s32, got {x}")
        scales, *zeros = self.shaped(check, x.dtype, *inputs)
        if x.dtype == "s32" or any(each.dtype != x.dtype for each in zeros):
            return self.decomposed(x, scales, *zeros)
        if self == DEQUANTIZER and (x, scales, *zeros) == inputs:
            return None
        return apply(DEQUANTIZER, x, scales, *zeros)

    def decomposed(self, x: Tensor, scales: Tensor, *zeros: Tensor) -> Tensor:
        y = apply(Subtract(), as_f32(x), as_f32(*zeros)) if zeros else as_f32(x)
        return apply(Multiply(), y, scales)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType("f32", inputs[0].shape)

    def lower(self, to: Lowering, result: Tensor) -> View:
        return self.convert(to, result, "src")


# The canonical forms.
DEQUANTIZER = DynamicDequantize(qtype="broadcast")


def quantizer(dtype: str) -> DynamicQuantize:
    return DynamicQuantize(qtype="broadcast", dtype=dtype, round_first=True)


@dataclass(frozen=True, kw_only=True)
class _Fixed(Op):
    scales: tuple[float, ...]
    zps: tuple[int, ...] = ()
    qtype: Literal["per_tensor", "per_channel"] = "per_tensor"
    axis: int = 1

    def constants(self, check: Checks) -> list[Tensor]:
        check.that(all(abs(each) < 2**24 for each in self.zps), "a zero point is too large")
        scales = constant(self.scales, "f32")
        return [scales, constant(self.zps, "s32")] if any(self.zps) else [scales]


@register
@dataclass(frozen=True, kw_only=True)
class Quantize(_Fixed):
    """x / scale + zero point, rounded and saturated to s8 or u8"""

    dtype: str

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        op = DynamicQuantize(qtype=self.qtype, axis=self.axis, dtype=self.dtype)
        return apply(op, *inputs, *self.constants(check))


@register
class Dequantize(_Fixed):
    """(x - zero point) scale"""

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        op = DynamicDequantize(qtype=self.qtype, axis=self.axis)
        return apply(op, *inputs, *self.constants(check))


@register
@dataclass(frozen=True)
class QuantizeByRange(MultiOutputOp):
    """x as u8, and the scales and zero points that spread its values, and 0, over all of u8

    One of each serves the axes from begin_axis on: -1 gives one for each row, and 0 one for all.
    """

    begin_axis: int = -1

    def _first_shared(self, check: Checks, x: Tensor) -> int:
        return check.axis(self.begin_axis, max(x.rank, 1))

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        (x,) = inputs
        check_dtype("f32", x)
        own = x.shape[: self._first_shared(check, x)]
        shape = own + (1,) * (x.rank - len(own))
        return TensorType("u8", x.shape), TensorType("f32", shape), TensorType("u8", shape)

    def follow_result(self, index: int, result: Tensor, axis: int) -> InputAxes | None:
        return [axis] if axis < self._first_shared(Checks(), result) else None

    def lower_all(self, to: Lowering, source: Tensor, *results: TensorType) -> Sequence[View]:
        (x,) = source.inputs
        first_shared = self._first_shared(Checks(), x)
        order = sorted(to.view(x).order, key=lambda axis: axis >= first_shared)
        views = [to.empty(each, order) for each in results]
        outputs = dict(zip(("dst", "dst_1", "dst_2"), views, strict=True))
        to.call(source, operations.dynamic_quantization, src=to.dense(x, order), **outputs)
        return views
