"""Pooling, and its gradients."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import (
    in_format,
    with_extent,
)
from primserve.graph.ops.window import Window, image
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View, channels_last
from primserve.native import operations


@dataclass(frozen=True, kw_only=True)
class Pool(Window):
    kernel: tuple[int, ...]
    rounding_type: Literal["floor", "ceil"] = "floor"

    def algorithm(self) -> str:
        raise NotImplementedError

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x, op = self.channels_first(check, inputs[0]), self
        if self.auto_pad == "None" and len(self.pads_begin) == len(self.pads_end) == x.rank - 2:
            # Negative pads crop.
            for axis, pads in enumerate(zip(self.pads_begin, self.pads_end, strict=True), start=2):
                begin, end = (-min(each, 0) if isinstance(each, int) else 0 for each in pads)
                x = apply(Slice(axis, begin, x.shape[axis] - end), x)
                op = replace(
                    op,
                    pads_begin=with_extent(op.pads_begin, axis - 2, pads[0] + begin),
                    pads_end=with_extent(op.pads_end, axis - 2, pads[1] + end),
                )
        return self.apply_canonical(op.rounded(check, x), x)

    def rounded(self, check: Checks, x: Tensor | TensorType) -> Self:
        """Written out, with padding in place of rounding up."""
        op = self.written_out(check, x, self.kernel)
        if self.rounding_type == "floor":
            return op
        axes = zip(op.pads_end, op.slack(x, self.kernel), op.strides, strict=True)
        pads = tuple(end + dims.ceil_divide(room, step) * step - room for end, room, step in axes)
        return replace(op, pads_end=pads, rounding_type="floor")

    def pooled(self, check: Checks, x: Tensor | TensorType) -> TensorType:
        return TensorType("f32", x.shape[:2] + self.output_extents(check, x, self.kernel))

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check_dtype("f32", *inputs)
        return self.pooled(check, inputs[0])

    def lower(self, to: Lowering, result: Tensor) -> View:
        arguments = self.native_arguments(to, result)
        arguments["works_in_bands"] = result.inputs[0].dtype == "f32" and self.suits_bands(
            self.kernel
        )
        return to.call(
            result, operations.pooling, algorithm=self.algorithm(), kernel=self.kernel, **arguments
        )


@register
class MaxPool(Pool):
    """The largest value in each window. Padding never wins"""

    def algorithm(self) -> str:
        return "pooling_max"


@register
@dataclass(frozen=True, kw_only=True)
class AvgPool(Pool):
    """The sum of each window, divided by its real cells (exclude_pad) or by all of them"""

    exclude_pad: bool

    def algorithm(self) -> str:
        return f"pooling_avg_{'exclude' if self.exclude_pad else 'include'}_padding"


class PoolBackward(Pool):
    def scatter(self, to: Lowering, result: Tensor, workspace: View | None = None) -> View:
        return to.call(
            result,
            operations.pooling_backward,
            algorithm=self.algorithm(),
            kernel=self.kernel,
            diff_dst=image(to, result.inputs[-1]),
            diff_src=to.empty(result, channels_last(result.rank)),
            workspace=workspace,
            **self.native_window(),
        )


@register
class MaxPoolBackward(PoolBackward, MaxPool):
    """Of (x, dy): dx. Each dy goes to the first maximum of its window"""

    arity = (2, 2)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x, dy = (self.channels_first(check, each) for each in inputs)
        return self.apply_canonical(self.rounded(check, x), x, dy)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check_dtype("f32", *inputs)
        check.same_shape(inputs[1], self.pooled(check, inputs[0]))
        return TensorType("f32", inputs[0].shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return [0, 0] if axis == 0 else None

    def lower(self, to: Lowering, result: Tensor) -> View:
        x, dy = result.inputs
        order, taps = channels_last(x.rank), math.prod(self.kernel)
        winners = to.empty(TensorType("u8" if taps < 256 else "s32", dy.shape), order)
        to.call(
            result,
            operations.pooling,
            algorithm=self.algorithm(),
            kernel=self.kernel,
            src=image(to, x),
            dst=to.empty(dy, order),
            workspace=winners,
            **self.native_window(),
        )
        return self.scatter(to, result, winners)


@register
@dataclass(frozen=True, kw_only=True)
class AvgPoolBackward(PoolBackward, AvgPool):
    """Of dy: dx, of src_shape. That may be a second input"""

    src_shape: tuple[Dim, ...] = ()

    arity = (1, 2)
    shape_attribute = "src_shape"

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        dy, x = self.channels_first(check, inputs[0]), self.stated_input(check, inputs[1:])
        op = replace(self.rounded(check, x), src_shape=x.shape)
        return (
            self.apply_canonical(op, dy)
            if len(inputs) == 1
            else in_format(apply(op, dy), self.data_format)
        )

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x = TensorType("f32", self.src_shape)
        check_dtype("f32", *inputs)
        check.same_shape(inputs[0], self.pooled(check, x))
        return x

    def resized(self, axis: int, extent: Dim) -> Op:
        return replace(self, src_shape=with_extent(self.src_shape, axis, extent))

    def lower(self, to: Lowering, result: Tensor) -> View:
        return self.scatter(to, result)
