"""Finds attention, in the forms that old and new exporters write."""

from collections import Counter
from itertools import permutations
from typing import NamedTuple

from primserve.compiler.passes.patterns import matches, scaled
from primserve.graph import dims
from primserve.graph.dims import Shape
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


def _before_regrouping(tensor: Tensor) -> Tensor:
    """Undoes a reshape of the leading axes, such as one that merges the heads into the batch."""
    regroups = isinstance(tensor.op, StaticReshape) and tensor.rank >= 2
    same_matrices = regroups and tensor.inputs[0].shape[-2:] == tensor.shape[-2:]
    return _before_regrouping(tensor.inputs[0]) if same_matrices else tensor


class _Mask(NamedTuple):
    """A tensor that broadcasts to scores whose axes before the last two are `batch`."""

    tensor: Tensor
    batch: Shape

    def regrouped(self, batch: Shape) -> Tensor:
        """The same mask, for the scores with their leading axes reshaped to `batch`."""
        if batch == self.batch:
            return self.tensor
        shape = (1,) * (len(self.batch) + 2 - self.tensor.rank) + self.tensor.shape
        if all(size == 1 for size in shape[:-2]):
            return reshape(self.tensor, shape[-2:])
        if batch[-len(self.batch) :] == self.batch:
            return self.tensor
        # A mask that is the same for all heads need not be repeated for each.
        keeps_heads = batch[-1:] == self.batch[-1:]
        old, new = (
            (*each[:-1], shape[-3]) if keeps_heads else each for each in (self.batch, batch)
        )
        repeated = apply(Broadcast((*old, *shape[-2:])), self.tensor)
        return reshape(repeated, (*new, *shape[-2:]))


class _Scores(NamedTuple):
    """scale * matmul + mask. If it `selects`, the masked scores are replaced and not added to."""

    scale: float
    matmul: Tensor
    mask: _Mask | None = None
    selects: bool = False


def _split(scores: Tensor, uses: Counter[Tensor], masks_left: int = 3) -> _Scores | None:
    """A position bias, a causal mask and a padding mask make three."""
    scores = _before_regrouping(scores)
    scale, matmul = scaled(scores)
    matmul = _before_regrouping(matmul)
    if isinstance(matmul.op, MatMul) and len(matmul.inputs) == 2 and uses[matmul] == 1:
        return _Scores(scale, matmul)
    if not masks_left or not isinstance(scores.op, Add | Select):
        return None
    batch = scores.shape[:-2]
    for inner, other in permutations(scores.inputs[-2:]):
        found = _split(inner, uses, masks_left - 1) if inner.shape == scores.shape else None
        if not found:
            continue
        earlier = found.mask.regrouped(batch) if found.mask else None
        if isinstance(scores.op, Add):
            more = _unrepeated(other)
            return found._replace(
                mask=_Mask(apply(Add(), earlier, more) if earlier else more, batch)
            )
        if (other.scalar or 0) <= MASKED:
            condition, *choices = scores.inputs
            choices = [
                (earlier or constant(0, "f32")) if each is inner else each for each in choices
            ]
            mask = apply(Select(), _unrepeated(condition), *choices)
            return found._replace(mask=_Mask(mask, batch), selects=True)
    return None


def _unscaled(tensor: Tensor) -> tuple[float, Tensor]:
    """Like `scaled`, but also for a model that scales before it splits its heads."""
    scale, tensor = scaled(tensor)
    if isinstance(tensor.op, StaticReshape):
        inner_scale, inner = scaled(tensor.inputs[0])
        return scale * inner_scale, reshape(inner, tensor.shape) if inner_scale != 1 else tensor
    return scale, tensor


def _samples_and_heads(*batches: Shape) -> Shape:
    """Two leading axes for the op. The first batch that has its heads apart decides."""
    batch = next((each for each in batches if len(each) > 1), batches[0])
    return dims.product(batch[:-1]), dims.product(batch[-1:])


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
    if not isinstance(tensor.op, MatMul) or len(tensor.inputs) != 2:
        return None
    weights, values = _before_regrouping(tensor.inputs[0]), tensor.inputs[1]
    if not isinstance(weights.op, SoftMax) or weights.op.axis != weights.rank - 1:
        return None
    parts = _split(weights.inputs[0], uses)
    if not parts or uses[weights] != 1 or uses[tensor.inputs[0]] != 1:
        return None
    scale, matmul, mask, selects = parts
    (query_scale, queries), (key_scale, keys) = map(_unscaled, matmul.inputs)
    if not (
        queries.shape[:-2] == keys.shape[:-2]
        and dims.product(queries.shape[:-2]) == dims.product(tensor.shape[:-2])
        and tensor.inputs[0].shape[:-2] == values.shape[:-2]
    ):
        return None
    batch = _samples_and_heads(
        *([mask.batch] if mask else []), tensor.shape[:-2], _before_regrouping(queries).shape[:-2]
    )
    inputs = [queries, move_axis(keys, -1, -2), values]
    inputs = [reshape(each, (*batch, *each.shape[-2:])) for each in inputs]
    own_keys, own_values = map(_shared_heads, inputs[1:])
    if own_keys and own_values and own_keys.shape[1] == own_values.shape[1]:
        inputs[1:] = own_keys, own_values
    if mask:
        bias = mask.regrouped(batch)
        bias = reshape(bias, (1,) * (4 - bias.rank) + bias.shape)
        if bias.shape[3] not in (1, keys.shape[-1]):
            return None
        inputs.append(apply(Broadcast(with_size(bias.shape, 3, keys.shape[-1])), bias))
    scale *= query_scale * key_scale
    op = Attention(scale, weights.op.algorithm(), MASKED if selects else None)
    return reshape(apply(op, *inputs), tensor.shape)


def fuse_attention(graph: Graph) -> None:
    graph.rewrite(_rule)
