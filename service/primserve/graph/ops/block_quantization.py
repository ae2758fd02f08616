"""Weights of 2, 4 or 8 bits, with a scale for each block of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.binary import Multiply, Subtract
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather, Pad, Slice
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.quantization import as_f32
from primserve.graph.ops.stored_weights import StoredWeights
from primserve.graph.tensor import Tensor, apply, check_dtype, constant, deferred_constant
from primserve.graph.view import View
from primserve.ledger import ledger
from primserve.native import Array, MemoryDesc, Primitive, operations

# The library's blocks hold a multiple of this many weights.
_BLOCK_UNIT = 16

# Weights are rearranged about this many at a time, so that the temporaries stay in the cache.
_WEIGHTS_AT_ONCE = 1 << 18


def unpack_codes(packed: Array, bits: int) -> Array:
    """One byte for each code of the last axis. A byte holds its first code in its lowest bits."""
    count = 8 // bits
    wide = packed.astype(f"<u{count}", order="C")
    spread = wide & (2**bits - 1)
    for field in range(1, count):
        spread |= (wide >> field * bits & (2**bits - 1)) << 8 * field
    return np.asarray(spread).view(np.uint8)


def pack_codes(codes: Array, bits: int) -> Array:
    """Undoes `unpack_codes`, for a last axis of whole bytes."""
    count = 8 // bits
    packed = codes[..., ::count].copy()
    for field in range(1, count):
        packed |= codes[..., field::count] << field * bits
    return packed


def unpacked(packed: Tensor, bits: int, size: dims.Dim) -> Tensor:
    """The first `size` codes of the last axis, as u8."""
    shape = (*packed.shape[:-1], packed.shape[-1] * (8 // bits))
    if packed.is_constant:
        count = dims.estimate(dims.product(shape))
        codes = deferred_constant(
            "u8", shape, lambda: ledger.array(count, unpack_codes, packed.value, bits)
        )
    elif bits == 8:
        codes = packed
    else:
        table = constant(unpack_codes(np.arange(256, dtype=np.uint8)[:, None], bits))
        codes = reshape(apply(Gather(0), table, apply(TypeCast("s32"), packed)), shape)
    return apply(Slice(-1, 0, size), codes)


@register
@dataclass(frozen=True)
class DequantizeBlocks(StoredWeights):
    """Of (codes, scales, zero points): (code - zero point) scale, for `size` values in blocks

    The u8 codes are [..., blocks, bytes], and a byte holds its first code in its lowest bits. The
    scales, and the u8 or f32 zero points, are [..., blocks]. A zero point defaults to 2^(bits - 1).
    With int8_activations, a matmul by these weights may round its other operand to s8 by the same
    blocks.
    """

    bits: Literal[2, 4, 8]
    block_size: int
    size: int
    int8_activations: bool = False

    arity = (2, 3)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        codes, scales, *zeros = inputs
        check.that(self.block_size > 0 and self.size > 0, "expected a positive size and block_size")
        check_dtype("u8", codes)
        check_dtype("f32", scales, *(each for each in zeros if each.dtype != "u8"))
        blocks = (*codes.shape[:-2], dims.ceil_divide(self.size, self.block_size))
        block_bytes = dims.ceil_divide(self.block_size * self.bits, 8)
        check.same_shape(codes, TensorType("u8", (*blocks, block_bytes)))
        for each in (scales, *zeros):
            check.same_shape(each, TensorType(each.dtype, blocks))
        return TensorType("f32", (*blocks[:-1], self.size))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis == result.rank - 1 else [axis] * len(result.inputs)

    @property
    def _padded_size(self) -> int:
        return -(-self.block_size // _BLOCK_UNIT) * _BLOCK_UNIT

    def matmul(self, stored: Tensor) -> tuple[Op, Tensor]:
        has_offsets = any((each.value != 2 ** (self.bits - 1)).any() for each in stored.inputs[2:])
        op = BlockMatMul(self.bits, self._padded_size, has_offsets, self.int8_activations)
        return op, op.words(stored)

    def padded(self, x: Tensor, stored: Tensor) -> Tensor:
        size, count, zero = self.block_size, stored.inputs[1].shape[-1], constant(0, "f32")
        x = apply(Pad(-1, 0, count * size - self.size), x, zero)
        if size == self._padded_size:
            return x
        blocks = reshape(x, (*x.shape[:-1], count, size))
        blocks = apply(Pad(-1, 0, self._padded_size - size), blocks, zero)
        return reshape(blocks, (*x.shape[:-1], count * self._padded_size))

    def gathered(
        self, table: Tensor, gather: Gather, indices: Tensor, weights: Callable[[], Tensor]
    ) -> Tensor:
        return apply(self, *(apply(gather, each, indices) for each in table.inputs))

    def lower(self, to: Lowering, result: Tensor) -> View:
        """Runs as plain arithmetic, which on constants is done at load."""
        codes, scales, *zeros = result.inputs
        each_block = (*scales.shape, 1)
        zero = reshape(zeros[0], each_block) if zeros else constant(2 ** (self.bits - 1), "f32")
        y = apply(Subtract(), as_f32(unpacked(codes, self.bits, self.block_size)), as_f32(zero))
        y = apply(Multiply(), y, reshape(scales, each_block))
        rows = reshape(y, (*y.shape[:-2], y.shape[-2] * self.block_size))
        return to.in_other_ops(result, apply(Slice(-1, 0, self.size), rows))


@dataclass(frozen=True)
class MatMulByWords(Op):
    """Of (x, words, bias): the library's matmul by blocks. Only the compiler makes it.

    The fields of a subclass are the parameters of its `operation`.
    """

    operation: ClassVar[Callable[..., Primitive]]

    def __str__(self) -> str:
        return "MatMul"

    def post_op_axis(self, result: Tensor) -> int:
        return result.rank - 1

    def layout(self, to: Lowering, words: Tensor, length: int, rank: int) -> MemoryDesc:
        """Queries the packed layout with one row, since it does not depend on M."""
        leading, (depth, columns) = (1,) * (rank - 2), dims.static(words.shape)
        one_row = type(self).operation(
            to.engine,
            src=MemoryDesc.named("f32", (*leading, 1, length)),
            weights=MemoryDesc.named("s32", (*leading, depth, columns)),
            dst=MemoryDesc.named("f32", (*leading, 1, columns)),
            **vars(self),
        )
        return one_row.argument("weights")

    @property
    def matrices(self) -> int:
        """How many the words hold."""
        return 1

    def lower(self, to: Lowering, result: Tensor) -> View:
        x, words, *bias = result.inputs
        (length,) = dims.static(x.shape[-1:])
        return to.call(
            result,
            type(self).operation,
            flops=2 * result.size * length * self.matrices,
            src=to.view(x),
            weights=to.packed(words, self.layout(to, words, length, result.rank)),
            bias=to.dense(bias[0]).with_rank(result.rank) if bias else None,
            dst=to.empty(result),
            **vars(self),
        )


@dataclass(frozen=True)
class BlockMatMul(MatMulByWords):
    bits: int
    block_size: int
    has_offsets: bool
    int8_src: bool

    operation = operations.block_matmul

    def words(self, blocks: Tensor) -> Tensor:
        """The weights as `ps_weight_blocks_t` describes them: s32 [words, N]."""
        columns, count = dims.static(blocks.inputs[1].shape)
        per_block = 1 + self.has_offsets + self.block_size * self.bits // 32

        def load() -> Array:
            stored = [each.value for each in blocks.inputs]
            shape = (columns, count, per_block)
            words = ledger.array(4 * columns * count * per_block, np.empty, shape, np.uint32)
            step = max(1, _WEIGHTS_AT_ONCE // (count * self.block_size))
            for first in range(0, columns, step):
                self._fill(*(each[first : first + step] for each in (words, *stored)))
            return words.reshape(columns, count * per_block).view(np.int32).T

        return deferred_constant("s32", (count * per_block, columns), load)

    def _fill(self, words: Array, packed: Array, scales: Array, *zeros: Array) -> None:
        floats = words.view(np.float32)
        floats[..., 0] = scales
        if self.has_offsets:
            with np.errstate(all="ignore"):
                floats[..., 1] = (2 ** (self.bits - 1) - zeros[0].astype(np.float32)) * scales
        missing = self.block_size * self.bits // 8 - packed.shape[-1]
        codes = unpack_codes(np.pad(packed, [(0, 0), (0, 0), (0, missing)]), self.bits)
        # A word holds its codes in fours, so that a shift and a mask give four neighbours as bytes.
        words[..., 1 + self.has_offsets :] = pack_codes(codes.view("<u4"), self.bits)
