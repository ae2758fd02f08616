"""Turns a gather whose indices run through its table in order into a reshape.

Exporters write `mask[batch_index, token_index]` that way. A reshape costs nothing, and lets the
compiler prove that the rows of a batch stay independent.
"""

from primserve.graph import dims
from primserve.graph.dims import Dim, Shape
from primserve.graph.ops.binary import Add, Multiply
from primserve.graph.ops.indexing import Gather, Range
from primserve.graph.ops.layout import Broadcast, StaticReshape, reshape
from primserve.graph.tensor import Tensor, apply
from primserve.graph.view import dense_strides

# Describes an integer tensor that starts at 0: for each axis that it varies along, its increment.
_Steps = dict[int, Dim]

# Real index arithmetic is a handful of ops deep.
_DEEPEST = 10


def _through(tensor: Tensor, index: int, depth: int) -> _Steps | None:
    """Returns the increments of one input, mapped to the axes of the result."""
    inner = _steps(tensor.inputs[index], depth - 1)
    followed = {axis: tensor.op.follow(tensor, axis) for axis in range(tensor.rank)}
    outer = {axes[index]: axis for axis, axes in followed.items() if axes}
    if inner is None or not inner.keys() <= outer.keys():
        return None
    return {outer[axis]: step for axis, step in inner.items()}


def _steps(tensor: Tensor, depth: int = _DEEPEST) -> _Steps | None:
    op, inputs = tensor.op, tensor.inputs
    if isinstance(op, Range):
        return {0: op.step} if op.start == 0 else None
    if depth == 0:
        return None
    if isinstance(op, StaticReshape | Broadcast):
        return _through(tensor, 0, depth)
    if isinstance(op, Add):
        a, b = _through(tensor, 0, depth), _through(tensor, 1, depth)
        return None if a is None or b is None else {i: a.get(i, 0) + b.get(i, 0) for i in a | b}
    if isinstance(op, Multiply) and inputs[1].is_known and inputs[1].size == 1:
        factor, inner = inputs[1].value.item(), _through(tensor, 0, depth)
        return inner and {axis: step * factor for axis, step in inner.items()}
    return None


def counted_shape(indices: Tensor) -> Shape | None:
    """The shape through which the indices count in order from 0. Along its 1s, they repeat."""
    if not (steps := _steps(indices)):
        return None
    counted = tuple(size if i in steps else 1 for i, size in enumerate(indices.shape))
    row_major = {i: stride for i, stride in enumerate(dense_strides(counted)) if stride != 0}
    return counted if steps == row_major else None


def gather(table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    counted = counted_shape(indices) if axis == 0 else None
    if counted and table.shape[:1] == (dims.product(counted),):
        entries = reshape(table, counted + table.shape[1:])
        return apply(Broadcast(indices.shape + table.shape[1:]), entries)
    return apply(Gather(axis), table, indices)
