"""Gradients of pooling."""

import math
from dataclasses import dataclass, replace

from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.layout import in_format, with_size
from primserve.graph.ops.pooling import AvgPool, MaxPool, Pool
from primserve.graph.ops.window import image
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View, channels_last
from primserve.native import operations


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

    def resized(self, axis: int, size: Dim) -> Op:
        return replace(self, src_shape=with_size(self.src_shape, axis, size))

    def lower(self, to: Lowering, result: Tensor) -> View:
        return self.scatter(to, result)
