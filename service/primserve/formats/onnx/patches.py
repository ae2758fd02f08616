"""Lists the cells that a window covers, for operators that need each cell's position."""

from functools import reduce

from primserve.formats.onnx.maths import (
    add,
    clip,
    equal,
    less,
    maximum,
    minimum,
    multiply,
    subtract,
    where,
)
from primserve.graph import dims
from primserve.graph.dims import Shape
from primserve.graph.op import TensorType
from primserve.graph.ops.binary import NotEqual
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather, Range, positions
from primserve.graph.ops.layout import Broadcast, reshape
from primserve.graph.ops.pooling import Pool
from primserve.graph.ops.reduction import ReduceMin
from primserve.graph.ops.window import Window
from primserve.graph.tensor import Tensor, apply


def tap_coordinates(window: Window, kernel: Shape, outputs: Shape) -> list[Tensor]:
    """For each spatial axis, where each tap of each output lies: [taps, outputs]."""
    every, rank = TensorType("s64", (*kernel, *outputs)), len(kernel)
    coordinates = []
    for axis in range(rank):
        taps = multiply(positions(every, axis), window.dilations[axis])
        starts = multiply(positions(every, rank + axis), window.strides[axis])
        at = apply(Broadcast(every.shape), add(taps, subtract(starts, window.pads_begin[axis])))
        coordinates.append(reshape(at, (dims.product(kernel), dims.product(outputs))))
    return coordinates


def tap_cells(window: Window, kernel: Shape, outputs: Shape, image: Shape) -> Tensor:
    """The same as row-major positions in the image. Padding lies just after its last cell."""
    axes = [*zip(tap_coordinates(window, kernel, outputs), image, strict=True)]
    is_inside = reduce(minimum, [equal(at, clip(at, 0, size - 1)) for at, size in axes])
    cells = reduce(lambda outer, axis: add(multiply(outer, axis[1]), axis[0]), axes[1:], axes[0][0])
    return where(is_inside, cells, dims.product(image))


def winning_cells(pool: Pool, x: Tensor, y: Tensor) -> Tensor:
    """For each largest value in y, the first cell of its window in x that holds it."""
    size, planes = dims.product(x.shape[2:]), x.shape[:2]
    cells = tap_cells(pool, pool.kernel, y.shape[2:], x.shape[2:])
    windows = apply(Gather(2), reshape(x, (*planes, size)), minimum(cells, size - 1))
    best = reshape(y, (*planes, 1, cells.shape[1]))
    wins = maximum(equal(windows, best), apply(NotEqual(), windows, windows))
    # The taps are numbered in f32, since only that has a fast reduction.
    last = cells.shape[0] - 1
    taps = where(less(cells, size), apply(TypeCast("f32"), positions(cells, 0)), last)
    first = apply(TypeCast("s64"), apply(ReduceMin((2,)), where(wins, taps, last)))
    at = add(multiply(first, cells.shape[1]), apply(Range(cells.shape[1])))
    return reshape(apply(Gather(0), reshape(cells, [cells.size]), at), y.shape)
