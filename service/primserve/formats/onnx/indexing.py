"""Converters for the operators that pick, repeat or rearrange elements by position."""

from functools import partial, reduce

import numpy as np

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx.counting import gather
from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.ops.binary import (
    Add,
    Equal,
    GreaterEqual,
    LessEqual,
    Maximum,
    Minimum,
    Multiply,
    NotEqual,
    Select,
    Subtract,
)
from primserve.graph.ops.indexing import Gather, Pad, Range, Slice
from primserve.graph.ops.layout import Broadcast, TypeCast, reshape, transpose, with_extent
from primserve.graph.ops.reduction import CumSum, ReduceMax, ReduceMin
from primserve.graph.tensor import Tensor, apply, constant, demanding


def _extent(value: Dim) -> Tensor:
    return constant(np.array(value, object))


def _positions(like: Tensor, axis: int) -> Tensor:
    """0, 1, 2, ... along one axis, shaped to broadcast to a tensor."""
    count = like.shape[axis]
    return reshape(apply(Range(count)), with_extent((1,) * like.rank, axis % like.rank, count))


def _reversed(x: Tensor, axis: int) -> Tensor:
    return apply(Gather(axis), x, apply(Range(-1, x.shape[axis] - 1, -1)))


def _at_coordinates(table: Tensor, coordinates: list[Tensor]) -> Tensor:
    """The entries at one index for each of the table's leading axes."""
    leading, offsets = table.shape[: len(coordinates)], []
    for axis, indices in enumerate(coordinates):
        # Looking an index up, and not multiplying it, checks its range and wraps a negative one.
        starts = apply(
            Multiply(), apply(Range(leading[axis])), _extent(dims.product(leading[axis + 1 :]))
        )
        offsets.append(gather(starts, indices))
    rows = reshape(table, (dims.product(leading), *table.shape[len(leading) :]))
    return gather(rows, reduce(partial(apply, Add()), offsets))


@converts("Gather")
def _gather(node: Node) -> Tensor:
    return gather(node[0], node[1], node.attribute("axis", 0))


