"""Evaluates shape arithmetic symbolically, where it passes through floats, s32 or a comparison."""

import math
from typing import NamedTuple

import numpy as np

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim, Expr
from primserve.graph.ops.binary import Add, Divide, Equal, Multiply, Subtract
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Ceil, Floor
from primserve.graph.ops.indexing import Gather, Slice
from primserve.graph.ops.layout import Broadcast, Concat, StaticReshape
from primserve.graph.ops.resampling import FINEST_FRACTION
from primserve.graph.tensor import Tensor, constant
from primserve.native import MAX_RANK, Array

# Real shape arithmetic is a handful of ops deep, and its longest list is the pads of each axis.
_MOST_OPS, _MOST_VALUES = 64, 2 * MAX_RANK
# Up to these magnitudes, a type holds every integer.
_EXACT_UP_TO = {"f32": 2**24, "s32": 2**31 - 1}
# A value that overflows its type even when every free dimension is this small is not a size, but a
# hash or the like. It is computed at run time.
_SMALL_SIZE = 16


class _Ratio(NamedTuple):
    numerators: Array
    denominator: int = 1

    def over(self, denominator: int) -> Array:
        return np.asarray(self.numerators * (denominator // self.denominator), object)


class _NotOfShapesError(Exception):
    pass


def _known(tensor: Tensor) -> _Ratio:
    if tensor.dtype != "f32":
        return _Ratio(np.asarray(tensor.value + 0).astype(object))  # booleans become 0 and 1
    parts = tensor.value.astype(float) * FINEST_FRACTION
    if not ((np.abs(parts) < 2**32) & (parts == np.rint(parts))).all():
        raise _NotOfShapesError
    common = math.gcd(FINEST_FRACTION, *np.ravel(parts).astype(int).tolist())
    return _Ratio(np.asarray(parts // common).astype(int).astype(object), FINEST_FRACTION // common)


def require_exact(check: Checks, values: Array, dtype: str) -> bool:
    """Requires that the type holds these integers exactly, or returns False if that is unlikely."""
    limit = _EXACT_UP_TO[dtype]
    if any(abs(dims.estimate(each, _SMALL_SIZE)) > limit for each in values.flat):
        return False
    for each in values.flat:
        for room in (limit - each, limit + each):
            check.at_least(f"the margin by which {each} is exact in {dtype}", room, 0)
    return True


class _Evaluator:
    """Computes a tensor's values from the free dimensions, if they depend on nothing else."""

    def __init__(self, assume: bool) -> None:
        self.check, self._assume, self._ops_left = Checks(), assume, _MOST_OPS

    def ratio(self, tensor: Tensor) -> _Ratio:
        self._ops_left -= 1
        is_symbolic = any(isinstance(v, Expr) for v in (*tensor.shape, *vars(tensor.op).values()))
        if self._ops_left < 0 or is_symbolic or dims.estimate(tensor.size) > _MOST_VALUES:
            raise _NotOfShapesError
        if tensor.dtype not in ("f32", "s32", "s64", "boolean"):
            raise _NotOfShapesError
        if tensor.is_known:
            return _known(tensor)
        if not tensor.inputs:
            raise _NotOfShapesError
        values, denominator = self._result(tensor, *map(self.ratio, tensor.inputs))
        values = np.asarray(values, object)
        if tensor.dtype in _EXACT_UP_TO and not require_exact(self.check, values, tensor.dtype):
            raise _NotOfShapesError
        return _Ratio(values, denominator)

    def _result(self, tensor: Tensor, *ratios: _Ratio) -> _Ratio:
        op, a, b = tensor.op, ratios[0], ratios[-1]
        common = math.lcm(*(each.denominator for each in ratios))
        values = [each.over(common) for each in ratios]
        if isinstance(op, TypeCast) and op.dtype != "boolean":
            if op.dtype != "f32" and common != 1:
                raise _NotOfShapesError
            return a
        if isinstance(op, Floor | Ceil):
            return _Ratio((a.numerators + (common - 1) * isinstance(op, Ceil)) // common)
        if isinstance(op, Concat | Slice | StaticReshape | Broadcast):
            return _Ratio(op.fold(*values), common)
        if isinstance(op, Gather) and tensor.inputs[1].is_constant:
            return _Ratio(op.fold(a.numerators, tensor.inputs[1].value), a.denominator)
        # A fraction such as 1/3 is inexact in f32. Rounding it is safe, but further arithmetic is
        # not.
        if common.bit_count() != 1 or isinstance(op, Gather):
            raise _NotOfShapesError
        if isinstance(op, Add | Subtract):
            return _Ratio(op.fold(*values), common)
        if isinstance(op, Multiply):
            return _Ratio(a.numerators * b.numerators, a.denominator * b.denominator)
        if isinstance(op, Divide) and tensor.dtype == "f32" and (tensor.inputs[1].scalar or 0) > 0:
            scaled = np.asarray(a.numerators * b.denominator, object)
            return _Ratio(
                scaled.reshape(dims.static(tensor.shape)), a.denominator * b.numerators.item()
            )
        if isinstance(op, Equal):
            return _Ratio(np.frompyfunc(self._equal, 2, 1)(*values))
        if op.fold and op.folds_symbolic and tensor.dtype != "f32":
            return _Ratio(op.fold(*values))
        raise _NotOfShapesError

    def _equal(self, a: Dim, b: Dim) -> bool:
        """Exporters compare a shape with -1 to find placeholders, which a real size never is.

        Where that cannot be proved, as for `length - 2`, it becomes a constraint on the run.
        """
        if a == b or (isinstance(a, int) and isinstance(b, int)):
            return a == b
        other = b if a == -1 else a
        if not self._assume or -1 not in (a, b) or dims.estimate(other) < 0:
            raise _NotOfShapesError
        self.check.at_least(f"the size {other}", other, 0)
        return False


def as_symbolic(
    check: Checks, tensor: Tensor, *, truncate: bool = False, assume: bool = False
) -> Tensor | None:
    """The same values as a known s64 tensor, if they are whole and depend on shapes alone.

    The constraints under which they are the same go to `check`. `assume` is for callers that
    cannot compute the values at run time: it also allows constraints that decide a comparison.
    """
    evaluator = _Evaluator(assume)
    try:
        numerators, denominator = evaluator.ratio(tensor)
    except _NotOfShapesError:
        return None
    if denominator != 1 and not truncate:
        return None
    check.deferred += evaluator.check.deferred
    divide = np.frompyfunc(dims.divide_toward_zero, 2, 1)
    return constant(np.asarray(divide(numerators, denominator), object))
