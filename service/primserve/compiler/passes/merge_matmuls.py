"""Merges matmuls that share an input, such as those of queries, keys and values, into one."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import accumulate, pairwise

import numpy as np

from primserve.compiler.passes.arrange_quantization import has_unit_scales
from primserve.graph import dims
from primserve.graph.graph import Graph, name_results
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import Broadcast, Concat, transpose
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.quantization import DEQUANTIZER
from primserve.graph.ops.stored_weights import stored_weights
from primserve.graph.tensor import Tensor, apply, constant


def _stored(weights: Tensor) -> tuple[Tensor, ...]:
    """Returns quantised weights with their parameters, if they can merge, or else the weights."""
    if stored := stored_weights(weights):
        return stored.inputs
    is_scaled = weights.op == DEQUANTIZER and len(weights.inputs) == 2
    return weights.inputs if is_scaled and weights.inputs[1].shape[:1] in ((), (1,)) else (weights,)


def _side_by_side(all_weights: list[Tensor]) -> Tensor:
    values, *scales = zip(*map(_stored, all_weights), strict=True)
    if stored := stored_weights(all_weights[0]):
        return transpose(
            apply(stored.op, *(apply(Concat(0), *e) for e in (values, *scales))), (1, 0)
        )
    joined = apply(Concat(1), *values)
    if not scales:
        return joined
    rows = (
        apply(Broadcast((1, t.shape[1])), each) for t, each in zip(values, *scales, strict=True)
    )
    return apply(DEQUANTIZER, joined, apply(Concat(1), *rows))


def _merged(layers: list[Tensor]) -> list[Tensor]:
    widths = dims.static(layer.shape[-1] for layer in layers)
    biases = [
        layer.inputs[2] if len(layer.inputs) > 2 else constant(np.zeros(width), "f32")
        for layer, width in zip(layers, widths, strict=True)
    ]
    weights = _side_by_side([layer.inputs[1] for layer in layers])
    bias = [apply(Concat(0), *biases)] if any(len(layer.inputs) > 2 for layer in layers) else []
    whole = apply(MatMul(), layers[0].inputs[0], weights, *bias)
    name_results(layers[0].name, whole)
    return [apply(Slice(-1, *bounds), whole) for bounds in pairwise(accumulate(widths, initial=0))]


def merge_matmuls(graph: Graph) -> None:
    tensors, uses = graph.tensors(), graph.uses()
    # A matmul that can take its consumer as a post-op gains more from that than from merging.
    post_op_targets = {
        source for tensor in tensors if tensor.op.as_post_op() for source in tensor.inputs
    }
    siblings: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor.op, MatMul) and tensor not in post_op_targets:
            x, weights, *bias = tensor.inputs
            stored, (values, *scales) = stored_weights(weights), _stored(weights)
            # Skip weights that layers share, because each merge would store another copy.
            if (
                weights.rank == 2
                and uses[weights] == uses[stored or weights] == uses[values] == 1
                and all(each.is_constant for each in (values, *scales, *bias))
                and not has_unit_scales(tensor)
            ):
                types = tuple(each.dtype for each in (values, *scales))
                siblings[x, types, stored and stored.op].append(tensor)
    groups = {layer: layers for layers in siblings.values() if len(layers) > 1 for layer in layers}
    parts: dict[Tensor, Tensor] = {}

    def rule(tensor: Tensor, uses: object) -> Tensor | None:
        if tensor in groups and tensor not in parts:
            parts.update(zip(groups[tensor], _merged(groups[tensor]), strict=True))
        return parts.get(tensor)

    graph.rewrite(rule)
