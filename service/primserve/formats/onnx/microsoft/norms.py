"""Converters for normalisations, and for the sums and embeddings that are fused before them."""

from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.maths import add, equal, multiply
from primserve.formats.onnx.microsoft.domain import microsoft
from primserve.formats.onnx.node import Node, converts
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Pow, Square, Swish
from primserve.graph.ops.indexing import Gather, Slice
from primserve.graph.ops.layout import Broadcast, reshape
from primserve.graph.ops.normalization import GroupNorm, LayerNorm, RMSNorm
from primserve.graph.ops.reduction import ReduceMean, ReduceSum
from primserve.graph.tensor import Tensor, apply, apply_all, constant

_EPSILON = 1e-12


def _plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    for each in filter(None, terms):
        x = add(x, each)
    return x


def _inverse_root(x: Tensor, epsilon: float) -> Tensor:
    return apply(Pow(-0.5), add(x, epsilon))


def _rms_norm(x: Tensor, gamma: Tensor, axis: int, epsilon: float) -> list[Tensor]:
    """Returns the result, and the inverse of the root mean square."""
    power = apply(ReduceMean(tuple(range(axis, x.rank)), keep_dims=True), apply(Square(), x))
    return [multiply(apply(RMSNorm(axis, epsilon), x), gamma), _inverse_root(power, epsilon)]


# ONNX Runtime has this one in the standard domain.
@converts("SimplifiedLayerNormalization")
def _simplified_layer_norm(node: Node) -> list[Tensor]:
    axis = node.check.axis(node.attribute("axis", -1), node[0].rank)
    statistics = dtype_of(node.attribute("stash_type", 1))
    node.result_floats[:] = [node.input_type(1), statistics][: node.output_count]
    return _rms_norm(node[0], node[1], axis, node.attribute("epsilon", 1e-5))


def _skip_sum(node: Node, bias_index: int) -> Tensor:
    """The bias comes first, so that it folds into the matmul that made the input."""
    x = node.ranked(0, 2, 3)
    node.check.stretches(node[1].shape, x.shape)
    node.result_floats[1:3] = ["f32"] * len(node.result_floats[1:3])
    return reshape(_plus(x, node.optional(bias_index), node[1]), x.shape)


@microsoft("SkipLayerNormalization")
def _skip_layer_norm(node: Node) -> list[Tensor]:
    x, epsilon = _skip_sum(node, 4), node.attribute("epsilon", _EPSILON)
    y, *statistics = apply_all(LayerNorm(-1, False, True, epsilon), x)
    mean, variance = (reshape(each, (*each.shape, 1)) for each in statistics)
    return [
        _plus(multiply(y, node[2]), node.optional(3)),
        mean,
        _inverse_root(variance, epsilon),
        x,
    ]


@microsoft("SkipSimplifiedLayerNormalization")
def _skip_simplified_layer_norm(node: Node) -> list[Tensor]:
    x = _skip_sum(node, 3)
    y, inverse = _rms_norm(x, node[2], x.rank - 1, node.attribute("epsilon", _EPSILON))
    return [y, apply(Broadcast(inverse.shape), constant(0, "f32")), inverse, x]


@microsoft("EmbedLayerNormalization")
def embed_layer_norm(node: Node) -> list[Tensor]:
    """Returns the result, the number of tokens that each row's mask keeps, and the sum."""
    node.ignore("mask_index_type")  # it says only whether the second output is used
    ids = node.ranked(0, 2, 2)
    words, positions = apply(Gather(0), node.ranked(2, 2, 2), ids), node.ranked(3, 2, 2)
    if position_ids := node.optional(8):
        x = add(words, apply(Gather(0), positions, position_ids))
    else:
        x = add(words, apply(Slice(0, 0, ids.shape[1]), positions))
    if node.optional(1) or node.optional(4):
        x = add(x, apply(Gather(0), node.ranked(4, 2, 2), node[1]))
    x = reshape(x, words.shape)
    op = LayerNorm(keep_stats=False, epsilon=node.attribute("epsilon", _EPSILON))
    kept = apply(Broadcast(ids.shape[:1]), constant(0, "s32"))
    if node.optional(7):
        flags = apply(TypeCast("f32"), equal(node.ranked(7, 2, 2), 1))
        kept = apply(TypeCast("s32"), apply(ReduceSum((1,)), flags))
    return [apply(op, x, node[5], node[6]), kept, x]


def _group_norm(node: Node, x: Tensor) -> Tensor:
    groups, epsilon = node.attribute("groups", 0), node.attribute("epsilon", 1e-5)
    op = GroupNorm(groups, True, False, epsilon, "NXC" if node.flag("channels_last", 1) else "NCX")
    y = apply(op, x, node[1], node[2])
    return apply(Swish(), y) if node.flag("activation") else y


microsoft("GroupNorm")(lambda node: _group_norm(node, node.ranked(0, 4, 4)))


@microsoft("SkipGroupNorm")
def _skip_group_norm(node: Node) -> list[Tensor]:
    node.choice("channels_last", 1)
    x, skip = node.ranked(0, 4, 4), node[3]
    if skip.rank == 2:
        skip = reshape(skip, (skip.shape[0], 1, 1, skip.shape[1]))
    x = reshape(_plus(x, node.optional(4), skip), x.shape)
    return [_group_norm(node, x), x]
