"""Ops that rearrange values without computing on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import starmap, zip_longest
from typing import Literal

import numpy as np

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim, Shape
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.along_axis import AlongAxis
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View
from primserve.native import Array, operations

# Which entry of the shape is the channel: the second or the last.
DataFormat = Literal["NCX", "NXC"]

# An axis of this size fills a vector.
_LONG_AXIS = 8


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _refuse_late_zeros(check: Checks, old: Shape, new: Shape) -> None:
    """Refuses a run in which a computed size is 0, and would by ONNX's rule copy the old size.

    We take a computed size literally. Such a run is allowed only if the two readings agree, or if
    copying would give a shape without an empty axis, which could not be valid.
    """
    pairs = [*zip_longest(old[: len(new)], new, fillvalue=0)]
    for axis, (was, size) in enumerate(pairs[: len(old)]):
        if isinstance(size, dims.Expr) and size != was:
            shortest = 0 if -1 in new else reduce(dims.minimum, starmap(dims.maximum, pairs))
            what = f"size {axis} of {list(new)}, where a 0 would keep that of {list(old)}"
            check.at_least(what, size + shortest, dims.minimum(was, 1))


@register
@dataclass(frozen=True)
class StaticReshape(Op):
    """x in another shape. One -1 is inferred; with special_zero, a 0 keeps x's size"""

    shape: tuple[Dim, ...]
    special_zero: bool

    folds_symbolic = True
    takes_strings = True

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        shape = self.shape
        if self.special_zero:
            check.that(
                0 not in shape[x.rank :], f"shape {list(shape)} keeps an axis that {x} lacks"
            )
            shape = tuple(x.shape[i] if size == 0 else size for i, size in enumerate(shape))
            _refuse_late_zeros(check, x.shape, shape)
        if -1 in shape:
            rest = dims.product(size for size in shape if size != -1)
            check.that(shape.count(-1) == 1 and rest != 0, f"cannot infer the -1 of {list(shape)}")
            shape = with_size(shape, shape.index(-1), x.size // rest)
        if shape == x.shape:
            return x
        return reshape(x, shape) if self.special_zero or shape != self.shape else None

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        (x,) = inputs
        if (size := dims.product(self.shape)) != x.size:
            check.equal(f"elements for reshaping {x} to {list(self.shape)}", x.size, size)
        return TensorType(x.dtype, self.shape)

    def fold(self, x: Array) -> Array:
        return x.reshape(dims.static(self.shape))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        outer, shape = dims.product(self.shape[:axis]), result.inputs[0].shape
        for own, size in enumerate(shape):
            if size == self.shape[axis] and dims.product(shape[:own]) == outer:
                return [own]
        return None

    def resized(self, axis: int, size: Dim) -> Op:
        return replace(self, shape=with_size(self.shape, axis, size))

    def lower(self, to: Lowering, result: Tensor) -> View:
        source = to.view(result.inputs[0])
        if view := source.reshaped(self.shape):
            return view
        # The copy keeps a long axis innermost, so a shuffle leaves the channels last.
        long = [axis for axis in source.order if dims.estimate(source.shape[axis]) >= _LONG_AXIS]
        for innermost in reversed(range(result.rank)) if long else ():
            dst = to.empty(result, sorted(range(result.rank), key=innermost.__eq__))
            unmerged = dst.reshaped(source.shape)
            if unmerged and dims.is_at_least(self.shape[innermost], unmerged.strides[long[-1]] + 1):
                to.copy(result, source, unmerged)
                return dst
        return to.reshaped(result.inputs[0], self.shape)


def reshape(x: Tensor, shape: Iterable[Dim]) -> Tensor:
    return apply(StaticReshape(tuple(shape), special_zero=False), x)


@register
@dataclass(frozen=True)
class StaticTranspose(Op):
    """Axis i of the result is axis order[i] of x. An empty order reverses the axes"""

    order: tuple[int, ...]

    folds_symbolic = True
    takes_strings = True

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        axes = list(range(x.rank))
        order = [check.axis(axis, x.rank) for axis in self.order] or axes[::-1]
        check.that(sorted(order) == axes, f"{list(self.order)} is not an order of the axes of {x}")
        if order == axes:
            return x
        if isinstance(x.op, StaticTranspose):
            return transpose(x.inputs[0], [x.op.order[axis] for axis in order])
        return None if tuple(order) == self.order else transpose(x, order)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType(inputs[0].dtype, tuple(inputs[0].shape[axis] for axis in self.order))

    def fold(self, x: Array) -> Array:
        return x.transpose(self.order)

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        return [self.order[axis]]

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.view(result.inputs[0]).transposed(self.order)


def transpose(x: Tensor, order: Iterable[int]) -> Tensor:
    return apply(StaticTranspose(tuple(order)), x)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    axis = order.pop(source)
    order.insert(destination % x.rank, axis)
    return transpose(x, order)


def channels_first(check: Checks, x: Tensor, data_format: DataFormat) -> Tensor:
    check.that(3 <= x.rank <= 5, f"expected a batch, channels and 1 to 3 more axes, got {x}")
    return x if data_format == "NCX" else move_axis(x, -1, 1)


def in_format(y: Tensor, data_format: DataFormat) -> Tensor:
    """Undoes `channels_first`."""
    return y if data_format == "NCX" else move_axis(y, 1, -1)


def along_channels(check: Checks, vector: Tensor, x: Tensor, data_format: DataFormat) -> Tensor:
    """A vector with one value per channel, shaped to broadcast to x."""
    check.that(x.rank >= 2 and vector.rank == 1, f"expected a vector for {x}, got {vector}")
    axis = 1 if data_format == "NCX" else x.rank - 1
    check.equal(f"the length of {vector.name!r}", vector.shape[0], x.shape[axis])
    return reshape(vector, vector.shape + (1,) * (x.rank - axis - 1))


def follow_broadcast(result: Tensor, axis: int, inputs: Sequence[Tensor]) -> InputAxes | None:
    """`Op.follow`, for inputs that broadcast to the result."""
    axes: InputAxes = []
    for tensor in inputs:
        own = axis - result.rank + tensor.rank
        if own >= 0 and tensor.shape[own] == result.shape[axis]:
            axes.append(own)
        elif own < 0 or tensor.shape[own] == 1:
            axes.append(None)
        else:
            return None
    return axes


def _broadcast_stride(stride: Dim, size: Dim, wanted: Dim) -> Dim:
    """Returns a stride that is 0 where the size is 1, even if it is 1 in some runs only."""
    if 1 in (size, wanted):
        return 0
    return stride if size == wanted else stride * dims.minimum(dims.maximum(size - 1, 0), 1)


@register
@dataclass(frozen=True)
class Broadcast(Op):
    """x repeated until it has `shape`"""

    shape: tuple[Dim, ...]

    folds_symbolic = True
    takes_strings = True

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        return inputs[0] if inputs[0].shape == self.shape else None

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        (x,) = inputs
        check.stretches(x.shape, self.shape)
        return TensorType(x.dtype, self.shape)

    def fold(self, x: Array) -> Array:
        return np.broadcast_to(x, dims.static(self.shape))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return follow_broadcast(result, axis, result.inputs)

    def resized(self, axis: int, size: Dim) -> Op:
        return Broadcast(with_size(self.shape, axis, size))

    def lower(self, to: Lowering, result: Tensor) -> View:
        view = to.view(result.inputs[0]).with_rank(result.rank)
        strides = tuple(map(_broadcast_stride, view.strides, view.shape, self.shape))
        return replace(view, shape=self.shape, strides=strides)


@register
class Concat(AlongAxis):
    """The inputs joined along an axis"""

    arity = (1, 4096)
    folds_symbolic = True
    takes_strings = True

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        return super().expand(check, *inputs) or (inputs[0] if len(inputs) == 1 else None)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        first = inputs[0]
        check_dtype(first.dtype, *inputs)
        for tensor in inputs[1:]:
            what = f"joining {first} and {tensor} along axis {self.axis}"
            check.equal(f"the rank for {what}", tensor.rank, first.rank)
            for axis in set(range(first.rank)) - {self.axis}:
                check.equal(what, tensor.shape[axis], first.shape[axis])
        size = sum(tensor.shape[self.axis] for tensor in inputs)
        return TensorType(first.dtype, with_size(first.shape, self.axis, size))

    def fold(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)

    def lower(self, to: Lowering, result: Tensor) -> View:
        views = [to.view(tensor) for tensor in result.inputs]
        largest = max(views, key=lambda view: dims.estimate(view.shape[self.axis]))
        inputs = {f"input:{index}": view for index, view in enumerate(views)}
        dst = to.empty(result, largest.order)
        return to.call(
            result, operations.concat, axis=self.axis, dst=dst, allows_gaps=True, **inputs
        )


@register
@dataclass(frozen=True, kw_only=True)
class Shuffle(AlongAxis):
    """An axis cut into groups of group_size, and read again with one entry from each in turn"""

    group_size: int
    axis: int = 1

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        (x,), size = inputs, self.group_size
        check.that(0 < size < 2**31, f"expected a positive group_size, got {size}")
        check.equal(
            f"whole groups of {size} in {x}", x.shape[self.axis], x.shape[self.axis] // size * size
        )
        return TensorType(x.dtype, x.shape)

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.call_alike(result, operations.shuffle, axis=self.axis, group_size=self.group_size)


@register
class Reorder(Op):
    """x itself: the compiler chooses layouts"""

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        return inputs[0]
