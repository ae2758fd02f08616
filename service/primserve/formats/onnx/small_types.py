"""Floats of 8 bits or fewer, and integers of 4 bits or 2.

Like f16, they are only stored: between a model's inputs and outputs, a wider type holds their
values. Tables convert in both directions, so the library needs to know none of them.
"""

from functools import cache

import ml_dtypes
import numpy as np

from primserve.formats.onnx.maths import minimum
from primserve.graph import dims
from primserve.graph.ops import cast
from primserve.graph.ops.bitwise import BitwiseAnd, BitwiseOr, ShiftRight
from primserve.graph.ops.cast import BitCast, TypeCast
from primserve.graph.ops.indexing import Gather
from primserve.graph.tensor import Tensor, apply, constant, deferred_constant
from primserve.ledger import ledger
from primserve.native import DTYPES, SMALL_TYPES, Array

# What is added to a float's 16 high bits so that cutting them to an exponent rounds that way.
_EXPONENT_ROUNDING = {"up": 0x7F, "nearest": 0x40, "down": 0}


def widened(x: Tensor) -> Tensor:
    """x in the type that ops compute on."""
    if x.dtype not in SMALL_TYPES:
        return cast.widened(x)
    dtype = SMALL_TYPES[x.dtype]
    if x.is_constant:
        size = dims.estimate(x.size) * DTYPES[dtype].itemsize
        return deferred_constant(
            dtype, x.shape, lambda: ledger.array(size, x.value.astype, DTYPES[dtype])
        )
    table = constant(np.arange(256, dtype=np.uint8).view(DTYPES[x.dtype]), dtype)
    return apply(Gather(), table, apply(TypeCast("s32"), apply(BitCast("u8"), x)))


def integer_range(dtype: str) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(DTYPES[dtype])  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


@cache
def _float_codes(dtype: str, saturate: bool, rounding: str) -> Array:
    """The code of each bf16."""
    bits = np.arange(2**16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        values = bits.view(DTYPES["bf16"]).astype(np.float32)
        limits = ml_dtypes.finfo(DTYPES[dtype])  # type: ignore[no-untyped-call]
        low, high = float(limits.min), float(limits.max)
        if dtype != "f8e8m0":
            return (values.clip(low, high) if saturate else values).astype(DTYPES[dtype]).view("u1")
        # It is an exponent alone, so its lowest value is a denormal f32, and 255 is NaN.
        codes = np.minimum(((bits & 0x7FFF) + _EXPONENT_ROUNDING[rounding]) >> 7, 254)
        is_nan = np.isnan(values) if saturate else ~((values >= low) & (values <= high))
        return np.where(is_nan, 255, np.where(values <= low, 0, codes)).astype(np.uint8)


def _high_bits(x: Tensor) -> Tensor:
    """The bits of an f32 as bf16. They are rounded to odd, so that a second rounding is right."""
    bits = apply(BitCast("u32"), x)
    is_inexact = minimum(apply(BitwiseAnd(), bits, constant(0xFFFF, "u32")), 1)
    high = apply(BitwiseOr(), apply(ShiftRight(), bits, constant(16, "u32")), is_inexact)
    return apply(BitCast("s32"), high)


def narrowed(x: Tensor, dtype: str, saturate: bool = False, rounding: str = "up") -> Tensor:
    """Undoes `widened`. Floats round to nearest even, and integers keep their low bits.

    `rounding` is for f8e8m0.
    """
    if dtype not in SMALL_TYPES:
        return apply(TypeCast(dtype), x)
    if SMALL_TYPES[dtype] == "f32":
        codes = apply(Gather(), constant(_float_codes(dtype, saturate, rounding)), _high_bits(x))
    else:
        low, high = integer_range(dtype)
        codes = apply(BitwiseAnd(), apply(BitCast("u8"), x), constant(high - low, "u8"))
    return apply(BitCast(dtype), codes)
