"""Rounds a decoder's matrices to blocks of 4 or 8 bits, as GGUF's Q4_0 and Q8_0 hold them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from primserve import formats
from primserve.errors import ModelError, UnsupportedError
from primserve.formats.checkpoint.decoder import Decoder
from primserve.formats.checkpoint.reader import build
from primserve.formats.checkpoint.task import read_config
from primserve.formats.checkpoint.weights import Weights, WeightSource
from primserve.formats.folders import CONFIG_FILE
from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.ops.ggml import GGML_TYPES, DequantizeGgml, GgmlName
from primserve.graph.tensor import Tensor, apply, deferred_constant
from primserve.ledger import ledger
from primserve.native import Array

_BLOCK = 32
# Rows are rounded about this many weights at a time, so that the temporaries stay in the cache.
_WEIGHTS_AT_ONCE = 1 << 18
# These keep 8 bits, since an error in them goes straight into the logits.
_SENSITIVE = ("embed_tokens.weight", "lm_head.weight")


def _rounded(rows: Array, bits: int) -> Array:
    """Each block's f16 scale, and then its codes."""
    blocks = rows.astype(np.float32).reshape(len(rows), -1, _BLOCK)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    # Four bits reach -8 but only 7, so the sign of the scale puts the peak on that side.
    scales = (np.abs(peaks) / 127 if bits == 8 else peaks / -8).astype(np.float16)
    if not np.isfinite(scales).all():
        raise ModelError("a weight is too large for a block's scale, or is not a number")
    steps = np.rint(blocks / np.where(scales == 0, 1, scales))
    if bits == 8:
        codes = steps.clip(-127, 127).astype(np.int8).view(np.uint8)
    else:
        low, high = np.split((steps.clip(-8, 7) + 8).astype(np.uint8), 2, -1)
        codes = low | high << 4
    return np.concatenate([scales.view(np.uint8), codes], -1).reshape(len(rows), -1)


def _quantized(matrix: Tensor, bits: int) -> Tensor:
    """The matrix as it is, unless its rows are whole blocks."""
    if matrix.rank != 2 or dims.estimate(matrix.shape[1]) % _BLOCK:
        return matrix
    rows, width = dims.static(matrix.shape)
    kind: GgmlName = "Q8_0" if bits == 8 else "Q4_0"
    shape = (rows, width // _BLOCK * GGML_TYPES[kind].bytes)

    def load() -> Array:
        stored, result = matrix.value, ledger.array(rows * shape[1], np.empty, shape, np.uint8)
        step = max(1, _WEIGHTS_AT_ONCE // max(width, 1))
        with np.errstate(over="ignore"):
            for first in range(0, rows, step):
                result[first : first + step] = _rounded(stored[first : first + step], bits)
        return result

    return apply(DequantizeGgml(kind), deferred_constant("u8", shape, load))


@dataclass(frozen=True)
class _Quantizing:
    source: WeightSource
    bits: int

    def tensor(self, name: str) -> Tensor:
        result = _quantized(self.source.tensor(name), 8 if name.endswith(_SENSITIVE) else self.bits)
        for each in result.inputs:
            each.name = name
        return result


def quantize_blocks(path: Path, bits: int) -> Graph:
    """The graph of a decoder's checkpoint, with its matrices in blocks."""
    file = formats.find_model_file(path)
    family = read_config(file.parent) if file.name == CONFIG_FILE else None
    if not isinstance(family, Decoder):
        raise UnsupportedError(
            f"weights in blocks are made from a decoder's checkpoint, which {file.name} is not"
        )
    family.check()
    stored = Weights.of(file.parent)
    weights = Weights({name: _Quantizing(each, bits) for name, each in stored.files.items()})
    return build(family, file.parent, lambda: weights, None)
