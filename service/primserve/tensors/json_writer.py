"""Writes JSON that holds arrays, in pieces that each hold the interpreter's lock only briefly."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import orjson

from primserve.formats.values import in_numpy_type
from primserve.native import Array

# orjson writes this many in about a millisecond.
PIECE_VALUES = 16 * 1024


def count_values(arrays: Iterable[Array]) -> int:
    """The numbers and the lists of their JSON. An empty array may have any number of lists.

    Two characters of a string count as one value, which is the least text that a number takes.
    """
    count = 0
    for array in arrays:
        count, level = count + 1, 1
        for size in array.shape:
            level *= size
            count += level
        if array.dtype.hasobject:
            count += sum(map(len, array.flat)) // 2
    return count


def _as_text(array: Array) -> orjson.Fragment:
    """For what orjson cannot write itself: strings, bf16, rank 0, strides, non-finite values."""
    if array.dtype == object:
        return orjson.Fragment(orjson.dumps(array.tolist()))
    array = np.asarray(in_numpy_type(array), order="C")
    names = [
        b'"Infinity"' if value > 0 else b'"-Infinity"' if value < 0 else b'"NaN"'
        for value in array[~np.isfinite(array)].tolist()
    ]
    text = orjson.dumps(array if array.ndim else array[()], option=orjson.OPT_SERIALIZE_NUMPY)
    return orjson.Fragment(text.replace(b"null", b"%b") % tuple(names))


def write_whole(document: Any) -> bytes:
    """Arrays become nested lists, with the shortest digits that give each number back."""
    text = orjson.dumps(document, _as_text, orjson.OPT_SERIALIZE_NUMPY)
    # orjson writes null for all three non-finite values.
    return orjson.dumps(document, _as_text) if b"null" in text else text


def _array_pieces(array: Array) -> Iterator[bytes]:
    if (count := count_values([array])) <= PIECE_VALUES or not array.ndim:
        yield write_whole(array)
        return
    rows = PIECE_VALUES * len(array) // count
    for start in range(0, len(array), rows or 1):
        yield b"," if start else b"["
        if rows:
            yield write_whole(array[start : start + rows])[1:-1]
        else:
            yield from _array_pieces(array[start, ...])
    yield b"]"


def write_pieces(document: Any) -> Iterator[bytes]:
    """The text of `write_whole`, for a document whose arrays may be large."""
    if isinstance(document, np.ndarray):
        yield from _array_pieces(document)
    elif document and isinstance(document, dict):
        for index, (key, member) in enumerate(document.items()):
            yield b"%b%b:" % (b"," if index else b"{", orjson.dumps(key))
            yield from write_pieces(member)
        yield b"}"
    elif document and isinstance(document, list):
        for index, item in enumerate(document):
            yield b"," if index else b"["
            yield from write_pieces(item)
        yield b"]"
    else:
        yield orjson.dumps(document)
