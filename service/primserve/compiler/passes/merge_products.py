"""Makes one product of those that share an input, such as queries, keys and values."""

from collections import defaultdict
from itertools import accumulate, pairwise

import numpy as np

from primserve.graph import dims
from primserve.graph.graph import Graph, name_results
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import Concat
from primserve.graph.ops.matmul import MatMul
from primserve.graph.tensor import Tensor, apply, constant


def _merged(layers: list[Tensor]) -> list[Tensor]:
    widths = dims.static(layer.shape[-1] for layer in layers)
    biases = [
        layer.inputs[2] if len(layer.inputs) > 2 else constant(np.zeros(width), "f32")
        for layer, width in zip(layers, widths, strict=True)
    ]
    weights = apply(Concat(1), *(layer.inputs[1] for layer in layers))
    whole = apply(MatMul(), layers[0].inputs[0], weights, apply(Concat(0), *biases))
    name_results(layers[0].name, whole)
    return [apply(Slice(-1, *bounds), whole) for bounds in pairwise(accumulate(widths, initial=0))]


def merge_products(graph: Graph) -> None:
    tensors, uses = graph.tensors(), graph.uses()
    # A product whose reader could ride on it gains more from that.
    carriers = {source for tensor in tensors if tensor.op.as_post_op() for source in tensor.inputs}
    siblings: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor.op, MatMul) and tensor not in carriers:
            x, weights, *bias = tensor.inputs
            # Weights that layers share would be stored once for each merge.
            if (
                weights.rank == 2
                and uses[weights] == 1
                and all(each.is_constant for each in (weights, *bias))
            ):
                siblings[x].append(tensor)
    groups = {layer: layers for layers in siblings.values() if len(layers) > 1 for layer in layers}
    parts: dict[Tensor, Tensor] = {}

    def rule(tensor: Tensor, uses: object) -> Tensor | None:
        if tensor in groups and tensor not in parts:
            parts.update(zip(groups[tensor], _merged(groups[tensor]), strict=True))
        return parts.get(tensor)

    graph.rewrite(rule)
