"""Sees through shape arithmetic that takes a detour by floats or by s32."""

import math
from typing import NamedTuple

import numpy as np

from primserve.graph import dims
from primserve.graph.ops.binary import Add, Divide, Multiply, Subtract
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Ceil, Floor
from primserve.graph.ops.indexing import Gather, Slice
from primserve.graph.ops.layout import Broadcast, Concat, StaticReshape
from primserve.graph.ops.resampling import FINEST_FRACTION
from primserve.graph.tensor import Tensor, constant
from primserve.native import MAX_RANK, Array

# Real shape arithmetic is a handful of ops deep, and its longest list is the pads of each axis.
_MOST_OPS, _MOST_VALUES = 64, 2 * MAX_RANK


class _Ratio(NamedTuple):
    extents: Array
    denominator: int = 1

    def over(self, denominator: int) -> Array:
        return np.asarray(self.extents * (denominator // self.denominator), object)


class _NotOfShapesError(Exception):
    pass


def _known(tensor: Tensor) -> _Ratio:
    if tensor.dtype != "f32":
        return _Ratio(tensor.value.astype(object))
    parts = tensor.value.astype(float) * FINEST_FRACTION
    if not ((np.abs(parts) < 2**32) & (parts == np.rint(parts))).all():
        raise _NotOfShapesError
    common = math.gcd(FINEST_FRACTION, *np.ravel(parts).astype(int).tolist())
    return _Ratio(np.asarray(parts // common).astype(int).astype(object), FINEST_FRACTION // common)


def _ratio(tensor: Tensor, visited: list[Tensor]) -> _Ratio:
    visited.append(tensor)
    op = tensor.op
    if len(visited) > _MOST_OPS or dims.estimate(tensor.size) > _MOST_VALUES:
        raise _NotOfShapesError
    if tensor.dtype not in ("f32", "s32", "s64") or not (tensor.inputs or tensor.is_known):
        raise _NotOfShapesError
    if tensor.is_known:
        return _known(tensor)
    a, *others = ratios = [_ratio(each, visited) for each in tensor.inputs]
    common = math.lcm(*(each.denominator for each in ratios))
    if isinstance(op, TypeCast) and (op.dtype == "f32" or common == 1):
        return a
    if isinstance(op, Floor | Ceil):
        return _Ratio(
            np.asarray((a.extents + (common - 1) * isinstance(op, Ceil)) // common, object)
        )
    if isinstance(op, Concat | Slice | StaticReshape | Broadcast):
        return _Ratio(op.fold(*(each.over(common) for each in ratios)), common)
    if isinstance(op, Gather) and tensor.inputs[1].is_constant:
        return _Ratio(op.fold(a.extents, tensor.inputs[1].value).astype(object), a.denominator)
    # A float holds a third only roughly. Rounding it is safe, but computing with it is not.
    if common.bit_count() != 1:
        raise _NotOfShapesError
    if isinstance(op, Add | Subtract):
        return _Ratio(np.asarray(op.fold(*(each.over(common) for each in ratios)), object), common)
    if isinstance(op, Multiply):
        (b,) = others
        return _Ratio(np.asarray(a.extents * b.extents, object), a.denominator * b.denominator)
    if isinstance(op, Divide) and tensor.dtype == "f32" and (tensor.inputs[1].scalar or 0) > 0:
        (b,) = others
        extents = np.asarray(a.extents * b.denominator, object).reshape(dims.static(tensor.shape))
        return _Ratio(extents, a.denominator * b.extents.item())
    raise _NotOfShapesError


def as_extents(tensor: Tensor, *, truncate: bool = False) -> Tensor | None:
    """The same values as a known s64 tensor, if they are whole and depend on shapes alone."""
    try:
        extents, denominator = _ratio(tensor, [])
    except _NotOfShapesError:
        return None
    if denominator != 1 and not truncate:
        return None
    divide = np.frompyfunc(dims.divide_toward_zero, 2, 1)
    return constant(np.asarray(divide(extents, denominator), object))
