"""Numbers as users write them, to and from the arrays that kernels read."""

from typing import Any

import numpy as np

from primserve.native import DTYPES, Array

# JSON has no numbers for these.
_NON_FINITE = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}
_from_text = np.frompyfunc(lambda each: _NON_FINITE.get(each, each), 1, 1)


def to_array(value: Any, dtype: str, failure: type[Exception]) -> Array:
    """An aligned, row-major array of the type. Only floats may lose digits on the way."""
    try:
        array = np.asarray(value)
        if array.dtype == np.float64 and dtype == "s64" and not isinstance(value, np.ndarray):
            array = _exact_integers(value, array)
        if array.dtype.kind == "U":
            array = np.array(np.asarray(_from_text(np.asarray(value, object))).tolist())
    except (ValueError, TypeError):
        raise failure("expected a rectangular array of numbers") from None
    if array.dtype != DTYPES[dtype]:
        array = _converted(array, dtype, failure)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _exact_integers(value: Any, doubles: Array) -> Array:
    """One float in a list turns all of it into doubles, which would round the large integers."""
    fit = (doubles == np.rint(doubles)) & (np.abs(doubles) < 2**63)
    return np.asarray(value, object).astype(np.int64) if fit.all() else doubles


def _converted(array: Array, dtype: str, failure: type[Exception]) -> Array:
    if array.dtype.kind not in "biuf":
        found = {"U": "text", "S": "bytes", "c": "complex numbers"}.get(array.dtype.kind)
        strays = (repr(each)[:40] for each in array.flat if not isinstance(each, int | float))
        found = found or next(strays, "an integer too large for 64 bits")
        raise failure(f"expected {dtype} numbers, got {found}")
    with np.errstate(all="ignore"):
        converted = array.astype(DTYPES[dtype])
        lost = np.isinf(converted) & np.isfinite(array) if dtype == "f32" else converted != array
    if lost.any():
        index = np.argwhere(lost)[0].tolist()
        raise failure(f"expected {dtype} values, got {array[*index]} at {index}")
    return converted


def to_json(array: Array) -> Any:
    """Nested lists, with text for the values that are not finite."""
    if array.dtype.kind != "f":
        return array.tolist()
    # Through text, to get the shortest digits that give back the same f32.
    values = array.astype(str).astype(np.float64).astype(object)
    values[np.isnan(array)] = "NaN"
    values[np.isposinf(array)] = "Infinity"
    values[np.isneginf(array)] = "-Infinity"
    return values.tolist()
