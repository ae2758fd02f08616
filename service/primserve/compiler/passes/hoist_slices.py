"""Computes only the slice of a tensor that is read, such as a classifier's first token."""

from collections import Counter

from primserve.compiler.passes.liveness import InputLiveness, Liveness, find_liveness, propagate
from primserve.graph.graph import Graph, name_results
from primserve.graph.ops.host import SizingOp, base_op
from primserve.graph.ops.indexing import Slice
from primserve.graph.tensor import Tensor, apply


def _can_narrow(tensor: Tensor, live: Liveness | None) -> bool:
    """A second copy of an op that makes free dimensions would give them other values."""
    return bool(live and len(live.index_sets) == 1 and not isinstance(base_op(tensor), SizingOp))


def _single_ranges(tensor: Tensor, live: Liveness | None) -> InputLiveness:
    return propagate(tensor, live if _can_narrow(tensor, live) else None)


def hoist_slices(graph: Graph) -> None:
    needed = find_liveness(graph, _single_ranges)
    narrow: dict[Tensor, Tensor] = {}

    def rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
        op, live = tensor.op, needed.get(tensor)
        if (
            isinstance(op, Slice)
            and tensor.inputs[0] in narrow
            and needed[tensor.inputs[0]].axis == op.axis
        ):
            return apply(Slice(op.axis, step=op.step), narrow[tensor.inputs[0]])
        if not live or not _can_narrow(tensor, live):
            return None
        if (axes := op.follow(tensor, live.axis)) is None:
            return None
        (part,) = live.index_sets
        assert isinstance(part, range)
        inputs = [
            source
            if axis is None
            else narrow.get(source) or apply(Slice(axis, part.start, part.stop), source)
            for source, axis in zip(tensor.inputs, axes, strict=True)
        ]
        narrow[tensor] = apply(op.resized(live.axis, len(part)), *inputs)
        name_results(tensor.name, narrow[tensor])
        return None

    graph.rewrite(rule)
