"""Stores weights as bf16. Unlike the other passes it changes results, so a caller has to ask."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial

from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.ops.cast import TypeCast, widened
from primserve.graph.ops.convolution import Convolution
from primserve.graph.ops.fused import unwrapped
from primserve.graph.ops.indexing import Gather
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.stored_weights import Embedding
from primserve.graph.tensor import SMALL, Tensor, apply


def _are_weights(tensor: Tensor) -> bool:
    return tensor.is_constant and tensor.dtype == "f32"


def narrow_weights(graph: Graph) -> None:
    narrowed = cache(partial(apply, TypeCast("bf16")))

    def rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
        op = unwrapped(tensor.op)
        # A small table may hold positions or other exact values.
        if isinstance(op, Gather) and _are_weights(table := tensor.inputs[0]):
            is_large = dims.estimate(table.size) > SMALL
            return widened(apply(op, narrowed(table), tensor.inputs[1])) if is_large else None
        if not isinstance(op, MatMul | Convolution | Embedding) or not _are_weights(
            tensor.inputs[1]
        ):
            return None
        x, weights, *rest = tensor.inputs
        if isinstance(op, Convolution) and not op.reads_bf16(weights):
            return None
        return replace(tensor, inputs=(x, narrowed(weights), *rest))

    graph.rewrite(rule)
