"""Random blocks of GGUF's types, and their values according to the `gguf` package."""

import gguf
import numpy as np

# Where a block has its numbers of f16.
_HALVES = {"Q8_0": [0], "Q5_0": [0], "Q4_0": [0], "Q6_K": [208]}


def random_blocks(random, name, *shape):
    """The bytes and the weights of a tensor, whose last axis counts blocks."""
    kind = gguf.GGMLQuantizationType[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (*shape, block_bytes), np.uint8)
    for at in _HALVES.get(name, [0, 2]):
        # Many are denormal, as in real files.
        scales = random.normal(0, 1e-4 if size == 256 else 1e-3, (*shape, 1))
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    data = blocks.reshape(*shape[:-1], -1)
    return data, gguf.dequantize(data, kind)
