"""Proves that requests can be merged along their first axis without changing any answer."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from primserve.graph import dims
from primserve.graph.dims import Dim, Expr
from primserve.graph.graph import Graph, sizes_in
from primserve.graph.host_types import is_plain
from primserve.graph.op import Op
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


def _substituted(value: Any, sizes: Mapping[str, Dim]) -> Any:
    """A size, a shape or an op with other values for some free dimensions. Bodies keep theirs."""
    if isinstance(value, Expr):
        return dims.substitute(value, sizes)
    if type(value) is tuple:
        return tuple(_substituted(each, sizes) for each in value)
    if isinstance(value, Op) and not sizes_in(value).isdisjoint(sizes):
        changed = {
            each.name: _substituted(getattr(value, each.name), sizes) for each in fields(value)
        }
        return replace(value, **changed)
    return value


def _copies(graph: Graph, sizes: Mapping[str, Dim]) -> dict[Tensor, Tensor]:
    """Each tensor as it is in the runs whose free dimensions have these values."""
    copies: dict[Tensor, Tensor] = {}
    for tensor in dict.fromkeys(graph.inputs + graph.tensors()):
        copies[tensor] = tensor
        if sizes:
            op, shape = _substituted((tensor.op, tensor.shape), sizes)
            inputs = tuple(copies[each] for each in tensor.inputs)
            copies[tensor] = replace(tensor, op=op, inputs=inputs, shape=shape)
    return copies


def batching_obstacle(graph: Graph) -> str | None:
    """Why row i of an output might depend on more than row i of the inputs; None if it cannot.

    It speaks of the runs that give every input the same number of rows, and leave out those that
    have defaults. So the first axes need not share a name.
    """
    defaults = graph.defaults
    required = [each for each in graph.inputs if each.name not in defaults]
    batch = required[0].shape[0] if required and required[0].shape else None
    if not isinstance(batch, Expr):
        return "the first axis of the inputs is not free"
    sizes: dict[str, Dim] = {
        size.text: batch
        for tensor in required
        for size in tensor.shape[:1]
        if isinstance(size, Expr) and size != batch
    }
    for tensor in graph.inputs:
        if tensor.name in defaults:
            pairs = zip(tensor.shape, defaults[tensor.name].shape, strict=True)
            sizes |= {size.text: value for size, value in pairs if isinstance(size, Expr)}
    copies = _copies(graph, sizes)
    axes: dict[Tensor, int | None] = dict.fromkeys(copies[each] for each in graph.inputs)
    for tensor in map(copies.__getitem__, required):
        if tensor.shape[:1] != (batch,) or batch in tensor.shape[1:] or not is_plain(tensor.dtype):
            return f"input {tensor.name!r} does not have {batch} as its first axis alone"
        axes[tensor] = 0
    for tensor in copies.values():
        try:
            if sizes and not sizes_in(tensor.op).isdisjoint(sizes):
                raise ValueError
            axes[tensor] = axes[tensor] if tensor in axes else _batch_axis(tensor, batch, axes)
        except ValueError:
            return f"{tensor.op} {tensor.name!r} may mix the rows of a batch"
    for name, tensor in graph.outputs.items():
        if copies[tensor].shape[:1] != (batch,):
            return f"output {name!r} does not have {batch} as its first axis"
    return None
