"""Weights in the block types of GGUF files."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import Op, TensorType, register
from primserve.graph.ops.block_quantization import MatMulByWords
from primserve.graph.ops.indexing import Gather, Pad, Slice
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.stored_weights import Embedding, StoredWeights
from primserve.graph.tensor import Tensor, apply, check_dtype, constant, deferred_constant
from primserve.graph.view import View
from primserve.ledger import ledger
from primserve.native import Array, MemoryDesc, operations

GgmlName = Literal["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "Q4_K", "Q5_K", "Q6_K"]


class GgmlType(NamedTuple):
    """The weights and the bytes of one block of a file."""

    size: int
    bytes: int

    @property
    def joined(self) -> int:
        """How many make one of the library's blocks, where two f16 scales share a word."""
        return 2 if self.size == 32 and self.bytes % 4 else 1

    @property
    def words(self) -> int:
        return -(-self.joined * self.bytes // 4)

    def length(self, words: int) -> int:
        """The weights that so many words hold."""
        return words // self.words * self.joined * self.size


GGML_TYPES: dict[str, GgmlType] = {
    "Q8_0": GgmlType(32, 34),
    "Q5_0": GgmlType(32, 22),
    "Q5_1": GgmlType(32, 24),
    "Q4_0": GgmlType(32, 18),
    "Q4_1": GgmlType(32, 20),
    "Q4_K": GgmlType(256, 144),
    "Q5_K": GgmlType(256, 176),
    "Q6_K": GgmlType(256, 210),
}

# Bytes are rearranged about this many at a time, so that the temporaries stay in the cache.
_BYTES_AT_ONCE = 1 << 18


@cache
def _spread_bits() -> Array:
    """For any 16 fifth bits, a word in which bit i has moved to 8 (i mod 4) + i div 4."""
    every = np.arange(1 << 16, dtype=np.uint32)
    return np.asarray(sum((every >> i & 1) << (i % 4 * 8 + i // 4) for i in range(16)))


def _join_pairs(blocks: Array, words: Array, block_bytes: int) -> None:
    """Turns each two blocks into a word of their scales, and the rest of each."""
    rest = np.dtype((np.void, block_bytes - 2))
    given = blocks.view([("scale", "<u2"), ("rest", rest)]).reshape(-1, 2)
    joined = words.view([("scales", "<u2", 2), ("rest", rest, 2)]).reshape(-1)
    for half in range(2):
        joined["scales"][:, half] = given["scale"][:, half]
        joined["rest"][:, half] = given["rest"][:, half]


def _rearrange(blocks: Array, words: Array, name: str) -> None:
    """From some rows of a file to their [rows, blocks, words]."""
    kind, (rows, count, _) = GGML_TYPES[name], words.shape
    if kind.joined == 1:
        words.view(np.uint8)[..., : kind.bytes] = blocks.reshape(rows, count, kind.bytes)
    else:
        missing = 2 * count * kind.bytes - blocks.shape[1]
        _join_pairs(
            np.pad(blocks, [(0, 0), (0, missing)]) if missing else blocks, words, kind.bytes
        )
    if name in ("Q5_0", "Q5_1"):
        # Each word of fifth bits is followed by four of nibbles.
        fifths, spread = words[..., 1::5], _spread_bits()
        fifths[:] = spread.take(fifths & 0xFFFF) | spread.take(fifths >> 16) << 4


def _words(data: Tensor, name: str) -> Tensor:
    """A matrix of the file's bytes as `ps_ggml_type_t` describes it: s32 [words, N]."""
    kind, (rows, row_bytes) = GGML_TYPES[name], dims.static(data.shape)
    count = -(-row_bytes // (kind.joined * kind.bytes))

    def load() -> Array:
        words = stored = np.require(data.value, requirements="C")
        if name not in ("Q4_1", "Q4_K", "Q5_K"):
            shape, step = (rows, count, kind.words), max(1, _BYTES_AT_ONCE // row_bytes)
            words = ledger.array(4 * math.prod(shape), np.zeros, shape, np.uint32)
            for first in range(0, rows, step):
                _rearrange(stored[first : first + step], words[first : first + step], name)
        return words.view(np.int32).reshape(rows, count * kind.words).T

    return deferred_constant("s32", (count * kind.words, rows), load)


@dataclass(frozen=True)
class GgmlMatMul(MatMulByWords):
    ggml_type: str
    gated: bool = False

    operation = operations.ggml_matmul

    @property
    def matrices(self) -> int:
        return 1 + self.gated

    def gate(self, x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        """swish(x gate) (x up) as one matmul, from the words of the two."""
        depth, columns = dims.static(gate.shape)

        def load() -> Array:
            both = ledger.array(8 * depth * columns, np.empty, (columns, depth, 2), np.int32)
            for index, each in enumerate((gate, up)):
                both[..., index] = each.value.T
            return both.reshape(columns, 2 * depth).T

        inputs = x, deferred_constant("s32", (2 * depth, columns), load)
        return Tensor(GgmlMatMul(self.ggml_type, True), inputs, "f32", (*x.shape[:-1], columns))


@dataclass(frozen=True)
class GgmlEmbedding(Embedding):
    ggml_type: str

    def _length(self, words: Tensor) -> int:
        return GGML_TYPES[self.ggml_type].length(dims.static(words.shape)[0])

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        indices, words = inputs
        return TensorType("f32", (*indices.shape, self._length(words)))

    def layout(self, to: Lowering, weights: Tensor) -> MemoryDesc:
        return GgmlMatMul(self.ggml_type).layout(to, weights, self._length(weights), rank=2)


@register
@dataclass(frozen=True)
class DequantizeGgml(StoredWeights):
    """The weights of a u8 constant whose last axis holds blocks of `type`, as a GGUF file does

    A matmul by their transpose rounds its other operand to s8, in blocks of 32.
    """

    type: GgmlName

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        (data,) = inputs
        check.that(self.type in GGML_TYPES, f"expected one of {', '.join(GGML_TYPES)}")
        self.check_constant(data)
        check_dtype("u8", data)
        size, block_bytes = GGML_TYPES[self.type]
        *leading, row_bytes = dims.static(data.shape) or (0,)
        whole = row_bytes > 0 and row_bytes % block_bytes == 0
        check.that(whole, f"expected rows of {self.type} blocks of {block_bytes} bytes, got {data}")
        return TensorType("f32", (*leading, row_bytes // block_bytes * size))

    def matmul(self, stored: Tensor) -> tuple[Op, Tensor]:
        return GgmlMatMul(self.type), _words(stored.inputs[0], self.type)

    def padded(self, x: Tensor, stored: Tensor) -> Tensor:
        kind, (_, length) = GGML_TYPES[self.type], dims.static(stored.shape)
        return apply(Pad(-1, 0, -length % (kind.joined * kind.size)), x, constant(0, "f32"))

    def gathered(
        self, table: Tensor, gather: Gather, indices: Tensor, weights: Callable[[], Tensor]
    ) -> Tensor | None:
        return self._rows(indices, weights(), table.shape[1]) if table.rank == 2 else None

    def _rows(self, indices: Tensor, weights: Tensor, length: dims.Dim) -> Tensor:
        return apply(Slice(-1, 0, length), apply(GgmlEmbedding(self.type), indices, weights))

    def lower(self, to: Lowering, result: Tensor) -> View:
        (data,), (*leading, length) = result.inputs, dims.static(result.shape)
        count = math.prod(leading)
        words = _words(reshape(data, (count, data.shape[-1])), self.type)
        rows = self._rows(constant(np.arange(count), "s32"), words, length)
        return to.in_other_ops(result, reshape(rows, result.shape))
