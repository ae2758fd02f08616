"""Converters for the int8 operators that quantising an optimised model leaves."""

from primserve.formats.onnx.heads import split_last
from primserve.formats.onnx.maths import add
from primserve.formats.onnx.microsoft.attention import self_attention
from primserve.formats.onnx.microsoft.domain import microsoft
from primserve.formats.onnx.microsoft.norms import embed_layer_norm
from primserve.formats.onnx.node import CONVERTERS, Node
from primserve.formats.onnx.quantized import dequantized, operand, requantized
from primserve.graph import dims
from primserve.graph.ops.binary import Select
from primserve.graph.ops.layout import move_axis, reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.quantization import DEQUANTIZER, QuantizeByRange
from primserve.graph.ops.reduction import ReduceMean
from primserve.graph.ops.softmax import SoftMax
from primserve.graph.tensor import Tensor, apply, apply_all


def _folded(x: Tensor) -> Tensor:
    """A dequantised constant as f32 values, for an op that has no int8 form."""
    return DEQUANTIZER.decomposed(*x.inputs) if x.op == DEQUANTIZER else x


def _linear(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    y = apply(MatMul(), x, weights)
    return add(y, bias) if bias else y


@microsoft("DynamicQuantizeMatMul")
def _dynamic_matmul(node: Node) -> Tensor:
    x, scale, zero = apply_all(QuantizeByRange(0), node[0])
    return _linear(dequantized(x, scale, zero), operand(node, 1, -1), node.optional(4))


@microsoft("MatMulIntegerToFloat")
def _integer_matmul(node: Node) -> Tensor:
    own, theirs = node[2], node[3]
    # The fusion that writes this operator does not know which of two factors is whose.
    if own.rank == 1 and own.size != 1 and theirs.size == 1:
        own, theirs = theirs, own
    x = dequantized(node[0], own, node.optional(4), -1)
    return _linear(x, dequantized(node[1], theirs, node.optional(5), -1), node.optional(6))


@microsoft("QAttention")
def _attention(node: Node) -> list[Tensor]:
    x = dequantized(node[0], node[3], node.optional(6))
    weights = dequantized(node.ranked(1, 2, 2), node[4], node.optional(7), -1)
    size = weights.shape[1] // 3
    node.check.equal("the columns of the weights", weights.shape[1], 3 * size)
    qkv = split_last(_linear(x, weights, node[2]), size, size, size)
    return self_attention(node, qkv, node.optional(5), node.optional(8), None)


@microsoft("QEmbedLayerNormalization")
def _embed_layer_norm(node: Node) -> list[Tensor]:
    """Inputs 2 to 6 have their scales from input 8 on, and their zero points from 13."""
    *tables, gamma, beta = (
        node.optional(i) and dequantized(node[i], node[i + 6], node.optional(i + 11))
        for i in range(2, 7)
    )
    affine = [each and _folded(each) for each in (gamma, beta)]
    inputs = [node[0], node.optional(1), *tables, *affine, node.optional(7)]
    return embed_layer_norm(node.with_inputs(inputs))[:2]


@microsoft("DynamicQuantizeLSTM")
def _lstm(node: Node) -> list[Tensor]:
    """Only the weights are rounded: activations stay f32, where ONNX Runtime rounds them too."""
    weights = []
    for index, first in ((1, 8), (2, 10)):
        stored = node.ranked(index, 3, 3)
        # There is a scale for each direction, or for each direction and gate's channel.
        scale, zero = (reshape(node[i], (stored.shape[0], 1, -1)) for i in (first, first + 1))
        weights.append(move_axis(_folded(dequantized(stored, scale, zero)), 1, 2))
    plain = node.with_inputs([node[0], *weights, *map(node.optional, range(3, 8))])
    results = CONVERTERS["LSTM"](plain)
    assert not isinstance(results, Tensor)
    plain.refuse_unread()
    return [*results]


@microsoft("QLinearSoftmax")
def _softmax(node: Node) -> Tensor:
    x = operand(node, 0)
    axis = node.check.axis(node.attribute("axis", -1), x.rank)
    # `opset` is that of the Softmax that it replaced. Before 13, the later axes were included.
    is_flat = node.attribute("opset", 13) < 13
    rows = reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:]))) if is_flat else x
    return requantized(node, reshape(apply(SoftMax(axis), rows), x.shape), 3)


@microsoft("QLinearWhere")
def _where(node: Node) -> Tensor:
    return requantized(node, apply(Select(), node[0], operand(node, 1), operand(node, 4)), 7)


@microsoft("QLinearReduceMean")
def _mean(node: Node) -> Tensor:
    axes = node.axes(node.attribute("axes", ()) or range(node[0].rank), node[0].rank)
    mean = ReduceMean(tuple(axes), keep_dims=node.flag("keepdims", 1))
    return requantized(node, apply(mean, operand(node, 0)), 3)


microsoft("QLinearConv")(lambda node: CONVERTERS["QLinearConv"](node))
