"""Packs a constant that is quantised by blocks along any axis, for DequantizeBlocks."""

from typing import Literal

import numpy as np

from primserve.formats.onnx.node import Node
from primserve.graph import dims
from primserve.graph.ops.block_quantization import DequantizeBlocks, pack_codes
from primserve.graph.ops.layout import move_axis
from primserve.graph.tensor import Tensor, apply, constant, deferred_constant
from primserve.ledger import ledger
from primserve.native import Array

# The integer types that can be codes, with their bits.
_BITS: dict[str, Literal[2, 4, 8]] = {"s8": 8, "u8": 8, "s4": 4, "u4": 4, "s2": 2, "u2": 2}


def dequantized_blocks(
    node: Node, scales: Tensor, zeros: Tensor | None, axis: int, block_size: int
) -> Tensor | None:
    """Dequantises input 0, if it is a constant of 8 bits or fewer, which then stays packed."""
    stored = node.input_type(0)
    given = [node[0], scales, *filter(None, [zeros])]
    if stored not in _BITS or not all(each.is_constant and each.size != 0 for each in given):
        return None
    axis = node.check.axis(axis, node[0].rank)
    if scales.dtype != "f32" or any(each.rank != node[0].rank for each in given):
        return None
    x, scales, *given_zeros = (move_axis(each, axis, -1) for each in given)
    *leading, size = dims.static(x.shape)
    bits, block_size = _BITS[stored], min(block_size, size)
    count, block_bytes = -(-size // block_size), -(-block_size * bits // 8)
    # Codes are unsigned, so signed values move up by half their range, as do their zero points.
    shift = np.uint8(2 ** (bits - 1) if stored.startswith("s") else 0)

    def packed() -> Array:
        def padded(array: Array, length: int) -> Array:
            return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])])

        codes = padded(x.value.astype(np.uint8) + shift, count * block_size)
        codes = padded(codes.reshape(*leading, count, block_size), block_bytes * 8 // bits)
        return pack_codes(codes, bits)

    shape = (*leading, count, block_bytes)
    codes = deferred_constant("u8", shape, lambda: ledger.array(dims.estimate(x.size), packed))
    points = given_zeros[0].value if zeros else np.zeros(dims.static(scales.shape))
    points = points.astype(np.uint8) + shift
    inputs = [codes, scales, *[constant(points)] * bool((points != 2 ** (bits - 1)).any())]
    return move_axis(apply(DequantizeBlocks(bits, block_size, size), *inputs), -1, axis)
