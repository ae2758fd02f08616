"""The oracles of the ops that ONNX Runtime's operators need."""

import torch

from primserve.graph.ops.ggml import GGML_TYPES
from tests.graph.ggml_blocks import random_blocks
from tests.graph.oracles import Case, oracle


@oracle("DequantizeBlocks")
def _dequantize_blocks(name, dice):
    bits, block_size, size = dice.pick(2, 4, 8), dice.pick(3, 16), dice.pick(5, 32)
    blocks = (*dice.shape(1, 2), -(-size // block_size))
    packed = torch.tensor(dice.random.integers(0, 256, (*blocks, -(-block_size * bits // 8))))
    codes = (packed[..., None] >> torch.arange(0, 8, bits)).flatten(-2) % 2**bits
    scales, whole = dice.tensor(blocks), torch.tensor(dice.random.integers(0, 2**bits, blocks))
    zeros = dice.pick([], [whole.byte()], [dice.tensor(blocks)])
    zero = zeros[0][..., None] if zeros else 2 ** (bits - 1)
    y = ((codes[..., :block_size] - zero) * scales[..., None]).flatten(-2)[..., :size]
    attrs = {"bits": bits, "block_size": block_size, "size": size}
    return Case([packed.byte(), scales, *zeros], attrs, [y])


@oracle("DequantizeGgml")
def _dequantize_ggml(name, dice):
    kind = dice.pick(*GGML_TYPES)
    data, y = random_blocks(dice.random, kind, *dice.shape(1, 3))
    return Case([torch.tensor(data)], {"type": kind}, [torch.tensor(y)], first_fixed=0)


@oracle("WidenWeights")
def _widen_weights(name, dice):
    x = dice.tensor(dice.shape(1, 3))
    return Case([x], {}, [x.float()], first_fixed=0)


@oracle("BatchGather")
def _batch_gather(name, dice):
    table = dice.tensor(dice.shape(2, 4))
    axis = dice.pick(*range(1, table.ndim))
    size = table.shape[axis]
    indices = torch.tensor(dice.random.integers(-size, size, (len(table), dice.pick(1, 4))))
    rows = [each.index_select(axis - 1, at % size) for each, at in zip(table, indices, strict=True)]
    return Case([table, indices], {"axis": dice.pick(axis, axis - table.ndim)}, [torch.stack(rows)])
