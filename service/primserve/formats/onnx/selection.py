"""Converters for the operators whose results have a size that depends on their inputs' values."""

import math

from primserve.formats.onnx.casts import cast
from primserve.formats.onnx.control import counted_loop
from primserve.formats.onnx.maths import (
    add,
    as_tensor,
    divide,
    equal,
    less,
    maximum,
    minimum,
    modulo,
    multiply,
    subtract,
)
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.scope import Scope, Value
from primserve.graph import dims
from primserve.graph.dims import Shape
from primserve.graph.ops.binary import NotEqual
from primserve.graph.ops.indexing import Gather, Pad, Range, Scatter, Slice
from primserve.graph.ops.layout import Broadcast, Concat, move_axis, reshape, transpose
from primserve.graph.ops.reduction import CumSum, TopK
from primserve.graph.ops.selection import NonMaxSuppression, NonZero
from primserve.graph.tensor import Tensor, apply, apply_all, check_dtype, constant


def _flat(x: Tensor) -> Tensor:
    return reshape(x, [x.size])


def _true_positions(node: Node, flags: Tensor) -> Tensor:
    """Counted in row-major order."""
    padded, count = apply_all(NonZero(), _flat(flags))
    return apply(Slice(0, 0, node.size(count)), padded)


def _coordinates(at: Tensor, shape: Shape) -> list[Tensor]:
    """For each axis, a row of indices."""
    rows, at = [], reshape(at, (1, at.size))
    for size in shape[:0:-1]:
        rows.append(modulo(at, size))
        at = divide(at, size)
    return [at, *reversed(rows)]


@converts("NonZero")
def _nonzero(node: Node) -> Tensor:
    at = _true_positions(node, cast(node[0], "boolean"))
    return apply(Concat(0), *_coordinates(at, node[0].shape))


@converts("Compress")
def _compress(node: Node) -> Tensor:
    x, flags, axis = node[0], node.ranked(1, 1, 1), node.attribute("axis", None, "INT")
    x, axis = (_flat(x), 0) if axis is None else (x, node.check.axis(axis, x.rank))
    flags = apply(Slice(0, 0, dims.minimum(flags.size, x.shape[axis])), flags)
    return apply(Gather(axis), x, _true_positions(node, flags))


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Tensor:
    boxes, scores = node[0], node.ranked(1, 3, 3)
    # Exporters write the largest s64 for "all", so the number of boxes limits the buffer too.
    limit = reshape(node.optional(2) or constant(0), [1])
    check_dtype("s64", limit)
    (most,) = node.integers(limit)
    most = node.size(dims.minimum(dims.maximum(most, 0), scores.shape[2]))
    iou, score = (
        reshape(node.optional(index) or constant(default, "f32"), [1])
        for index, default in ((3, 0), (4, math.nan))
    )
    op = NonMaxSuppression(most, node.flag("center_point_box"))
    kept = apply(op, boxes, scores, apply(Concat(0), iou, score))
    at = _true_positions(node, less(-1, kept))
    image, category, _ = _coordinates(at, kept.shape)
    box = reshape(apply(Gather(0), _flat(kept), at), image.shape)
    return transpose(apply(Concat(0), image, category, box), [1, 0])


def _placed(order: Tensor, values: Tensor) -> Tensor:
    """Undoes a gather by a permutation."""
    return apply(Scatter(), values, order, values)


def _sorted_runs(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The stable order of a list, where in it each new value begins, and each key's dense rank."""
    values, order = apply_all(TopK(keys.size, 0, largest=False), keys)
    at = apply(Range(keys.size))
    before = apply(Gather(0), values, maximum(subtract(at, 1), 0))
    # NaN sorts last, and as in NumPy counts as one value.
    differs = minimum(apply(NotEqual(), values, before), equal(before, before))
    begins = maximum(differs, equal(at, 0))
    return order, begins, _placed(order, subtract(apply(CumSum(0), cast(begins, "s64")), 1))


def _row_keys(node: Node, rows: Tensor) -> Tensor:
    """A key for each row that sorts as the rows do. Each column breaks the ties of those before."""
    count, width = rows.shape
    if width == 1:
        return _flat(rows)
    columns = Value(transpose(rows, [1, 0]), rows.dtype, node.scope)

    def iteration(scope: Scope, given: list[Value]) -> list[Value]:
        index, going, keys = given
        column = apply(Gather(0), scope.local(columns), index.tensor)
        pairs = add(multiply(keys.tensor, count), _sorted_runs(column)[2])
        return [going, Value(_sorted_runs(pairs)[2], "s64", scope)]

    ties = Value(apply(Broadcast((count,)), constant(0)), "s64", node.scope)
    return counted_loop(node, width, [ties], iteration)[0].tensor


@converts("Unique")
def _unique(node: Node) -> list[Tensor]:
    x, axis = node[0], node.attribute("axis", None, "INT")
    x, axis = (_flat(x), 0) if axis is None else (x, node.check.axis(axis, x.rank))
    rows = move_axis(x, axis, 0)
    keys = _row_keys(node, reshape(rows, (rows.shape[0], dims.product(rows.shape[1:]))))
    order, begins, inverse = _sorted_runs(keys)
    starts = _true_positions(node, begins)
    ends = apply(Slice(0, 1), apply(Pad(0, 0, 1), starts, as_tensor(keys.size, "s64")))
    first, counts = apply(Gather(0), order, starts), subtract(ends, starts)
    if not node.flag("sorted", 1):
        first, order = apply_all(TopK(first.size, 0, largest=False), first)
        counts = apply(Gather(0), counts, order)
        inverse = apply(Gather(0), _placed(order, apply(Range(first.size))), inverse)
    return [apply(Gather(axis), x, first), first, inverse, counts]
