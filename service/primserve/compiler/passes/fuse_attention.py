"""Finds attention, in the forms that old and new exporters write."""

from collections import Counter
from itertools import permutations
from typing import NamedTuple

from primserve.compiler.passes.patterns import matches, scaled
from primserve.graph.graph import Graph
from primserve.graph.ops.attention import Attention
from primserve.graph.ops.binary import Add, Select
from primserve.graph.ops.layout import Broadcast, StaticReshape, move_axis, reshape, with_size
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.softmax import SoftMax
from primserve.graph.tensor import Tensor, apply, constant

# In f32, adding any real score to a number as low as this leaves the number as it is.
MASKED = -1e30


def _unrepeated(tensor: Tensor) -> Tensor:
    return tensor.inputs[0] if isinstance(tensor.op, Broadcast) else tensor


class _Scores(NamedTuple):
    """scale * matmul + mask. If it `selects`, the masked scores are replaced and not added to."""

    scale: float
    matmul: Tensor
    mask: Tensor | None = None
    selects: bool = False


def _split(scores: Tensor, uses: Counter[Tensor], masks_left: int = 3) -> _Scores | None:
    """A position bias, a causal mask and a padding mask make three."""
    scale, matmul = scaled(scores)
    if isinstance(matmul.op, MatMul) and len(matmul.inputs) == 2 and uses[matmul] == 1:
        return _Scores(scale, matmul)
    if not masks_left or not isinstance(scores.op, Add | Select):
        return None
    for inner, other in permutations(scores.inputs[-2:]):
        found = _split(inner, uses, masks_left - 1) if inner.shape == scores.shape else None
        if found and isinstance(scores.op, Add):
            more = _unrepeated(other)
            return found._replace(mask=apply(Add(), found.mask, more) if found.mask else more)
        if found and (other.scalar or 0) <= MASKED:
            condition, *choices = scores.inputs
            kept = found.mask or constant(0, "f32")
            choices = [kept if each is inner else each for each in choices]
            mask = apply(Select(), _unrepeated(condition), *choices)
            return found._replace(mask=mask, selects=True)
    return None


def _unscaled(tensor: Tensor) -> tuple[float, Tensor]:
    """Like `scaled`, but also for a model that scales before it splits its heads."""
    scale, tensor = scaled(tensor)
    if isinstance(tensor.op, StaticReshape):
        inner_scale, inner = scaled(tensor.inputs[0])
        return scale * inner_scale, reshape(inner, tensor.shape) if inner_scale != 1 else tensor
    return scale, tensor


def _with_heads(tensor: Tensor) -> Tensor:
    return reshape(tensor, (1,) * (4 - tensor.rank) + tensor.shape)


def _shared_heads(tensor: Tensor) -> Tensor | None:
    """The heads of keys or values that were repeated, each for a group of query heads."""
    for found in matches(tensor, (StaticReshape, (Broadcast, "heads"))):
        heads, repeated = found["heads"], tensor.inputs[0]
        if tensor.rank == 4 and heads.rank == 5:
            batch, _, *rest = tensor.shape
            shape = (batch, heads.shape[1], *rest)
            if heads.shape == with_size(repeated.shape, 2, 1) == (*shape[:2], 1, *rest):
                return reshape(heads, shape)
    return None


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    found = next(matches(tensor, (MatMul, (SoftMax, "scores"), "values")), None)
    if not found or tensor.rank > 4:
        return None
    weights, values = tensor.inputs
    assert isinstance(weights.op, SoftMax)
    parts = _split(found["scores"], uses)
    if not parts or weights.op.axis != weights.rank - 1 or uses[weights] != 1:
        return None
    scale, matmul, mask, selects = parts
    (query_scale, queries), (key_scale, keys) = map(_unscaled, matmul.inputs)
    if not queries.shape[:-2] == keys.shape[:-2] == values.shape[:-2] == tensor.shape[:-2]:
        return None
    inputs = [queries, move_axis(keys, -1, -2), values]
    own_keys, own_values = map(_shared_heads, inputs[1:])
    if own_keys and own_values and own_keys.shape[1] == own_values.shape[1]:
        inputs[1:] = own_keys, own_values
    if mask:
        mask = _with_heads(mask)
        if mask.shape[3] not in (1, keys.shape[-1]):
            return None
        inputs.append(apply(Broadcast(with_size(mask.shape, 3, keys.shape[-1])), mask))
    scale *= query_scale * key_scale
    op = Attention(scale, weights.op.algorithm(), MASKED if selects else None)
    return reshape(apply(op, *map(_with_heads, inputs)), tensor.shape)


def fuse_attention(graph: Graph) -> None:
    graph.rewrite(_rule)
