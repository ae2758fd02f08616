"""Parametric ReLU and its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.eltwise import LeakyReLU
from primserve.graph.ops.layout import DataFormat, follow_broadcast, reshape
from primserve.graph.ops.multi_output import MultiOutputOp
from primserve.graph.tensor import Tensor, apply, apply_all, check_dtype
from primserve.graph.view import View
from primserve.native import operations


def _aligned(check: Checks, slope: Tensor, x: Tensor, along_second_axis: bool) -> Tensor:
    """The slope with the rank of x."""
    shape = slope.shape + (1,) * (x.rank - 2) * (along_second_axis and slope.rank == 1)
    check.stretches(shape, x.shape)
    return reshape(slope, (1,) * (x.rank - len(shape)) + shape)


@register
@dataclass(frozen=True)
class PReLU(Op):
    """Of (x, slope): x if x > 0, else slope x. A vector of slopes runs along the channels

    Without per_channel_broadcast, it runs along the last axis.
    """

    data_format: DataFormat = "NXC"
    per_channel_broadcast: bool = True

    arity = (2, 2)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x, given = inputs
        check_dtype("f32", *inputs)
        slope = _aligned(check, given, x, self.per_channel_broadcast and self.data_format == "NCX")
        if slope.scalar is not None:
            return apply(LeakyReLU(slope.scalar), x)
        return None if slope is given else apply(PReLU(), x, slope)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType("f32", inputs[0].shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return follow_broadcast(result, axis, result.inputs)

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.call_alike(result, operations.prelu, weights=to.view(result.inputs[1]))


@register
@dataclass(frozen=True)
class PReLUBackward(MultiOutputOp):
    """Of (x, slope, dy): dx and dslope"""

    data_format: DataFormat = "NXC"

    arity = (3, 3)
    data_results = 2

    def expand(self, check: Checks, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, given, dy = inputs
        slope = _aligned(check, given, x, self.data_format == "NCX")
        if slope is given:
            return super().expand(check, *inputs)
        dx, dslope = apply_all(PReLUBackward(), x, slope, dy)
        return dx, reshape(dslope, given.shape)

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        x, slope, dy = inputs
        check_dtype("f32", *inputs)
        check.same_shape(x, dy)
        return TensorType("f32", x.shape), TensorType("f32", slope.shape)

    def lower_all(self, to: Lowering, source: Tensor, *results: TensorType) -> Sequence[View]:
        order = to.view(source.inputs[0]).order
        x, slope, dy = (to.dense(each, order) for each in source.inputs)
        dx, dslope = (to.empty(each, order) for each in results)
        to.call(
            source,
            operations.prelu_backward,
            src=x,
            weights=slope,
            diff_dst=dy,
            diff_src=dx,
            diff_weights=dslope,
        )
        return dx, dslope
