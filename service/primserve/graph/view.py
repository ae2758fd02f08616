"""Where a tensor lies in memory. Transposing, slicing and most reshaping only change this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from primserve.graph import dims
from primserve.graph.dims import Dim, Shape
from primserve.native import SMALL_TYPES, Array, MemoryDesc

# Axes, outermost first.
Order = Sequence[int]


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    """Row-major by default. An axis of size 1 gets stride 0, like a broadcast axis."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(order or range(len(shape))):
        if shape[axis] != 1:
            strides[axis], step = step, step * shape[axis]
    return tuple(strides)


@dataclass(eq=False)
class Buffer:
    """A `constant` is made at load, and a `per_shape` once for each set of input shapes."""

    kind: Literal["input", "output", "arena", "constant", "per_shape"]
    size: Dim  # in bytes
    # Gives the values of a constant, or those of a per_shape from the evaluated `arguments`.
    make: Callable[..., Array] | None = None
    arguments: Shape = ()
    desc: MemoryDesc | None = None  # the layout of a constant


class Layout(NamedTuple):
    dtype: str
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: str
    shape: Shape
    strides: Shape
    offset: Dim = 0  # in elements
    packed: MemoryDesc | None = None  # stands in for the strides, in weights made for a kernel

    @property
    def layout(self) -> Layout | MemoryDesc:
        # A small type is only ever copied, which the library can do with its bytes.
        dtype = "u8" if self.dtype in SMALL_TYPES else self.dtype
        return self.packed or Layout(dtype, self.shape, self.strides)

    @property
    def order(self) -> Order:
        """The order of the axes in memory. Broadcast axes keep their logical positions."""
        moving = [axis for axis, stride in enumerate(self.strides) if stride != 0]
        ranked = iter(sorted(moving, key=lambda axis: -dims.estimate(self.strides[axis])))
        return [next(ranked) if axis in moving else axis for axis in range(len(self.shape))]

    def is_dense(self, order: Order | None = None) -> bool:
        return self.strides == dense_strides(self.shape, order)

    def transposed(self, order: Order) -> Self:
        shape, strides = (
            tuple(each[axis] for axis in order) for each in (self.shape, self.strides)
        )
        return replace(self, shape=shape, strides=strides)

    def with_rank(self, rank: int) -> Self:
        """Adds leading axes of size 1."""
        missing = rank - len(self.shape)
        return replace(
            self, shape=(1,) * missing + self.shape, strides=(0,) * missing + self.strides
        )

    def sliced(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis], strides[axis] = length, 0 if length == 1 else strides[axis] * step
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def reshaped(self, shape: Shape) -> Self | None:
        """Reshapes without a copy, or returns None if strides cannot express the new shape."""
        if self.is_dense():
            return replace(self, shape=shape, strides=dense_strides(shape))
        runs: list[tuple[Dim, Dim]] = []  # the size and stride of each evenly spaced stretch
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == stride * size:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size != 1:
                runs.append((size, stride))
        strides: list[Dim] = [0] * len(shape)
        covered: Dim = 1
        for axis in reversed([axis for axis, size in enumerate(shape) if size != 1]):
            if not runs:
                return None
            strides[axis], covered = runs[-1][1] * covered, covered * shape[axis]
            if covered == runs[-1][0]:
                runs.pop()
                covered = 1
        return None if runs else replace(self, shape=shape, strides=tuple(strides))
