"""Lets matmuls and gathers read block-quantised and 16-bit weights as they are stored."""

from collections import Counter
from dataclasses import replace
from functools import cache

from primserve.compiler.passes.patterns import matches
from primserve.graph.graph import Graph
from primserve.graph.op import Op
from primserve.graph.ops.binary import Multiply
from primserve.graph.ops.eltwise import Swish
from primserve.graph.ops.fused import OnLiveRows, unwrapped
from primserve.graph.ops.ggml import GgmlMatMul
from primserve.graph.ops.indexing import Gather
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.stored_weights import StoredWeights, stored_weights
from primserve.graph.tensor import Tensor

_SWIGLU = (Multiply, (Swish, (GgmlMatMul, "x", "gate")), (GgmlMatMul, "x", "up"))


def _gated(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    """SwiGLU as one matmul, which saves a parallel region and a pass over its largest tensor."""
    for found in matches(tensor, _SWIGLU):
        activation, up = sorted(tensor.inputs, key=lambda each: isinstance(each.op, GgmlMatMul))
        (gate,), op = activation.inputs, up.op
        assert isinstance(op, GgmlMatMul)
        is_private = all(uses[t] == 1 for t in (activation, gate, up, found["gate"], found["up"]))
        if is_private and gate.op == op and not op.gated and gate.shape == up.shape:
            return op.gate(found["x"], found["gate"], found["up"])
    return None


def fuse_block_weights(graph: Graph) -> None:
    # Layers that share their weights must share the packed copy too.
    @cache
    def matmul_by(stored: Tensor) -> tuple[Op, Tensor]:
        assert isinstance(stored.op, StoredWeights)
        return stored.op.matmul(stored)

    def gathered(tensor: Tensor) -> Tensor | None:
        table, indices = tensor.inputs
        assert isinstance(tensor.op, Gather)
        if not isinstance(table.op, StoredWeights) or tensor.op.axis == table.rank - 1:
            return None
        return table.op.gathered(table, tensor.op, indices, lambda: matmul_by(table)[1])

    def rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
        if isinstance(tensor.op, Gather):
            return gathered(tensor)
        if not isinstance(unwrapped(tensor.op), MatMul):
            return None
        x, weights, *rest = tensor.inputs
        if not (stored := stored_weights(weights)):
            return None
        assert isinstance(stored.op, StoredWeights)
        op, packed = matmul_by(stored)
        x = stored.op.padded(reshape(x, (*x.shape[:-1], weights.shape[0])), stored)
        inputs = (x, packed, *rest)
        is_wrapped = isinstance(tensor.op, OnLiveRows)
        return replace(tensor, op=OnLiveRows(op) if is_wrapped else op, inputs=inputs)

    graph.rewrite(rule)
    graph.rewrite(_gated)
