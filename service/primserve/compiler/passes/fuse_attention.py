"""Finds attention, in the forms that old and new exporters write."""

from collections import Counter

from primserve.compiler.passes.patterns import matches, scaled
from primserve.graph.graph import Graph
from primserve.graph.ops.attention import Attention
from primserve.graph.ops.binary import Add, Select
from primserve.graph.ops.layout import Broadcast, StaticReshape, move_axis, reshape, with_extent
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.normalization import SoftMax
from primserve.graph.tensor import Tensor, apply, constant

# In f32, adding any real score to a number as low as this leaves the number as it is.
MASKED = -1e30


def _unrepeated(tensor: Tensor) -> Tensor:
    return tensor.inputs[0] if isinstance(tensor.op, Broadcast) else tensor


def _split_masks(
    scores: Tensor, uses: Counter[Tensor]
) -> tuple[float, Tensor, list[Tensor]] | None:
    """Writes the scores as a number times a product, plus masks."""
    masks: list[Tensor] = []
    # A position bias, a causal mask and a padding mask make three.
    for _ in range(4):
        scale, product = scaled(scores)
        if isinstance(product.op, MatMul) and len(product.inputs) == 2 and uses[product] == 1:
            return scale, product, masks
        if isinstance(scores.op, Add):
            inner, mask = sorted(scores.inputs, key=_leads_to_product, reverse=True)
        elif isinstance(scores.op, Select):
            condition, *choices = scores.inputs
            fills = [each for each in choices if (each.scalar or 0) <= MASKED]
            if len(fills) != 1:
                return None
            (inner,) = (each for each in choices if each not in fills)
            additive = [each if each in fills else constant(0, "f32") for each in choices]
            mask = apply(Select(), _unrepeated(condition), *additive)
        else:
            return None
        if inner.shape != scores.shape:
            return None
        scores, masks = inner, [*masks, _unrepeated(mask)]
    return None


def _leads_to_product(tensor: Tensor, depth: int = 3) -> bool:
    tensor = scaled(tensor)[1]
    if depth and isinstance(tensor.op, Add | Select):
        return any(_leads_to_product(each, depth - 1) for each in tensor.inputs)
    return isinstance(tensor.op, MatMul)


def _unscaled(tensor: Tensor) -> tuple[float, Tensor]:
    """Like `scaled`, but also for a model that scales before it splits its heads."""
    scale, tensor = scaled(tensor)
    if isinstance(tensor.op, StaticReshape):
        inner_scale, inner = scaled(tensor.inputs[0])
        return scale * inner_scale, reshape(inner, tensor.shape) if inner_scale != 1 else tensor
    return scale, tensor


def _with_heads(tensor: Tensor) -> Tensor:
    return reshape(tensor, (1,) * (4 - tensor.rank) + tensor.shape)


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    found = next(matches(tensor, (MatMul, (SoftMax, "scores"), "values")), None)
    if not found or tensor.rank > 4:
        return None
    weights, values = tensor.inputs
    assert isinstance(weights.op, SoftMax)
    parts = _split_masks(found["scores"], uses)
    if not parts or weights.op.axis != weights.rank - 1 or uses[weights] != 1:
        return None
    scale, product, masks = parts
    (query_scale, queries), (key_scale, keys) = map(_unscaled, product.inputs)
    if not queries.shape[:-2] == keys.shape[:-2] == values.shape[:-2] == tensor.shape[:-2]:
        return None
    inputs = [queries, move_axis(keys, -1, -2), values]
    if masks:
        mask = _with_heads(masks[0])
        for more in masks[1:]:
            mask = apply(Add(), mask, more)
        if mask.shape[3] not in (1, keys.shape[-1]):
            return None
        inputs.append(apply(Broadcast(with_extent(mask.shape, 3, keys.shape[-1])), mask))
    op = Attention(scale * query_scale * key_scale, weights.op.algorithm())
    return reshape(apply(op, *map(_with_heads, inputs)), tensor.shape)


def fuse_attention(graph: Graph) -> None:
    graph.rewrite(_rule)
