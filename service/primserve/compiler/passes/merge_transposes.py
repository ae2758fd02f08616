"""Merges two transposes that have a reshape between them, so that their data is copied once.

Models cut images into patches and windows that way.
"""

from collections import Counter
from itertools import chain

from primserve.graph.dims import Dim, Shape
from primserve.graph.graph import Graph
from primserve.graph.ops.layout import StaticReshape, StaticTranspose, reshape, transpose
from primserve.graph.tensor import Tensor
from primserve.native import MAX_RANK

# For each axis of a shape, the numbers of the finer axes that it consists of.
Groups = list[list[int]]


def _refined(*shapes: Shape) -> tuple[list[Dim], Groups, Groups] | None:
    """The coarsest axes that two shapes of one size can both be merged from."""
    fine: list[Dim] = []
    groups = [[list[int]() for _ in shape] for shape in shapes]
    left = [[(axis, size) for axis, size in enumerate(s) if size != 1] for s in shapes]
    while all(left):
        sizes = [each[-1][1] for each in left]
        divisors = (d for d in sizes if d != 0 and all(size // d * d == size for size in sizes))
        if (common := next(divisors, None)) is None:
            return None
        for own, axes in zip(left, groups, strict=True):
            axis, size = own.pop()
            axes[axis].insert(0, len(fine))
            own += [(axis, size // common)] * (size != common)
        fine.append(common)
    return None if any(left) or len(fine) > MAX_RANK else (fine, groups[0], groups[1])


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    if not isinstance(last := tensor.op, StaticTranspose):
        return None
    (between,) = tensor.inputs
    if not isinstance(between.op, StaticReshape) or uses[between] > 1:
        return None
    (earlier,) = between.inputs
    if not isinstance(first := earlier.op, StaticTranspose) or uses[earlier] > 1:
        return None
    if (found := _refined(earlier.shape, between.shape)) is None:
        return None
    fine, before, after = found
    # A reshape that only splits axes copies nothing.
    if all(len(group) < 2 for group in after):
        return None
    source = [*chain(*(before[first.order.index(axis)] for axis in range(earlier.rank)))]
    target = chain(*(after[axis] for axis in last.order))
    (x,) = earlier.inputs
    x = x.inputs[0] if isinstance(x.op, StaticReshape) and uses[x] <= 1 else x
    split = reshape(x, (fine[each] for each in source))
    return reshape(transpose(split, map(source.index, target)), tensor.shape)


def _with_one_reshape(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    if isinstance(tensor.op, StaticReshape) and isinstance(tensor.inputs[0].op, StaticReshape):
        (inner,) = tensor.inputs
        return reshape(inner.inputs[0], tensor.shape) if uses[inner] <= 1 else None
    return _rule(tensor, uses)


def merge_transposes(graph: Graph) -> None:
    graph.rewrite(_with_one_reshape)
