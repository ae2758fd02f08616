"""Ops that pick elements by position, and the ranges that say which."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from primserve.errors import ModelError
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.layout import Broadcast, Concat, reshape, with_size
from primserve.graph.tensor import Tensor, apply, check_dtype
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

    folds_symbolic = True
    takes_strings = True

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        axis = check.axis(self.axis, x.rank)
        size = x.shape[axis]
        start, stop = (
            bound + size if isinstance(bound, int) and bound < 0 else bound
            for bound in (self.start, size if self.stop is None else self.stop)
        )
        check.at_least("the step", self.step, 1)
        check.at_least("the start of the slice", start, 0)
        check.at_least("the end of the slice", stop, start)
        check.at_least(f"the size of axis {axis} of {x}", size, stop)
        if (start, stop, self.step) == (0, size, 1):
            return x
        if x.op == Concat(axis) and self.step == 1:
            at: Dim = 0
            for part in x.inputs:
                if (at, at := at + part.shape[axis]) == (start, stop):
                    return part
        canonical = Slice(axis, start, stop, self.step)
        return None if canonical == self else apply(canonical, x)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        length = dims.ceil_divide((self.stop or 0) - self.start, self.step)
        return TensorType(inputs[0].dtype, with_size(inputs[0].shape, self.axis, length))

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
    folds_symbolic = True
    takes_strings = True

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
        indices, count = indices.astype(np.int64), table.shape[self.axis]
        if (outside := indices[(indices < -count) | (indices >= count)]).size:
            raise ModelError(f"index {outside[0]} is outside a table of {count}")
        return np.asarray(np.take(table, indices, self.axis), table.dtype)

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        rank = result.inputs[1].rank
        if self.axis <= axis < self.axis + rank:
            return [None, axis - self.axis]
        return [axis if axis < self.axis else axis - rank + 1, None]

    def lower(self, to: Lowering, result: Tensor) -> View:
        table, indices = result.inputs
        # One-dimensional indices leave the axes as they are, so the memory order can stay too.
        order = to.view(table).order if indices.rank == 1 else range(table.rank)
        result_order = order if indices.rank == 1 else range(result.rank)
        dst = to.empty(result, result_order)
        views = {"src": to.dense(table, order).transposed(order), "src_1": to.dense(indices)}
        to.call(
            result,
            operations.gather,
            axis=order.index(self.axis),
            dst=dst.transposed(result_order),
            **views,
        )
        return dst


@register
@dataclass(frozen=True)
class Scatter(Op):
    """Of (x, indices, updates): x with each update in turn at its index along the first axis"""

    reduction: Literal["none", "add", "mul", "max", "min"] = "none"

    arity = (3, 3)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, indices, updates = inputs
        is_list = indices.rank == 1 and indices.dtype in ("s32", "s64")
        check.that(
            x.rank and is_list, f"expected a table and a list of indices, got {x} and {indices}"
        )
        check_dtype(x.dtype, updates)
        check.same_shape(updates, TensorType(x.dtype, indices.shape + x.shape[1:]))
        return TensorType(x.dtype, x.shape)

    def lower(self, to: Lowering, result: Tensor) -> View:
        views = dict(zip(("src", "src_1", "src_2"), map(to.dense, result.inputs), strict=True))
        algorithm = "alg_kind_undef" if self.reduction == "none" else f"binary_{self.reduction}"
        return to.call(
            result, operations.scatter, algorithm=algorithm, dst=to.empty(result), **views
        )


@register
@dataclass(frozen=True)
class Pad(Op):
    """Of the inputs (x, value): x with the value added at both ends of an axis"""

    axis: int
    begin: Dim = 0
    end: Dim = 0

    arity = (2, 2)
    takes_strings = True

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x, value = inputs
        axis = check.axis(self.axis, x.rank)
        if self.begin == self.end == 0:
            return x
        is_canonical = axis == self.axis and value.rank == 0
        return (
            None if is_canonical else apply(Pad(axis, self.begin, self.end), x, reshape(value, ()))
        )

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, value = inputs
        check_dtype(x.dtype, value)
        check.at_least("the padding", dims.minimum(self.begin, self.end), 0)
        size = self.begin + x.shape[self.axis] + self.end
        return TensorType(x.dtype, with_size(x.shape, self.axis, size))

    def fold(self, x: Array, value: Array) -> Array:
        widths = [
            dims.static((self.begin, self.end)) if i == self.axis else (0, 0) for i in range(x.ndim)
        ]
        return np.pad(x, widths, constant_values=value)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis == self.axis else [axis, None]

    def lower(self, to: Lowering, result: Tensor) -> View:
        x, value = map(to.view, result.inputs)
        before, after = (
            replace(value.with_rank(result.rank), shape=with_size(x.shape, self.axis, count))
            for count in (self.begin, self.end)
        )
        parts = {f"input:{index}": part for index, part in enumerate((before, x, after))}
        return to.call(
            result, operations.concat, axis=self.axis, dst=to.empty(result, x.order), **parts
        )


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


def positions(like: Tensor | TensorType, axis: int) -> Tensor:
    """0, 1, 2, ... along one axis, shaped to broadcast to a tensor."""
    count = like.shape[axis]
    return reshape(apply(Range(count)), with_size((1,) * like.rank, axis % like.rank, count))


def reversed_along(x: Tensor, axis: int) -> Tensor:
    return apply(Gather(axis), x, apply(Range(-1, x.shape[axis] - 1, -1)))


@register
@dataclass(frozen=True)
class GenIndex(Op):
    """In the shape of x: each element's s32 index along an axis"""

    axis: int

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        indices = apply(TypeCast("s32"), positions(x, check.axis(self.axis, x.rank)))
        return apply(Broadcast(x.shape), indices)


def _count(start: int, stop: int, step: int) -> Array:
    return np.arange(start, stop, step, dtype=np.int64)
