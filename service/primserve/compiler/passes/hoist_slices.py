"""Where only a slice of a tensor is read, such as the first token, computes only that slice."""

from collections import Counter

from primserve.compiler.passes.demand import Demand, InputDemands, demands, passed_on
from primserve.graph.graph import Graph, name_results
from primserve.graph.ops.indexing import Slice
from primserve.graph.tensor import Tensor, apply


def _single_ranges(tensor: Tensor, demand: Demand | None) -> InputDemands:
    return passed_on(tensor, demand if demand and len(demand.reasons) == 1 else None)


def hoist_slices(graph: Graph) -> None:
    needed = demands(graph, _single_ranges)
    narrow: dict[Tensor, Tensor] = {}

    def rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
        op, demand = tensor.op, needed.get(tensor)
        if (
            isinstance(op, Slice)
            and tensor.inputs[0] in narrow
            and needed[tensor.inputs[0]].axis == op.axis
        ):
            return apply(Slice(op.axis, step=op.step), narrow[tensor.inputs[0]])
        if (
            not demand
            or len(demand.reasons) != 1
            or (axes := op.follow(tensor, demand.axis)) is None
        ):
            return None
        (part,) = demand.reasons
        assert isinstance(part, range)
        inputs = [
            source
            if axis is None
            else narrow.get(source) or apply(Slice(axis, part.start, part.stop), source)
            for source, axis in zip(tensor.inputs, axes, strict=True)
        ]
        narrow[tensor] = apply(op.resized(demand.axis, len(part)), *inputs)
        name_results(tensor.name, narrow[tensor])
        return None

    graph.rewrite(rule)
