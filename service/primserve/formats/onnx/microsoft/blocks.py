"""Converters for the operators whose weights are quantised by blocks."""

import numpy as np

from primserve.errors import UnsupportedError
from primserve.formats.onnx.blocks import dequantized_blocks
from primserve.formats.onnx.microsoft.domain import microsoft, refuse_inputs
from primserve.formats.onnx.node import Node
from primserve.graph import dims
from primserve.graph.ops.block_quantization import DequantizeBlocks, unpacked
from primserve.graph.ops.indexing import Gather, Pad
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.tensor import Tensor, apply, constant, deferred_constant
from primserve.ledger import ledger
from primserve.native import Array

# The only accuracy_level that lets activations become int8. The others allow narrower floats.
_INT8_LEVEL = 4


# What the 16 codes of bitsandbytes stand for, by quant_type: a float of 4 bits, or quantiles of the
# normal distribution.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# fmt: off
_NF4 = [
    -1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
    0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1,
]
# fmt: on
_LEVELS = np.array([[*_FP4, *-_FP4], _NF4], np.float32)


def _positive(node: Node, name: str, default: int = 0) -> int:
    value = int(node.attribute(name, default))
    node.check.that(value > 0, f"expected a positive {name}, got {value}")
    return value


def _packed_zeros(zeros: Tensor, scales: Tensor, bits: int) -> Tensor:
    """One zero point for each scale. Those of a row are packed like codes, into whole bytes."""
    *leading, count = scales.shape
    if zeros.dtype != "u8":
        return reshape(zeros, scales.shape)
    return unpacked(reshape(zeros, (*leading, dims.ceil_divide(count * bits, 8))), bits, count)


@microsoft("MatMulNBits")
def _matmul(node: Node) -> Tensor:
    refuse_inputs(node, g_idx=4)
    node.choice("weight_prepacked", 0)
    k, n, block_size = (_positive(node, name) for name in ("K", "N", "block_size"))
    bits, count = node.choice("bits", 4, 8, 2), -(-k // block_size)
    inputs = [reshape(node[1], (n, count, block_size * bits // 8)), reshape(node[2], (n, count))]
    if zeros := node.optional(3):
        inputs.append(_packed_zeros(zeros, inputs[1], bits))
    allows_int8 = node.choice("accuracy_level", 0, 1, 2, 3, _INT8_LEVEL) == _INT8_LEVEL
    weights = apply(DequantizeBlocks(bits, block_size, k, allows_int8), *inputs)
    return apply(MatMul(transpose_b=True), node[0], weights, *filter(None, [node.optional(5)]))


@microsoft("MatMulBnb4")
def _matmul_by_levels(node: Node) -> Tensor:
    """Its codes are not evenly spaced, so no kernel reads them: they become f32 at load."""
    node.choice("transB", 1)
    node.ignore("training_mode")
    k, n, block_size = (_positive(node, name) for name in ("K", "N", "block_size"))
    levels = _LEVELS[node.choice("quant_type", 0, 1)]
    packed, peaks = reshape(node[1], [-(-k * n // 2)]), reshape(node[2], [-(-k * n // block_size)])
    if not (packed.is_constant and peaks.is_constant and packed.dtype == "u8"):
        raise UnsupportedError("expected constant weights of u8, and constant scales")

    def load() -> Array:
        # The first code of a byte is in its high bits.
        pairs = np.stack([levels[packed.value >> 4], levels[packed.value & 15]], -1)
        scales = np.repeat(peaks.value, min(block_size, k * n))
        return np.asarray(pairs.ravel()[: k * n] * scales[: k * n], np.float32).reshape(n, k)

    weights = deferred_constant("f32", (n, k), lambda: ledger.array(4 * k * n, load))
    return apply(MatMul(transpose_b=True), node[0], weights)


@microsoft("GatherBlockQuantized")
def _gather(node: Node) -> Tensor:
    data, scales, zeros = node.ranked(0, 1), node[2], node.optional(3)
    axis = node.check.axis(node.attribute("quantize_axis", 1), data.rank)
    bits, block_size = node.choice("bits", 4, 8, 2), _positive(node, "block_size", 128)
    table: Tensor | None
    if node.input_type(0) == "u8":
        node.check.that(axis == data.rank - 1, "u8 data must be quantised along its last axis")
        (length,) = dims.static(data.shape[-1:])
        block_bytes = max(block_size * bits // 8, 1)
        codes = apply(Pad(-1, 0, -length % block_bytes), data, constant(0, "u8"))
        codes = reshape(codes, (*data.shape[:-1], -(-length // block_bytes), block_bytes))
        node.check.equal("the rank of the scales", scales.rank, data.rank)
        points = [_packed_zeros(zeros, scales, bits)] if zeros else []
        op = DequantizeBlocks(bits, block_size, length * 8 // bits)
        table = apply(op, codes, scales, *points)
    elif not (table := dequantized_blocks(node, scales, zeros, axis, block_size)):
        raise UnsupportedError("expected data that is u8, or a constant of 4-bit integers")
    return apply(Gather(node.attribute("gather_axis", 0)), table, node[1])
