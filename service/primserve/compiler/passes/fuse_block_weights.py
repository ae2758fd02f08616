"""Lets matmuls and gathers read block-quantised weights as they are stored."""

from collections import Counter
from dataclasses import replace
from functools import cache

from primserve.graph.graph import Graph
from primserve.graph.ops.block_quantization import BlockMatMul, DequantizeBlocks, stored_blocks
from primserve.graph.ops.fused import OnLiveRows, unwrapped
from primserve.graph.ops.indexing import Gather, Pad
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.tensor import Tensor, apply, constant


def _in_whole_blocks(x: Tensor, blocks: Tensor, padded_size: int) -> Tensor:
    """x with zeros wherever the library's blocks go beyond the weights."""
    assert isinstance(blocks.op, DequantizeBlocks)
    size, count, zero = blocks.op.block_size, blocks.inputs[1].shape[-1], constant(0, "f32")
    x = apply(Pad(-1, 0, count * size - blocks.op.size), x, zero)
    if size == padded_size:
        return x
    each_block = apply(
        Pad(-1, 0, padded_size - size), reshape(x, (*x.shape[:-1], count, size)), zero
    )
    return reshape(each_block, (*x.shape[:-1], count * padded_size))


def _gathered(tensor: Tensor) -> Tensor | None:
    """Dequantises only the entries that a Gather picks."""
    op = tensor.op
    if not isinstance(op, Gather):
        return None
    table, indices = tensor.inputs
    if not isinstance(table.op, DequantizeBlocks) or op.axis == table.rank - 1:
        return None
    return apply(table.op, *(apply(op, each, indices) for each in table.inputs))


def fuse_block_weights(graph: Graph) -> None:
    # Layers that share their weights must share the packed copy too.
    words_of = cache(BlockMatMul.words)

    def rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
        if not isinstance(unwrapped(tensor.op), MatMul):
            return _gathered(tensor)
        x, weights, *rest = tensor.inputs
        if not (blocks := stored_blocks(weights)):
            return None
        op = BlockMatMul.of(blocks)
        x = reshape(x, (*x.shape[:-1], weights.shape[0]))
        inputs = (_in_whole_blocks(x, blocks, op.block_size), words_of(op, blocks), *rest)
        is_wrapped = isinstance(tensor.op, OnLiveRows)
        return replace(tensor, op=OnLiveRows(op) if is_wrapped else op, inputs=inputs)

    graph.rewrite(rule)
