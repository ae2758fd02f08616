"""Works out which parts of each tensor can reach an output."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from primserve.graph.graph import Graph
from primserve.graph.ops.indexing import Slice
from primserve.graph.tensor import Tensor

# A fixed stretch of indices, or an attention mask, which stands for the keys that it lets through.
Reason = range | Tensor


class Demand(NamedTuple):
    """Along `axis`, only the indices that one of the reasons names are needed."""

    axis: int
    reasons: frozenset[Reason]


# For each input of an op; None is the whole tensor.
InputDemands = list[Demand | None]


def passed_on(tensor: Tensor, demand: Demand | None) -> InputDemands:
    """What an op needs of its inputs, given what is needed of it."""
    op = tensor.op
    axes = op.follow(tensor, demand.axis) if demand else None
    if demand and axes is not None:
        return [None if axis is None else Demand(axis, demand.reasons) for axis in axes]
    if isinstance(op, Slice) and isinstance(op.start, int) and isinstance(op.stop, int):
        return [Demand(op.axis, frozenset([range(op.start, op.stop)]))]
    return [None] * len(tensor.inputs)


def demands(
    graph: Graph,
    rule: Callable[[Tensor, Demand | None], InputDemands] = passed_on,
    of_outputs: Mapping[Tensor, Demand] | None = None,
) -> dict[Tensor, Demand]:
    """The tensors that are needed only in part."""
    found = {tensor: (of_outputs or {}).get(tensor) for tensor in graph.outputs.values()}
    for tensor in reversed(graph.tensors()):
        for source, demand in zip(tensor.inputs, rule(tensor, found[tensor]), strict=True):
            earlier = found.get(source, demand)
            found[source] = None
            if demand and earlier and demand.axis == earlier.axis:
                found[source] = Demand(demand.axis, demand.reasons | earlier.reasons)
    return {tensor: demand for tensor, demand in found.items() if demand}
