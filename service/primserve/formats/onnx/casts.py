"""ONNX's conversions. Unlike ours, they round toward zero, and integers wrap."""

from collections.abc import Callable

import numpy as np

from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.maths import less, where
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.shape_arithmetic import as_symbolic, require_exact
from primserve.formats.onnx.small_types import narrowed, widened
from primserve.graph.checks import Checks
from primserve.graph.ops.cast import BitCast, TypeCast, wrapped
from primserve.graph.ops.eltwise import Ceil, Floor, Round
from primserve.graph.ops.strings import FormatNumbers, ParseNumbers
from primserve.graph.tensor import Tensor, apply, check_dtype, with_constraints
from primserve.native import ALL_FLOATS, COMPUTED_FLOATS, DTYPES, SMALL_TYPES

_NARROW_INTEGERS = ("s32", "s16", "s8", "u32", "u16", "u8")


def cast(x: Tensor, dtype: str) -> Tensor:
    if x.dtype != dtype == "string":
        return apply(FormatNumbers(), x)
    if dtype != x.dtype == "string":
        is_integer = DTYPES[dtype].kind in "iu"
        x = apply(ParseNumbers("u64" if dtype == "u64" else "s64" if is_integer else "f64"), x)
    if dtype in (x.dtype, "boolean", *ALL_FLOATS):
        return widened(apply(TypeCast(dtype), x))
    check = Checks()
    if dtype in ("s32", "s64") and not x.is_known:
        x = as_symbolic(check, x, truncate=True) or x
    if x.dtype in COMPUTED_FLOATS:
        x = where(less(x, 0), apply(Ceil(), x), apply(Floor(), x))
    elif not np.can_cast(DTYPES[x.dtype], DTYPES[dtype]):
        # Sizes stay simple expressions, which later ops can compare, if they need not wrap.
        are_sizes = dtype == "s32" and x.is_known and not x.is_constant
        if not (are_sizes and require_exact(check, x.value, dtype)):
            x = wrapped(x, dtype)
    return with_constraints(check, apply(TypeCast(dtype), x))


def wrapping(compute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Computes on narrow integers in s64, since our ops would saturate where ONNX's wrap."""
    dtype = inputs[0].dtype
    if dtype not in _NARROW_INTEGERS:
        return compute(*inputs)
    check_dtype(dtype, *inputs)
    return cast(compute(*(cast(each, "s64") for each in inputs)), dtype)


def _cast_to(node: Node, dtype: str) -> Tensor:
    saturate, rounding = (
        node.flag("saturate", 1),
        node.choice("round_mode", "up", "nearest", "down"),
    )
    x, node.result_floats[0] = node[0], dtype
    if dtype == node.input_type(0):
        return x
    if dtype not in SMALL_TYPES:
        return cast(x, dtype)
    # To integers of 4 bits or fewer, ONNX rounds to nearest even.
    if SMALL_TYPES[dtype] != "f32" and x.dtype in COMPUTED_FLOATS:
        x = cast(apply(Round(), x), "s64")
    return widened(narrowed(cast(x, SMALL_TYPES[dtype]), dtype, saturate, rounding))


@converts("Cast")
def _cast(node: Node) -> Tensor:
    return _cast_to(node, dtype_of(node.attribute("to", 0)))


@converts("CastLike")
def _cast_like(node: Node) -> Tensor:
    return _cast_to(node, node.input_type(1))


@converts("BitCast")
def _bit_cast(node: Node) -> Tensor:
    dtype = node.result_floats[0] = dtype_of(node.attribute("to", 0))
    return widened(apply(BitCast(dtype), narrowed(node[0], node.input_type(0))))
