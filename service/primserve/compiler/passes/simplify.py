"""Computes nothing twice, and reshapes nothing twice."""

from collections import Counter
from collections.abc import Hashable

from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.ops.layout import StaticReshape, reshape
from primserve.graph.tensor import Input, Tensor

# Exporters repeat scalars and short lists. Comparing weights would mean reading them.
_LONGEST_COMPARED = 16


def _identity(tensor: Tensor) -> Hashable:
    if tensor.is_constant and dims.estimate(tensor.size) <= _LONGEST_COMPARED:
        return tensor.dtype, tensor.shape, tensor.value.tobytes()
    return tensor if isinstance(tensor.op, Input) else (tensor.op, tensor.inputs)


def simplify(graph: Graph) -> None:
    seen: dict[Hashable, Tensor] = {}

    def rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor:
        if isinstance(tensor.op, StaticReshape) and isinstance(tensor.inputs[0].op, StaticReshape):
            tensor = reshape(tensor.inputs[0].inputs[0], tensor.shape)
        return seen.setdefault(_identity(tensor), tensor)

    graph.rewrite(rule)
