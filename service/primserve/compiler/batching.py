"""Proves that requests can be merged along their first axis without changing any answer."""

from primserve.graph import dims
from primserve.graph.dims import Expr
from primserve.graph.graph import Graph, sizes_in
from primserve.graph.ops.indexing import Range
from primserve.graph.ops.layout import Broadcast, StaticReshape
from primserve.graph.tensor import Tensor


def _batch_axis(tensor: Tensor, batch: Expr, axes: dict[Tensor, int | None]) -> int | None:
    """Finds the axis along which the batch varies slowest. Raises ValueError if rows may mix."""
    op, name = tensor.op, batch.text
    given = [axes[each] for each in tensor.inputs]
    own = [axis for axis, size in enumerate(tensor.shape) if name in dims.free_dimensions(size)]
    if not own and given.count(None) == len(given):
        if name in sizes_in(op):
            raise ValueError
        return None
    if (
        len(own) != 1
        or name in dims.free_dimensions(tensor.shape[own[0]] // batch)
        or isinstance(op, Range)
    ):
        raise ValueError
    (axis,) = own
    if isinstance(op, StaticReshape):
        (source,), (source_axis,) = tensor.inputs, given
        keeps_rows = dims.product(source.shape[:source_axis]) == dims.product(tensor.shape[:axis])
    else:
        keeps_rows = op.follow(tensor, axis) == given
    if not keeps_rows or (given.count(None) == len(given) and not isinstance(op, Broadcast)):
        raise ValueError
    return axis


def batching_obstacle(graph: Graph) -> str | None:
    """Why row i of an output might depend on more than row i of the inputs; None if it cannot."""
    batch = graph.inputs[0].shape[0] if graph.inputs and graph.inputs[0].shape else None
    if not isinstance(batch, Expr):
        return "the first axis of the inputs is not free"
    axes: dict[Tensor, int | None] = {}
    for tensor in graph.inputs:
        if tensor.shape[:1] != (batch,) or batch in tensor.shape[1:]:
            return f"input {tensor.name!r} does not have {batch} as its first axis alone"
        axes[tensor] = 0
    for tensor in graph.tensors():
        try:
            axes[tensor] = 0 if tensor in axes else _batch_axis(tensor, batch, axes)
        except ValueError:
            return f"{tensor.op} {tensor.name!r} may mix the rows of a batch"
    for name, tensor in graph.outputs.items():
        if tensor.shape[:1] != (batch,):
            return f"output {name!r} does not have {batch} as its first axis"
    return None
