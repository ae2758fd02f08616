"""Conversion between floats and 8-bit integers, by a scale and a zero point."""

from dataclasses import dataclass
from typing import Literal

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.op import Op, register
from primserve.graph.ops.binary import Add, Divide, Multiply, Subtract
from primserve.graph.ops.layout import TypeCast, reshape, with_extent
from primserve.graph.tensor import Tensor, apply, check_dtype, constant

BYTES = ("s8", "u8")


@dataclass(frozen=True, kw_only=True)
class _Scaled(Op):
    qtype: Literal["per_tensor", "per_channel"] = "per_tensor"
    axis: int = 1

    arity = (2, 3)

    def parameters(self, check: Checks, x: Tensor, *given: Tensor) -> list[Tensor]:
        """The scales, and the zero points if any, as f32 that broadcasts to x."""
        check_dtype("f32", given[0])
        check.that(
            all(t.dtype in (*BYTES, "s32") for t in given[1:]), "expected integer zero points"
        )
        shape: dims.Shape = ()
        if self.qtype == "per_channel":
            axis = check.axis(self.axis, x.rank)
            shape = with_extent((1,) * x.rank, axis, x.shape[axis])
        for what, each in zip(("scales", "zero points"), given, strict=False):
            check.equal(f"the number of {what}", each.size, dims.product(shape))
        return [reshape(apply(TypeCast("f32"), each), shape) for each in given]


@register
@dataclass(frozen=True, kw_only=True)
class DynamicQuantize(_Scaled):
    """Of (x, scales, zero points): x / scale + zero point, rounded and saturated to s8 or u8"""

    dtype: str

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        check_dtype("f32", inputs[0])
        check.that(self.dtype in BYTES, f"expected a dtype of s8 or u8, got {self.dtype}")
        scales, *zeros = self.parameters(check, *inputs)
        y = apply(Divide(), inputs[0], scales)
        return apply(TypeCast(self.dtype), apply(Add(), y, *zeros) if zeros else y)


@register
@dataclass(frozen=True, kw_only=True)
class DynamicDequantize(_Scaled):
    """Of (x, scales, zero points): (x - zero point) scale"""

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        check.that(inputs[0].dtype in (*BYTES, "s32"), f"expected s8 or u8, got {inputs[0]}")
        scales, *zeros = self.parameters(check, *inputs)
        y = apply(TypeCast("f32"), inputs[0])
        return apply(Multiply(), apply(Subtract(), y, *zeros) if zeros else y, scales)


@dataclass(frozen=True, kw_only=True)
class _Fixed(_Scaled):
    scales: tuple[float, ...]
    zps: tuple[int, ...] = ()

    arity = (1, 1)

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
