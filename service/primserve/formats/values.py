"""Numbers and strings as users write them, to and from the arrays that models read."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, filterfalse
from typing import Any

import numpy as np

from primserve.native import ALL_FLOATS, DTYPES, SMALL_TYPES, WIDER_TYPES, Array

# JSON has no numbers for these.
_NON_FINITE = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}

# The integers that a double cannot hold exactly.
_LONG = ("s64", "u64")

_FOREIGN_TYPES = {
    DTYPES[name]: DTYPES[wider] for name, wider in WIDER_TYPES.items() if name != "f16"
}

_Locate = Callable[[int, tuple[int, ...]], Sequence[Any]]


def _as_number(value: Any, is_float: bool) -> Any:
    # NumPy has no type for an integer beyond 64 bits, which is how JavaScript writes 1e20.
    if is_float and type(value) is int and abs(value) <= sys.float_info.max:
        return float(value)
    return _NON_FINITE.get(value, value) if isinstance(value, str) else value


def _holds_text(value: Any) -> bool:
    level = [value]
    while str not in (kinds := set(map(type, level))):
        if list not in kinds:
            return False
        lists = level if len(kinds) == 1 else (each for each in level if type(each) is list)
        level = [*chain.from_iterable(lists)]
    return True


def in_numpy_type(array: Array) -> Array:
    """Widens bf16 and the small types, which is exact, for .npy and JSON writers that lack them."""
    wider = _FOREIGN_TYPES.get(array.dtype)
    return array if wider is None else array.astype(wider)


def to_array(
    value: Any, dtype: str, failure: type[Exception], locate: _Locate = np.unravel_index
) -> Array:
    """An aligned, row-major array of the type. Only floats may lose digits on the way.

    `locate` turns a flat index and a shape into the index that a message shows.
    """
    if dtype == "string":
        return _to_strings(value, failure, locate)
    try:
        # Left to itself, NumPy would make every element as wide as the longest string.
        array = np.asarray(value, object if type(value) is list and _holds_text(value) else None)
        if array.dtype == np.float64 and dtype in _LONG and not isinstance(value, np.ndarray):
            array = _exact_integers(value, array, dtype)
        if array.dtype.kind in "UO":
            numbers = np.frompyfunc(_as_number, 2, 1)(
                np.asarray(value, object), dtype in ALL_FLOATS
            )
            if _holds_text(listed := np.asarray(numbers, object).tolist()):
                raise failure(f"expected {dtype} numbers, got text")
            array = np.array(listed)
    except (ValueError, TypeError):
        raise failure("expected a rectangular array of numbers") from None
    if array.dtype != DTYPES[dtype]:
        array = _converted(array, dtype, failure, locate)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _as_string(value: Any) -> str:
    """Raises UnicodeError for bytes that are not UTF-8, and for a lone surrogate."""
    if not isinstance(value, str | bytes):
        raise TypeError
    return (value.encode() if isinstance(value, str) else value).decode()


def _to_strings(value: Any, failure: type[Exception], locate: _Locate) -> Array:
    try:
        array = np.asarray(value, object, order="C")
    except ValueError:
        raise failure("expected a rectangular array of strings") from None
    with suppress(TypeError, UnicodeError):  # the usual case, in which nothing is to change
        for text in filterfalse(str.isascii, array.flat):
            text.encode()
        return array
    strings = np.empty(array.size, object)
    for position, each in enumerate(array.flat):
        try:
            strings[position] = _as_string(each)
        except (TypeError, UnicodeError) as error:
            if isinstance(each, list | tuple | np.ndarray):
                raise failure("expected a rectangular array of strings") from None
            index = list(map(int, locate(position, array.shape)))
            if isinstance(error, UnicodeError):
                raise failure(f"the string at {index} is not valid UTF-8") from None
            raise failure(f"expected strings, got {each!r:.40} at {index}") from None
    return strings.reshape(array.shape)


def _exact_integers(value: Any, doubles: Array, dtype: str) -> Array:
    """One float in a list turns all of it into doubles, which would round the large integers."""
    limits = np.iinfo(DTYPES[dtype])
    if not (doubles == np.rint(doubles).clip(float(limits.min), float(limits.max))).all():
        return doubles
    try:
        return np.asarray(value, object).astype(DTYPES[dtype])
    except OverflowError:
        return np.asarray(value, object)


def _lost(given: Array, converted: Array, dtype: str) -> Array:
    if dtype in ALL_FLOATS:
        return np.asarray(np.isinf(converted) & np.isfinite(given))
    if dtype not in SMALL_TYPES:
        return np.asarray(converted != given)
    # Some small floats saturate, so only an exact value shows that nothing was out of range.
    held = in_numpy_type(converted)
    return np.asarray((held != given.astype(np.float32)) & ~(np.isnan(held) & np.isnan(given)))


def _converted(array: Array, dtype: str, failure: type[Exception], locate: _Locate) -> Array:
    array = in_numpy_type(array)
    if array.dtype.kind not in "biuf":
        found = {"U": "text", "S": "bytes", "c": "complex numbers"}.get(array.dtype.kind)
        others = (repr(each)[:40] for each in array.flat if not isinstance(each, int | float))
        found = found or next(others, "an integer too large for 64 bits")
        raise failure(f"expected {dtype} numbers, got {found}")
    if dtype == "f32":
        # The usual case, in which the CPU's overflow flag saves three passes over the values.
        with suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
            return array.astype(np.float32, order="C")
    with np.errstate(all="ignore"):
        converted = array.astype(DTYPES[dtype], order="C")
        lost = _lost(array, converted, dtype)
    if lost.any():
        first = int(lost.argmax())
        index = list(map(int, locate(first, array.shape)))
        raise failure(f"expected {dtype} values, got {array.flat[first]} at {index}")
    return converted