@converts("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    table, indices = node[0], node[1]
    axis = Checks().axis(node.attribute("axis", 0), table.rank)
    Checks().equal("the rank of the indices", indices.rank, table.rank)
    return _at_coordinates(
        table, [indices if i == axis else _positions(indices, i) for i in range(table.rank)]
    )


@converts("GatherND")
def _gather_nd(node: Node) -> Tensor:
    table, indices = node[0], node[1]
    (depth,), batch = dims.static(indices.shape[-1:]), node.attribute("batch_dims", 0)
    Checks().that(
        depth and 0 <= batch <= table.rank - depth, f"indices {indices} do not suit {table}"
    )
    given = [apply(Gather(-1), indices, constant(index)) for index in range(depth)]
    return _at_coordinates(table, [_positions(given[0], axis) for axis in range(batch)] + given)


def _mirrored(at: Tensor, edge: Dim) -> Tensor:
    return apply(Subtract(), _extent(2 * edge), at)


def _pad_from_inside(x: Tensor, axis: int, begin: Dim, end: Dim, mode: str) -> Tensor:
    last, check = x.shape[axis] - 1, Checks()
    at = apply(Range(x.shape[axis] + end, -begin))
    if mode == "edge":
        at = apply(Minimum(), apply(Maximum(), at, _extent(0)), _extent(last))
    elif mode == "reflect":
        check.at_least("the extent to reflect", last, dims.maximum(begin, end))
        at = apply(Maximum(), at, _mirrored(at, 0))
        at = apply(Minimum(), at, _mirrored(at, last))
    else:
        raise UnsupportedError(f"mode {mode!r} is not supported")
    return demanding(check, apply(Gather(axis), x, at))


@converts("Pad")
def _pad(node: Node) -> Tensor:
    x, pads, mode = node[0], node.required_extents(1, "pads"), node.attribute("mode", "constant")
    axes = dims.static(node.extents(3) or range(x.rank))
    value = node.optional(2) or constant(node.attribute("value", 0.0), x.dtype)
    for axis, begin, end in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if begin == end == 0:
            continue
        before, after = dims.maximum(begin, 0), dims.maximum(end, 0)
        # Negative pads crop, and may reach into the constant that the other end adds.
        if mode == "constant":
            x = apply(Pad(axis, before, after), x, value)
        x = apply(Slice(axis, before - begin, x.shape[axis] + end - after), x)
        if mode != "constant":
            x = _pad_from_inside(x, axis, before, after, mode)
    return x


@converts("Tile")
def _tile(node: Node) -> Tensor:
    x, repeats = node[0], node.required_extents(1, "repeats")
    Checks().equal("the number of repeats", len(repeats), x.rank)
    for axis, count in enumerate(repeats):
        apart = reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
        repeated = apply(Broadcast(with_extent(apart.shape, axis, count)), apart)
        x = reshape(repeated, with_extent(x.shape, axis, count * x.shape[axis]))
    return x


@converts("Trilu")
def _triangle(node: Node) -> Tensor:
    x, shift = node[0], node.optional(1) or constant(0)
    diagonal = apply(Subtract(), _positions(x, -1), _positions(x, -2))
    kept = apply(
        GreaterEqual() if node.attribute("upper", 1) else LessEqual(), diagonal, reshape(shift, ())
    )
    return apply(Select(), kept, x, constant(0, x.dtype))


def _blocks(node: Node) -> tuple[int, list[int]]:
    """The block size, and the order in which the channel and the two block axes make a depth."""
    size, mode = node.attribute("blocksize", 0), node.attribute("mode", "DCR")
    if size < 1 or mode not in ("DCR", "CRD"):
        raise ModelError(f"block size {size} or mode {mode!r} is not valid")
    return size, [3, 5, 1] if mode == "DCR" else [1, 3, 5]


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Tensor:
    (size, depth), (n, c, h, w) = _blocks(node), node[0].shape
    y = transpose(reshape(node[0], (n, c, h // size, size, w // size, size)), [0, *depth, 2, 4])
    return reshape(y, (n, c * size * size, h // size, w // size))


@converts("DepthToSpace")
def _depth_to_space(node: Node) -> Tensor:
    (size, depth), (n, c, h, w) = _blocks(node), node[0].shape
    spatial, order = (n, c // size**2, h, size, w, size), [0, *depth, 2, 4]
    y = transpose(reshape(node[0], [spatial[axis] for axis in order]), map(order.index, range(6)))
    return reshape(y, (n, c // size**2, h * size, w * size))


@converts("CumSum")
def _cumulative_sum(node: Node) -> Tensor:
    x, (axis,) = node[0], dims.static(node.required_extents(1, "axis"))
    backwards = node.attribute("reverse", 0)
    y = _reversed(x, axis) if backwards else x
    if node.attribute("exclusive", 0):
        y = apply(Slice(axis, 0, x.shape[axis]), apply(Pad(axis, 1, 0), y, constant(0, x.dtype)))
    y = apply(CumSum(axis), y)
    return _reversed(y, axis) if backwards else y


def _arg_extreme(extreme: type[ReduceMax | ReduceMin], node: Node) -> Tensor:
    x = node[0]
    axes, check = (Checks().axis(node.attribute("axis", 0), x.rank),), Checks()
    # Positions are compared as floats, whose reductions are vectorised.
    check.at_least("the longest axis that f32 can count", 2**24, x.shape[axes[0]])
    check.at_least("the extent to search", x.shape[axes[0]], 1)
    best = apply(Equal(), x, apply(extreme(axes, keep_dims=True), x))
    is_winner = apply(Maximum(), best, apply(NotEqual(), x, x))
    pick, loser = (
        (ReduceMax, -np.inf) if node.attribute("select_last_index", 0) else (ReduceMin, np.inf)
    )
    at = apply(
        Select(), is_winner, apply(TypeCast("f32"), _positions(x, axes[0])), constant(loser, "f32")
    )
    return demanding(
        check, apply(TypeCast("s64"), apply(pick(axes, bool(node.attribute("keepdims", 1))), at))
    )


converts("ArgMax")(partial(_arg_extreme, ReduceMax))
converts("ArgMin")(partial(_arg_extreme, ReduceMin))
