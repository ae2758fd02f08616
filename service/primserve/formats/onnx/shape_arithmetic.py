"""Evaluates shape arithmetic symbolically, where it passes through floats, s32 or a comparison."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from primserve.errors import UnsupportedError
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim, Expr, Shape
from primserve.graph.graph import sizes_in
from primserve.graph.op import Op
from primserve.graph.ops import binary
from primserve.graph.ops.binary import Add, Divide, Equal, Multiply, Select, Subtract
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Ceil, Floor
from primserve.graph.ops.host import is_on_host
from primserve.graph.ops.indexing import Gather, Slice
from primserve.graph.ops.layout import Broadcast, Concat, StaticReshape
from primserve.graph.ops.resampling import FINEST_FRACTION
from primserve.graph.tensor import Tensor, constant
from primserve.native import DTYPES, MAX_RANK, Array

# Real shape arithmetic is a handful of ops deep, and its longest list is the pads of each axis.
_MOST_OPS, _MOST_VALUES = 64, 2 * MAX_RANK
# Up to these magnitudes, a type holds every integer.
_EXACT_UP_TO = {"f32": 2**24, "s32": 2**31 - 1}
# A value that overflows its type even when every free dimension is this small is not a size, but a
# hash or the like. It is computed at run time.
_SMALL_SIZE = 16


# Gives an integer tensor's values as sizes that the run will read from it.
Reader = Callable[[Tensor], Shape]

# As 1 or 0, of the difference of the operands.
_COMPARISONS: dict[type[Op], Callable[[Dim], Dim]] = {
    Equal: dims.is_zero,
    binary.NotEqual: lambda difference: 1 - dims.is_zero(difference),
    binary.Greater: dims.is_positive,
    binary.GreaterEqual: lambda difference: dims.is_positive(difference + 1),
    binary.Less: lambda difference: dims.is_positive(-difference),
    binary.LessEqual: lambda difference: dims.is_positive(1 - difference),
}


class _Ratio(NamedTuple):
    numerators: Array
    denominator: int = 1

    def over(self, denominator: int) -> Array:
        return np.asarray(self.numerators * (denominator // self.denominator), object)


class _NotOfShapesError(Exception):
    pass


def _each(function: Callable[..., Dim], *values: Array) -> _Ratio:
    return _Ratio(np.asarray(np.frompyfunc(function, len(values), 1)(*values), object))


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


def _is_short(tensor: Tensor) -> bool:
    size = tensor.size
    return isinstance(size, int) and size <= _MOST_VALUES and not sizes_in(tensor.shape)


def _stays_simple(tensor: Tensor) -> bool:
    """Whether the op is worth following on values that a run reads. If not, its result is read."""
    op = tensor.op
    if isinstance(op, Concat | Slice | StaticReshape | Broadcast | Gather | Select):
        return True
    return tensor.dtype == "boolean" or (
        tensor.dtype == "s64" and isinstance(op, Add | Subtract | TypeCast)
    )


class _Evaluator:
    """Computes a tensor's values from the free dimensions, and from values that it may `read`."""

    def __init__(self, assume: bool, read: Reader | None) -> None:
        self.check, self._assume, self._read = Checks(), assume, read
        self._ops_left, self._reads = _MOST_OPS, 0

    def ratio(self, tensor: Tensor, is_root: bool = False) -> _Ratio:
        constraints = len(self.check.deferred)
        try:
            return self._computed(tensor)
        except (_NotOfShapesError, UnsupportedError):
            is_short = is_root or (_is_short(tensor) and not tensor.is_known)
            kind = DTYPES[tensor.dtype].kind if tensor.dtype in DTYPES else ""
            if not (self._read and is_short and kind in ("i", "u", "b")):
                raise _NotOfShapesError from None
        del self.check.deferred[constraints:]
        self._reads += 1
        return _Ratio(np.array(self._read(tensor), object).reshape(dims.static(tensor.shape)))

    def _computed(self, tensor: Tensor) -> _Ratio:
        self._ops_left -= 1
        if self._ops_left < 0 or not _is_short(tensor):
            raise _NotOfShapesError
        if tensor.dtype not in ("f32", "s32", "s64", "boolean"):
            raise _NotOfShapesError
        if tensor.is_known:
            return _known(tensor)
        if not tensor.inputs or is_on_host(tensor) or sizes_in(tensor.op):
            raise _NotOfShapesError
        reads = self._reads
        ratios = [*map(self.ratio, tensor.inputs)]
        if (is_read := self._reads > reads) and not _stays_simple(tensor):
            raise _NotOfShapesError
        values, denominator = self._result(tensor, *ratios)
        values = np.asarray(values, object)
        may_round = tensor.dtype in _EXACT_UP_TO and not is_read
        if may_round and not require_exact(self.check, values, tensor.dtype):
            raise _NotOfShapesError
        return _Ratio(values, denominator)

    def _result(self, tensor: Tensor, *ratios: _Ratio) -> _Ratio:
        op, a, b = tensor.op, ratios[0], ratios[-1]
        common = math.lcm(*(each.denominator for each in ratios))
        values = [each.over(common) for each in ratios]
        if op == TypeCast("boolean"):
            return _each(partial(self._compare, binary.NotEqual, 0), a.numerators)
        if isinstance(op, TypeCast):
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
        if type(op) in _COMPARISONS:
            return _each(partial(self._compare, type(op)), *values)
        if isinstance(op, Select):
            return _each(dims.select, a.numerators, *values[1:])._replace(denominator=common)
        if op.fold and op.folds_symbolic and tensor.dtype != "f32":
            return _Ratio(op.fold(*values))
        raise _NotOfShapesError

    def _compare(self, op: type[Op], a: Dim, b: Dim) -> Dim:
        other = b if a == -1 else a
        if self._assume and op is Equal and -1 in (a, b) and dims.estimate(other) >= 0:
            self.check.at_least(f"the size {other}", other, 0)
            return 0
        result = _COMPARISONS[op](a - b)
        # The formula is long, so a tensor is as good, unless the caller must have sizes.
        if isinstance(result, Expr) and not self._read:
            raise _NotOfShapesError
        return result


def as_symbolic(
    check: Checks,
    tensor: Tensor,
    *,
    truncate: bool = False,
    assume: bool = False,
    read: Reader | None = None,
) -> Tensor | None:
    """The same values as a known s64 tensor, if they are whole and depend on shapes alone.

    The constraints under which they are the same go to `check`. With `read`, it works for any
    integers. Exporters compare a shape with -1 to find placeholders, which a real size never is.
    With `assume`, that is a constraint where it cannot be proved, as for `length - 2`.
    """
    evaluator = _Evaluator(assume, read)
    try:
        numerators, denominator = evaluator.ratio(tensor, is_root=True)
    except _NotOfShapesError:
        return None
    if denominator != 1 and not truncate:
        return None
    check.deferred += evaluator.check.deferred
    divide = np.frompyfunc(dims.divide_toward_zero, 2, 1)
    return constant(np.asarray(divide(numerators, denominator), object))
