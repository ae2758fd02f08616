"""JSON whose large tensors go straight between text and arrays, with no object per number."""

from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import simdjson

from primserve.errors import InputError
from primserve.formats.json_text import parse_json
from primserve.formats.values import in_numpy_type
from primserve.native import Array

# Values outside tensors. No honest request comes near, and each costs a Python object.
_MOST_VALUES = 100_000
# simdjson finds a key by walking through them all.
_MOST_KEYS = 1000

# Up to here, orjson's object per number costs less than setting up simdjson and its buffers.
_SHORT_TEXT = 4096

# orjson makes a double of an integer beyond 64 bits. Only those just below -2**63 would then pass
# for one that fits, and they all begin like this.
_NEAR_LEAST_INTEGER = b"-922337203685477"

_ARRAYS = (simdjson.Array, list)
_CONTAINERS = {simdjson.Object, dict, *_ARRAYS}


class _IrregularError(Exception):
    """The text holds something that only the slow way can read, or can explain."""


class _Reader:
    """Turns any parser's document into plain Python, in which tensors may be arrays."""

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._values = self.arrays = self.keys = 0

    def value(self, node: Any, depth: int = 1, key: str = "") -> Any:
        """A tensor is the `data` of an object, or any member of the object `inputs`."""
        if type(node) not in _CONTAINERS:
            return node
        self._values += len(node)
        if self._values > _MOST_VALUES:
            raise InputError(f"the JSON has more than {_MOST_VALUES} values outside its tensors")
        if depth > self._max_depth:
            raise self._too_deep()
        if type(node) in _ARRAYS:
            self.arrays += 1
            return [self.value(item, depth + 1) for item in node]
        if len(node) > _MOST_KEYS:
            raise InputError(f"a JSON object has more than {_MOST_KEYS} keys")
        self.keys += len(node)
        members = {}
        for name in node:
            if name in members:
                raise _IrregularError
            member = node[name]
            if type(member) in _ARRAYS and (key == "inputs" or name == "data"):
                members[name] = self._tensor(member, depth)
            else:
                members[name] = self.value(member, depth + 1, name)
        return members

    def _tensor(self, node: Any, depth: int) -> Any:
        shape, first = [], node
        while type(first) in _ARRAYS:
            shape.append(len(first))
            first = first[0] if shape[-1] else None
        if depth + len(shape) > self._max_depth:
            raise self._too_deep()
        if type(node) is list:
            return node
        self.arrays += _count_regular_arrays(node, shape)
        # `len` stops counting at 2**24, so the length of a lone row is left for NumPy to find.
        return _numbers(node, first).reshape([*shape[:-1], -1] if set(shape[:-1]) <= {1} else shape)

    def _too_deep(self) -> InputError:
        return InputError(f"the JSON is nested more than {self._max_depth} deep (--max-json-depth)")


def _count_regular_arrays(node: simdjson.Array, shape: list[int]) -> int:
    level: list[Any] = [node]
    count = 1
    for extent in shape[1:]:
        level = [row for rows in level for row in rows]
        if any(type(row) is not simdjson.Array or len(row) != extent for row in level):
            raise _IrregularError
        count += len(level)
    return count


def _numbers(node: simdjson.Array, first: object) -> Array:
    """Integers stay exact."""
    if type(first) is int:
        with suppress(TypeError, ValueError):
            return np.frombuffer(node.as_buffer(of_type="i"), np.int64)
    doubles = np.frombuffer(node.as_buffer(of_type="d"), np.float64)
    if max(doubles.max(initial=0), -doubles.min(initial=0)) >= 2**53:
        magnitudes = np.abs(doubles)
        if ((magnitudes >= 2**53) & (magnitudes <= 2**63)).any():  # perhaps a rounded integer
            raise _IrregularError
    return doubles


def _read_quickly(text: bytes, reader: _Reader) -> Any:
    if len(text) <= _SHORT_TEXT:
        document = reader.value(orjson.loads(text))
        # Of two equal keys orjson keeps the last, which only a colon to spare betrays.
        is_whole = reader.keys == text.count(b":") and _NEAR_LEAST_INTEGER not in text
    else:
        document = reader.value(simdjson.Parser().parse(text))
        # A buffer flattens whatever is nested in a row, which only a bracket to spare betrays.
        is_whole = reader.arrays == np.count_nonzero(np.frombuffer(text, np.uint8) == ord("["))
    if not is_whole:
        raise _IrregularError
    return document


def _read_slowly(text: bytes) -> Any:
    # Functions written in Python let other threads have the interpreter during a long parse.
    return parse_json(text, InputError, parse_float=lambda s: float(s), parse_int=lambda s: int(s))


def read_object(text: bytes, max_depth: int) -> dict[str, Any]:
    if not text:
        raise InputError("expected a JSON object, got an empty body")
    try:
        document = _read_quickly(text, _Reader(max_depth))
    except (_IrregularError, ValueError, TypeError, KeyError, RuntimeError):
        document = _Reader(max_depth).value(_read_slowly(text))
    if type(document) is not dict:
        raise InputError(f"expected a JSON object, got {repr(document)[:40]}")
    return document


def _name_non_finite(array: Array) -> orjson.Fragment:
    array = in_numpy_type(array)
    names = [
        b'"Infinity"' if value > 0 else b'"-Infinity"' if value < 0 else b'"NaN"'
        for value in array[~np.isfinite(array)].tolist()
    ]
    text = orjson.dumps(array if array.ndim else array[()], option=orjson.OPT_SERIALIZE_NUMPY)
    return orjson.Fragment(text.replace(b"null", b"%b") % tuple(names))


def write(document: Any) -> bytes:
    """Arrays become nested lists, with the shortest digits that give each number back."""
    # orjson writes null for all three non-finite values, and has no form for an array of rank 0.
    text = orjson.dumps(document, _name_non_finite, orjson.OPT_SERIALIZE_NUMPY)
    return orjson.dumps(document, _name_non_finite) if b"null" in text else text
