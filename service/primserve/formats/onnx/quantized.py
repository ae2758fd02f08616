"""Converters for quantised operators. Each becomes Dequantize, a float operator and Quantize."""

from collections.abc import Callable
from functools import partial, reduce

from primserve.errors import UnsupportedError
from primserve.formats.onnx.blocks import dequantized_blocks
from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.maths import add, clip, divide, multiply, subtract
from primserve.formats.onnx.node import CONVERTERS, Node, converts
from primserve.formats.onnx.small_types import integer_range, narrowed, widened
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.op import TensorType
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Round
from primserve.graph.ops.indexing import Gather, Range
from primserve.graph.ops.layout import move_axis, reshape, with_size
from primserve.graph.ops.quantization import (
    INT8_TYPES,
    DynamicDequantize,
    DynamicQuantize,
    QuantizeByRange,
    as_f32,
)
from primserve.graph.tensor import Tensor, apply, apply_all, constant
from primserve.native import FLOATS, SMALL_TYPES

_MICROSOFT = "com.microsoft."


def _parameters(x: Tensor, scale: Tensor | None, zero: Tensor | None, axis: int) -> list[Tensor]:
    """Shapes a scale and a zero point to broadcast to x. A vector runs along `axis`."""
    found = []
    for each in filter(None, (scale or constant(1, "f32"), zero)):
        is_vector = each.rank == 1 and each.size != 1 and x.rank != 1
        trailing = x.rank - 1 - Checks().axis(axis, x.rank) if is_vector else 0
        found.append(reshape(each, () if each.size == 1 else each.shape + (1,) * trailing))
    return found


def dequantized(x: Tensor, scale: Tensor | None, zero: Tensor | None, axis: int = 1) -> Tensor:
    return apply(DynamicDequantize(qtype="broadcast"), x, *_parameters(x, scale, zero, axis))


def _quantized(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 1, dtype: str = "u8"
) -> Tensor:
    dtype = zero.dtype if zero else dtype
    if dtype not in INT8_TYPES:
        raise UnsupportedError(f"quantising to {dtype} is not supported")
    op = DynamicQuantize(qtype="broadcast", dtype=dtype, round_first=True)
    return apply(op, x, *_parameters(x, scale, zero, axis))


def _for_each_element(node: Node) -> list[Tensor]:
    """The scales and any zero points in f32, shaped to broadcast to x."""
    x, axis, block = node[0], node.attribute("axis", 1), node.attribute("block_size", 0)
    node.check.at_least("block_size", block, 0)
    if not block or node[1].size == 1:
        found = _parameters(x, node[1], node.optional(2), axis)
    else:
        axis, found = node.check.axis(axis, x.rank), []
        blocks = with_size(x.shape, axis, dims.ceil_divide(x.shape[axis], block))
        for each in filter(None, (node[1], node.optional(2))):
            node.check.same_shape(each, TensorType(each.dtype, blocks))
            found.append(apply(Gather(axis), each, divide(apply(Range(x.shape[axis])), block)))
    for each in found:
        node.check.stretches(each.shape, x.shape)
    return [*map(as_f32, found)]


def _is_int8(node: Node, dtype: str) -> bool:
    """Whether the library converts it, and can fuse that. Anything else is plain arithmetic."""
    return dtype in INT8_TYPES and not node.attribute("block_size", 0)


@converts("QuantizeLinear", _MICROSOFT + "QuantizeLinear")
def _quantize(node: Node) -> Tensor:
    saturate = node.flag("saturate", 1)
    # We divide in f32, so we cannot honour a precision that would round the input first.
    precision = node.attribute("precision", 0)
    if precision and dtype_of(precision) not in ("f32", node.input_type(0)):
        raise UnsupportedError(f"precision {dtype_of(precision)} is not supported")
    x, zero, code = as_f32(node[0]), node.optional(2), node.attribute("output_dtype", 0)
    dtype = node.result_floats[0] = node.input_type(2) if zero else dtype_of(code) if code else "u8"
    if _is_int8(node, dtype):
        return _quantized(x, as_f32(node[1]), zero, node.attribute("axis", 1), dtype)
    if dtype not in (*INT8_TYPES, "s16", "u16", *SMALL_TYPES) or dtype == "f8e8m0":
        raise UnsupportedError(f"quantising to {dtype} is not supported")
    scales, *zeros = _for_each_element(node)
    y, wider = divide(x, scales), SMALL_TYPES.get(dtype, dtype)
    if wider == "f32":
        return widened(narrowed(reduce(add, zeros, y), dtype, saturate))
    return apply(
        TypeCast(wider), clip(reduce(add, zeros, apply(Round(), y)), *integer_range(dtype))
    )


