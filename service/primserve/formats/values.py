"""Numbers as users write them, to and from the arrays that kernels read."""

import sys
from typing import Any

import numpy as np

from primserve.native import DTYPES, FLOATS, Array

# JSON has no numbers for these.
_NON_FINITE = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}


def _as_number(value: Any, is_float: bool) -> Any:
    # NumPy has no type for an integer beyond 64 bits, which is how JavaScript writes 1e20.
    if is_float and type(value) is int and abs(value) <= sys.float_info.max:
        return float(value)
    return _NON_FINITE.get(value, value) if isinstance(value, str) else value


def in_numpy_type(array: Array) -> Array:
    """Converts bf16 to f32, which is exact, because .npy and JSON writers do not know bf16."""
    return array.astype(np.float32) if array.dtype == DTYPES["bf16"] else array


def to_array(value: Any, dtype: str, failure: type[Exception]) -> Array:
    """An aligned, row-major array of the type. Only floats may lose digits on the way."""
    try:
        array = np.asarray(value)
        if array.dtype == np.float64 and dtype == "s64" and not isinstance(value, np.ndarray):
            array = _exact_integers(value, array)
        if array.dtype.kind in "UO":
            numbers = np.frompyfunc(_as_number, 2, 1)(np.asarray(value, object), dtype in FLOATS)
            array = np.array(np.asarray(numbers).tolist())
    except (ValueError, TypeError):
        raise failure("expected a rectangular array of numbers") from None
    if array.dtype != DTYPES[dtype]:
        array = _converted(array, dtype, failure)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _exact_integers(value: Any, doubles: Array) -> Array:
    """One float in a list turns all of it into doubles, which would round the large integers."""
    if not ((doubles == np.rint(doubles)) & (np.abs(doubles) <= 2**63)).all():
        return doubles
    try:
        return np.asarray(value, object).astype(np.int64)
    except OverflowError:
        return np.asarray(value, object)


def _converted(array: Array, dtype: str, failure: type[Exception]) -> Array:
    array = in_numpy_type(array)
    if array.dtype.kind not in "biuf":
        found = {"U": "text", "S": "bytes", "c": "complex numbers"}.get(array.dtype.kind)
        strays = (repr(each)[:40] for each in array.flat if not isinstance(each, int | float))
        found = found or next(strays, "an integer too large for 64 bits")
        raise failure(f"expected {dtype} numbers, got {found}")
    with np.errstate(all="ignore"):
        converted = array.astype(DTYPES[dtype])
        lost = np.isinf(converted) & np.isfinite(array) if dtype in FLOATS else converted != array
    if lost.any():
        index = np.argwhere(lost)[0].tolist()
        raise failure(f"expected {dtype} values, got {array[*index]} at {index}")
    return converted
