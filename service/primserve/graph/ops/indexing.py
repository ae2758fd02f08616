"""Ops that pick elements by position, and the ranges that say which."""

from dataclasses import dataclass

import numpy as np

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.layout import reshape, with_extent
from primserve.graph.tensor import Tensor, apply
from primserve.graph.view import View
from primserve.native import Array, operations


@register
@dataclass(frozen=True)
class Slice(Op):
    """Every step-th index of [start, stop) along an axis. Negative bounds count from the end"""

    axis: int
    start: Dim = 0
    stop: Dim | None = None
    step: int = 1

    folds_extents = True

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        axis = check.axis(self.axis, x.rank)
        extent = x.shape[axis]
        start, stop = (
            bound + extent if isinstance(bound, int) and bound < 0 else bound
            for bound in (self.start, extent if self.stop is None else self.stop)
        )
        check.at_least("the step", self.step, 1)
        check.at_least("the start of the slice", start, 0)
        check.at_least("the end of the slice", stop, start)
        check.at_least(f"the extent of axis {axis} of {x}", extent, stop)
        if (start, stop, self.step) == (0, extent, 1):
            return x
        canonical = Slice(axis, start, stop, self.step)
        return None if canonical == self else apply(canonical, x)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        length = dims.ceil_divide((self.stop or 0) - self.start, self.step)
        return TensorType(inputs[0].dtype, with_extent(inputs[0].shape, self.axis, length))

    def fold(self, x: Array) -> Array:
        return x[(slice(None),) * self.axis + (slice(self.start, self.stop, self.step),)]

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis == self.axis else [axis]

    def lower(self, to: Lowering, result: Tensor) -> View:
        view = to.view(result.inputs[0])
        return view.sliced(self.axis, self.start, result.shape[self.axis], self.step)


@register
@dataclass(frozen=True)
class Gather(Op):
    """A table's entries at some indices along an axis. Negative ones count from the end"""

    axis: int = 0

    arity = (2, 2)
    folds_extents = True

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        table, indices = inputs
        axis = check.axis(self.axis, table.rank)
        check.that(indices.dtype in ("s32", "s64"), f"expected s32 or s64 indices, got {indices}")
        if indices.is_known and indices.size == 1 and not table.is_known:
            index = indices.value.item()
            entry = apply(Slice(axis, index, None if index == -1 else index + 1), table)
            return reshape(entry, table.shape[:axis] + indices.shape + table.shape[axis + 1 :])
        if indices.rank == 0:
            entry = apply(Gather(axis), table, reshape(indices, [1]))
            return reshape(entry, table.shape[:axis] + table.shape[axis + 1 :])
        return None if axis == self.axis else apply(Gather(axis), *inputs)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        table, indices = inputs
        shape = table.shape[: self.axis] + indices.shape + table.shape[self.axis + 1 :]
        return TensorType(table.dtype, shape)

    def fold(self, table: Array, indices: Array) -> Array:
        return np.asarray(np.take(table, indices.astype(np.int64), self.axis))

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        rank = result.inputs[1].rank
        if self.axis <= axis < self.axis + rank:
            return [None, axis - self.axis]
        return [axis if axis < self.axis else axis - rank + 1, None]

    def lower(self, to: Lowering, result: Tensor) -> View:
        table, indices = (to.dense(tensor) for tensor in result.inputs)
        dst = to.empty(result)
        return to.call(result, operations.gather, axis=self.axis, src=table, src_1=indices, dst=dst)


@register
@dataclass(frozen=True)
class Range(Op):
    """The s64 values from start up to, but without, stop"""

    stop: Dim
    start: Dim = 0
    step: int = 1

    arity = (0, 0)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check.that(self.step != 0, "the step must not be 0")
        distance = (self.stop - self.start) * (1 if self.step > 0 else -1)
        return TensorType("s64", (dims.maximum(dims.ceil_divide(distance, abs(self.step)), 0),))

    def fold(self) -> Array:
        return _count(*dims.static((self.start, self.stop, self.step)))

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.per_shape(result, (self.start, self.stop, self.step), _count)


def _count(start: int, stop: int, step: int) -> Array:
    return np.arange(start, stop, step, dtype=np.int64)
