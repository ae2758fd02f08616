"""Moves elementwise ops above the reshapes and transposes that keep them from their producers."""

from collections import Counter

import numpy as np

from primserve.graph.dims import Shape
from primserve.graph.graph import Graph
from primserve.graph.ops.layout import (
    StaticReshape,
    StaticTranspose,
    reshape,
    transpose,
    with_size,
)
from primserve.graph.tensor import Tensor, apply

# Exporters put at most a few views in a row. A limit keeps the pass linear for any graph.
_MOST_VIEWS = 4


def _long_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if size != 1]


def _unviewed(view: Tensor, operand: Tensor) -> Tensor | None:
    """An operand of the view as one of the view's input, if that takes no copy."""
    (x,) = view.inputs
    operand = reshape(operand, (1,) * (view.rank - operand.rank) + operand.shape)
    if isinstance(view.op, StaticTranspose):
        return transpose(operand, np.argsort(view.op.order).tolist())
    shape: Shape = (1,) * x.rank
    for axis in _long_axes(operand):
        found = view.op.follow(view, axis)
        if not found or found[0] is None or operand.shape[axis] != view.shape[axis]:
            return None
        shape = with_size(shape, found[0], view.shape[axis])
    return reshape(operand, shape)


def _sunk(tensor: Tensor, position: int, uses: Counter[Tensor]) -> Tensor | None:
    inputs, views = list(tensor.inputs), list[Tensor]()
    if inputs[position].shape != tensor.shape:
        return None
    # A tensor that this pass has made is read once, but not yet counted.
    while isinstance((x := inputs[position]).op, StaticReshape | StaticTranspose):
        if uses[x] > 1 or len(views) == _MOST_VIEWS:
            return None
        moved = [x.inputs[0] if each is x else _unviewed(x, each) for each in inputs]
        if None in moved:
            return None
        inputs, views = [*filter(None, moved)], [x, *views]
    if not views or uses[x] > 1 or x.op.post_op_axis(x) is None:
        return None
    y = apply(tensor.op, *inputs)
    y.name = tensor.name
    for view in views:
        y = apply(view.op, y)
    return y


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    if tensor.dtype != "f32" or tensor.op.as_post_op() is None:
        return None
    found = (_sunk(tensor, position, uses) for position in range(len(tensor.inputs)))
    return next(filter(None, found), None)


def sink_views(graph: Graph) -> None:
    graph.rewrite(_rule)
