"""Liveness analysis: finds which indices of each tensor can affect an output."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from primserve.graph.graph import Graph
from primserve.graph.ops.indexing import Slice
from primserve.graph.tensor import Tensor

# Either a fixed range of indices, or an attention mask that stands for its unmasked keys.
IndexSet = range | Tensor


class Liveness(NamedTuple):
    """Along `axis`, only the indices in the union of `index_sets` are needed."""

    axis: int
    index_sets: frozenset[IndexSet]


# One entry for each input of an op. None means that the whole input is needed.
InputLiveness = list[Liveness | None]


def propagate(tensor: Tensor, live: Liveness | None) -> InputLiveness:
    """Derives the liveness of an op's inputs from that of its result."""
    op = tensor.op
    axes = op.follow(tensor, live.axis) if live else None
    if live and axes is not None:
        return [None if axis is None else Liveness(axis, live.index_sets) for axis in axes]
    if isinstance(op, Slice) and isinstance(op.start, int) and isinstance(op.stop, int):
        return [Liveness(op.axis, frozenset([range(op.start, op.stop)]))]
    return [None] * len(tensor.inputs)


def find_liveness(
    graph: Graph,
    rule: Callable[[Tensor, Liveness | None], InputLiveness] = propagate,
    of_outputs: Mapping[Tensor, Liveness] | None = None,
) -> dict[Tensor, Liveness]:
    """Returns the liveness of each tensor that is needed only in part."""
    found = {tensor: (of_outputs or {}).get(tensor) for tensor in graph.roots}
    for tensor in reversed(graph.tensors()):
        for source, live in zip(tensor.inputs, rule(tensor, found[tensor]), strict=True):
            earlier = found.get(source, live)
            found[source] = None
            if live and earlier and live.axis == earlier.axis:
                found[source] = Liveness(live.axis, live.index_sets | earlier.index_sets)
    return {tensor: live for tensor, live in found.items() if live}
