"""Converters for the operators that read or write a table at indices that a tensor holds."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from primserve.formats.onnx.casts import cast, wrapping
from primserve.formats.onnx.maths import add, divide, modulo, multiply, subtract
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.sequential_gather import gather
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.ops.indexing import Gather, Range, Scatter, positions
from primserve.graph.ops.layout import Broadcast, reshape
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import DTYPES


def _flattened(table: Tensor, coordinates: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Merges the table's leading axes, and turns their coordinates into indices of that axis."""
    leading, offsets = table.shape[: len(coordinates)], []
    for axis, indices in enumerate(coordinates):
        # Gather each offset instead of multiplying, because that also checks the index's range and
        # wraps a negative one.
        starts = multiply(apply(Range(leading[axis])), dims.product(leading[axis + 1 :]))
        offsets.append(gather(starts, indices))
    rows = reshape(table, (dims.product(leading), *table.shape[len(leading) :]))
    return rows, reduce(add, offsets)


def at_coordinates(table: Tensor, coordinates: list[Tensor]) -> Tensor:
    """The entries at one index for each of the table's leading axes."""
    return gather(*_flattened(table, coordinates))


def _along_one_axis(node: Node) -> list[Tensor]:
    table, indices = node[0], node[1]
    axis = Checks().axis(node.attribute("axis", 0), table.rank)
    Checks().equal("the rank of the indices", indices.rank, table.rank)
    # Exporters repeat an index along the last axes to pick whole rows, which move much faster.
    if isinstance(indices.op, Broadcast) and indices.inputs[0].rank == table.rank:
        (source,), rank = indices.inputs, table.rank
        while (
            rank > axis + 1
            and source.shape[rank - 1] == 1
            and indices.shape[rank - 1] == table.shape[rank - 1]
        ):
            rank -= 1
        indices = apply(Broadcast(indices.shape[:rank]), reshape(source, source.shape[:rank]))
    return [indices if i == axis else positions(indices, i) for i in range(indices.rank)]


def _listed(node: Node, batch: int = 0) -> list[Tensor]:
    table, indices = node[0], node.ranked(1, batch + 1)
    (depth,) = dims.static(indices.shape[-1:])
    Checks().that(
        depth and 0 <= batch <= table.rank - depth, f"indices {indices} do not suit {table}"
    )
    given = [apply(Gather(-1), indices, constant(index)) for index in range(depth)]
    return [positions(given[0], axis) for axis in range(batch)] + given


def _scatter_mean(indices: Tensor, table: Tensor, updates: Tensor) -> Tensor:
    """The table's own value counts too. The mean of integers is rounded down."""
    is_integer = np.issubdtype(DTYPES[table.dtype], np.integer)
    start, added = (cast(each, "s64") if is_integer else each for each in (table, updates))
    sums = apply(Scatter("add"), start, indices, added)
    ones = [apply(Broadcast(each.shape[:1]), constant(1, sums.dtype)) for each in (table, updates)]
    counts = apply(Scatter("add"), ones[0], indices, ones[1])
    counts = reshape(counts, counts.shape + (1,) * (table.rank - 1))
    sums = subtract(sums, modulo(sums, counts)) if is_integer else sums
    return cast(divide(sums, counts), table.dtype)


def _scatter(coordinates: Callable[[Node], list[Tensor]], node: Node) -> Tensor:
    rows, indices = _flattened(node[0], coordinates(node))
    reduction = node.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    indices = reshape(indices, [indices.size])
    inputs = rows, reshape(node[2], (indices.size, *rows.shape[1:]))

    def scatter(table: Tensor, updates: Tensor) -> Tensor:
        return apply(Scatter(reduction), table, indices, updates)

    if reduction == "mean":
        y = _scatter_mean(indices, *inputs)
    else:
        y = wrapping(scatter, *inputs) if reduction in ("add", "mul") else scatter(*inputs)
    return reshape(y, node[0].shape)


@converts("GatherND")
def _gather_nd(node: Node) -> Tensor:
    return at_coordinates(node[0], _listed(node, node.attribute("batch_dims", 0)))


converts("Gather")(lambda node: gather(node[0], node[1], node.attribute("axis", 0)))
converts("GatherElements")(lambda node: at_coordinates(node[0], _along_one_axis(node)))
converts("ScatterElements", "Scatter")(partial(_scatter, _along_one_axis))
converts("ScatterND")(partial(_scatter, _listed))