@converts("DequantizeLinear", _MICROSOFT + "DequantizeLinear")
def _dequantize(node: Node) -> Tensor:
    code, scale_type = node.attribute("output_dtype", 0), node.input_type(1)
    node.result_floats[0] = (
        dtype_of(code) if code else scale_type if scale_type in FLOATS else "f32"
    )
    x, block = node[0], node.attribute("block_size", 0)
    if block > 0 and node[1].size != 1:
        axis = node.attribute("axis", 1)
        if packed := dequantized_blocks(node, node[1], node.optional(2), axis, block):
            return packed
    if _is_int8(node, "s8" if x.dtype == "s32" else x.dtype):
        return dequantized(x, node[1], node.optional(2), node.attribute("axis", 1))
    scales, *zeros = _for_each_element(node)
    return multiply(reduce(subtract, zeros, as_f32(x)), scales)


@converts("DynamicQuantizeLinear")
def _quantize_by_range(node: Node) -> list[Tensor]:
    y, *parameters = apply_all(QuantizeByRange(0), node[0])
    return [y, *(reshape(each, ()) for each in parameters)]


def _in_floats(operator: str, node: Node, x: Tensor, *others: Tensor | None) -> Tensor:
    is_last = node.flag("channels_last")
    node.check.that(x.rank > 2 or not is_last, f"expected an image, got {x}")
    result = CONVERTERS[operator](
        node.with_inputs([move_axis(x, -1, 1) if is_last else x, *others])
    )
    assert isinstance(result, Tensor)
    return move_axis(result, 1, -1) if is_last else result


def operand(node: Node, first: int, axis: int = 1) -> Tensor:
    """Dequantises input `first` by the scale and the zero point in the next two inputs."""
    return dequantized(node[first], node[first + 1], node.optional(first + 2), axis)


def requantized(node: Node, y: Tensor, first: int) -> Tensor:
    return _quantized(y, node[first], node.optional(first + 1), dtype=node[0].dtype)


def _bias(node: Node, index: int) -> Tensor | None:
    """Dequantises an s32 bias, whose scale is the input's scale times that of the weights."""
    bias = node.optional(index)
    return bias and multiply(as_f32(bias), multiply(node[1], node[4]))


def _sums(operator: str, axes: tuple[int, int], node: Node) -> Tensor:
    """The compiler turns this into an int8 primitive with exact s32 sums, or refuses it."""
    node.check.that({node[0].dtype, node[1].dtype} <= {*INT8_TYPES}, "expected s8 or u8 operands")
    operands = (
        dequantized(node[i], None, node.optional(2 + i), axis) for i, axis in enumerate(axes)
    )
    return apply(TypeCast("s32"), _in_floats(operator, node, *operands))


converts("MatMulInteger")(partial(_sums, "MatMul", (-2, -1)))
converts("ConvInteger")(partial(_sums, "Conv", (1, 0)))


@converts("QLinearConv")
def _convolution(node: Node) -> Tensor:
    return requantized(
        node, _in_floats("Conv", node, operand(node, 0), operand(node, 3, 0), _bias(node, 8)), 6
    )


@converts("QLinearMatMul")
def _matmul(node: Node) -> Tensor:
    return requantized(
        node, _in_floats("MatMul", node, operand(node, 0, -2), operand(node, 3, -1)), 6
    )


@converts(_MICROSOFT + "QGemm")
def _gemm(node: Node) -> Tensor:
    weights, bias = operand(node, 3, 0 if node.attribute("transB", 0) else 1), _bias(node, 6)
    bias = bias and multiply(bias, node.attribute("alpha", 1.0))
    y = _in_floats("Gemm", node, operand(node, 0), weights, bias)
    return requantized(node, y, 7) if node.optional(7) else y


@converts(_MICROSOFT + "QLinearConcat")
def _concat(node: Node) -> Tensor:
    operands = [operand(node, first) for first in range(2, node.input_count, 3)]
    return requantized(node, _in_floats("Concat", node, *operands), 0)


def _between(operator: str, count: int) -> Callable[[Node], Tensor]:
    def convert(node: Node) -> Tensor:
        operands = (operand(node, 3 * index) for index in range(count))
        return requantized(node, _in_floats(operator, node, *operands), 3 * count)

    return convert


for _operator in ("Add", "Mul", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"):
    converts(f"{_MICROSOFT}QLinear{_operator}")(
        _between(_operator, 1 + (_operator in ("Add", "Mul")))
    )
