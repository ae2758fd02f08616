"""Eliminates common subexpressions, and collapses chains of reshapes."""

from collections import Counter
from collections.abc import Hashable

from primserve.compiler.passes.patterns import matches
from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.ops.indexing import Gather
from primserve.graph.ops.layout import Broadcast, StaticReshape, StaticTranspose, move_axis, reshape
from primserve.graph.tensor import Input, Tensor, apply

# Only constants this short are deduplicated. Exporters repeat scalars and short lists, and
# comparing weights would mean reading them.
_LONGEST_COMPARED = 16


def _identity(tensor: Tensor) -> Hashable:
    if tensor.is_constant and dims.estimate(tensor.size) <= _LONGEST_COMPARED:
        return tensor.dtype, tensor.shape, tensor.value.tobytes()
    return tensor if isinstance(tensor.op, Input) else (tensor.op, tensor.inputs)


def _without_detour(tensor: Tensor) -> Tensor:
    """Returns a shorter equivalent of a reshape, or the reshape itself."""
    (inner,) = tensor.inputs
    if isinstance(inner.op, StaticReshape):
        return reshape(inner.inputs[0], tensor.shape)
    # Exporters merge the leading axes just to swap the last two.
    swap = StaticTranspose((*range(inner.rank - 2), inner.rank - 1, inner.rank - 2))
    for found in matches(inner, (swap, (StaticReshape, "x"))):
        x = found["x"]
        if x.shape[-2:] == inner.inputs[0].shape[-2:]:
            return reshape(move_axis(x, -1, -2), tensor.shape)
    return tensor


def simplify(graph: Graph) -> None:
    seen: dict[Hashable, Tensor] = {}

    def rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor:
        if isinstance(tensor.op, StaticReshape):
            tensor = _without_detour(tensor)
        for found in matches(tensor, (Gather, "table", (Broadcast, "indices"))):
            # Each index is looked up once, and the result repeated.
            if found["table"].rank == 1:
                entries = apply(tensor.op, found["table"], found["indices"])
                tensor = apply(Broadcast(tensor.shape), entries)
        return seen.setdefault(_identity(tensor), tensor)

    graph.rewrite(rule)
