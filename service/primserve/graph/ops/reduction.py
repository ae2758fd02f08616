"""Reductions over axes. An empty list of axes reduces nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.along_axis import AlongAxis
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Abs, Sqrt, Square
from primserve.graph.ops.layout import DataFormat, reshape, with_size
from primserve.graph.ops.multi_output import MultiOutputOp
from primserve.graph.tensor import Tensor, apply
from primserve.graph.view import View
from primserve.native import Array, dtype_name, operations

# Rows this short, such as complex numbers and points, are reduced faster as columns, since a row
# costs a reduction across a whole vector.
_SHORT_ROW = 4


@dataclass(frozen=True)
class Reduce(Op):
    axes: tuple[int, ...] = ()
    keep_dims: bool = False

    arity = (1, 2)
    algorithm: ClassVar[str]

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        """The canonical form keeps its dimensions, and has its axes sorted, in the attribute."""
        x, *given = inputs
        check.that(not (given and self.axes), "axes are given both as an input and as an attribute")
        listed = dims.static(given[0].int_values) if given else self.axes
        axes = tuple(sorted(check.axis(axis, x.rank) for axis in listed))
        check.that(len(set(axes)) == len(axes), f"axes {list(listed)} repeat an axis")
        if not axes:
            return x
        if self.keep_dims and axes == self.axes:
            return None
        y = apply(type(self)(axes, keep_dims=True), x)
        return (
            y if self.keep_dims else reshape(y, [e for i, e in enumerate(y.shape) if i not in axes])
        )

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        (x,) = inputs
        return TensorType(x.dtype, tuple(1 if i in self.axes else e for i, e in enumerate(x.shape)))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis in self.axes else [axis]

    def lower(self, to: Lowering, result: Tensor) -> View:
        (x,) = result.inputs
        order = to.view(x).order
        # The kernel needs the reduced axes to be adjacent in memory.
        marks = "".join("r" if axis in self.axes else " " for axis in order if x.shape[axis] != 1)
        if len(marks.split()) > 1:
            order = sorted(order, key=lambda axis: axis in self.axes)
        count = dims.product(x.shape[axis] for axis in self.axes)
        if (
            x.dtype == "f32"
            and isinstance(count, int)
            and count <= _SHORT_ROW
            and marks.endswith("r")
        ):
            order = sorted(order, key=lambda axis: axis not in self.axes)
        src, dst = to.dense(x, order), to.empty(result, order)
        return to.call(result, operations.reduction, algorithm=self.algorithm, src=src, dst=dst)


@register
class ReduceMax(Reduce):
    """The largest value"""

    algorithm = "reduction_max"


@register
class ReduceMin(Reduce):
    """The smallest value"""

    algorithm = "reduction_min"


@register
class ReduceMean(Reduce):
    """The mean"""

    algorithm = "reduction_mean"


@register
class ReduceProd(Reduce):
    """The product"""

    algorithm, folds_symbolic = "reduction_mul", True

    def fold(self, x: Array) -> Array:
        if x.dtype.kind not in "iu":
            return np.asarray(x.prod(self.axes, keepdims=True))
        # As in the primitive, a narrow integer saturates.
        return TypeCast(dtype_name(x.dtype)).fold(
            x.prod(self.axes, np.uint64 if x.dtype == np.uint64 else np.int64, keepdims=True)
        )


@register
class ReduceSum(Reduce):
    """The sum"""

    algorithm = "reduction_sum"


@register
class ReduceL1(Reduce):
    """The sum of magnitudes"""

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        return apply(ReduceSum(self.axes, self.keep_dims), apply(Abs(), inputs[0]), *inputs[1:])


@register
class ReduceL2(Reduce):
    """The square root of the sum of squares"""

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        squares = apply(Square(), inputs[0])
        return apply(Sqrt(), apply(ReduceSum(self.axes, self.keep_dims), squares, *inputs[1:]))


def all_but_channels(check: Checks, x: Tensor, data_format: DataFormat) -> tuple[int, ...]:
    check.that(x.rank >= 2, f"expected a batch and channels, got {x}")
    return (0, *range(2, x.rank)) if data_format == "NCX" else tuple(range(x.rank - 1))


@register
@dataclass(frozen=True)
class BiasAddBackward(Op):
    """dy summed over all but its channels"""

    data_format: DataFormat = "NXC"

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        return apply(ReduceSum(all_but_channels(check, inputs[0], self.data_format)), *inputs)


@register
@dataclass(frozen=True)
class TopK(MultiOutputOp):
    """The k largest or smallest values along an axis, best first, and their s64 indices

    Of equal values the first comes first. NaN counts as the largest.
    """

    k: Dim
    axis: int = -1
    largest: bool = True

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        (x,) = inputs
        axis = check.axis(self.axis, x.rank)
        check.at_least(f"the size of {x} to pick {self.k} from", x.shape[axis], self.k)
        return [TensorType(dtype, with_size(x.shape, axis, self.k)) for dtype in (x.dtype, "s64")]

    def follow_result(self, index: int, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis == self.axis % result.rank else [axis]

    def lower_all(self, to: Lowering, source: Tensor, *results: TensorType) -> Sequence[View]:
        values, indices = map(to.empty, results)
        algorithm = "reduction_max" if self.largest else "reduction_min"
        views = {"src": to.view(source.inputs[0]), "dst": values, "dst_1": indices}
        to.call(
            source, operations.top_k, algorithm=algorithm, axis=self.axis % source.rank, **views
        )
        return values, indices


@register
class CumSum(AlongAxis):
    """Each element plus all before it along an axis"""

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        (x,) = inputs
        check.that(x.dtype in ("f32", "f64", "s32", "s64"), f"expected floats, s32 or s64, got {x}")
        return TensorType(x.dtype, x.shape)

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.call_alike(result, operations.prefix_sum, axis=self.axis)


@register
class CumProd(CumSum):
    """Each element times all before it along an axis"""

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.call_alike(result, operations.prefix_product, axis=self.axis)
