"""The oracle of weights that are quantised by blocks."""

import torch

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
