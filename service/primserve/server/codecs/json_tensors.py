"""JSON whose tensors go straight between text and arrays, with no Python object per number."""

import math
from typing import Any

import numpy as np
import orjson
import simdjson

from primserve.errors import InputError
from primserve.formats.json_text import parse_json
from primserve.native import Array

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

# Values outside tensors. No honest request comes near, and each costs a Python object.
_MOST_VALUES = 100_000


class _IrregularError(Exception):
    """The text holds something that only the slow way can read, or can explain."""


class _Reader:
    """Turns either parser's document into plain Python, in which tensors may be arrays."""

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._values = 0
        self.arrays = 0

    def value(self, node: Any, depth: int = 1, holds_tensors: bool = False) -> Any:
        """A tensor is the `data` of an object, or any member of the object `inputs`."""
        self._values += 1
        if self._values > _MOST_VALUES:
            raise InputError(f"the JSON has more than {_MOST_VALUES} values outside its tensors")
        if isinstance(node, simdjson.Array | list):
            self._check_depth(depth)
            self.arrays += 1
            return [self.value(item, depth + 1) for item in node]
        if not isinstance(node, simdjson.Object | dict):
            return node
        self._check_depth(depth)
        if len(node) > _MOST_VALUES // 100:  # simdjson finds a key by walking through them all
            raise InputError(f"a JSON object has more than {_MOST_VALUES // 100} keys")
        members = {
            key: self._tensor(node[key], depth + 1)
            if holds_tensors or key == "data"
            else self.value(node[key], depth + 1, key == "inputs")
            for key in node
        }
        if len(members) != len(node):
            raise _IrregularError
        return members

    def _tensor(self, node: Any, depth: int) -> Any:
        if isinstance(node, simdjson.Array):
            return self._array(node, depth)
        if isinstance(node, list):
            self._check_depth(depth)
            return [x if type(x) in (float, int) else self._tensor(x, depth + 1) for x in node]
        return _NON_FINITE.get(node, node) if isinstance(node, str) else self.value(node, depth)

    def _array(self, node: simdjson.Array, depth: int) -> Array:
        shape = [len(node)]
        level: list[Any] = [node]
        while shape[-1] and isinstance(first := level[0][0], simdjson.Array):
            self._check_depth(depth + len(shape))
            self.arrays += len(level)
            shape.append(len(first))
            level = [row for rows in level for row in rows]
            if any(type(row) is not simdjson.Array or len(row) != shape[-1] for row in level):
                raise _IrregularError
        self._check_depth(depth)
        self.arrays += len(level)
        numbers = _numbers(node)
        if len(level) == 1:
            shape[-1] = numbers.size  # `len` stops counting at 2**24
        return numbers.reshape(shape)

    def _check_depth(self, depth: int) -> None:
        if depth > self._max_depth:
            limit = self._max_depth
            raise InputError(f"the JSON is nested more than {limit} deep (--max-json-depth)")


def _numbers(node: simdjson.Array) -> Array:
    try:
        return np.frombuffer(node.as_buffer(of_type="i"), np.int64)
    except (TypeError, ValueError):
        return np.frombuffer(node.as_buffer(of_type="d"), np.float64)


def _count_brackets(text: bytes) -> int:
    if len(text) < 4096:  # beyond this, NumPy's vector loop repays the cost of calling it
        return text.count(b"[")
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("[")))


def read_object(text: bytes, max_depth: int) -> dict[str, Any]:
    if not text:
        raise InputError("expected a JSON object, got an empty body")
    try:
        reader = _Reader(max_depth)
        document = reader.value(simdjson.Parser().parse(text))
        # A buffer flattens whatever is nested in a row, which only a bracket to spare betrays.
        if reader.arrays != _count_brackets(text):
            raise _IrregularError
    except (_IrregularError, ValueError, TypeError, KeyError, RuntimeError):
        document = _Reader(max_depth).value(parse_json(text, InputError))
    if not isinstance(document, dict):
        raise InputError(f"expected a JSON object, got {repr(document)[:40]}")
    return document


def write_array(array: Array) -> orjson.Fragment:
    """Nested lists, with the shortest digits that give each number back."""
    text = orjson.dumps(array if array.ndim else array[()], option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return orjson.Fragment(text)
    # orjson writes null for all three non-finite values.
    names = [
        b'"Infinity"' if value > 0 else b'"-Infinity"' if value < 0 else b'"NaN"'
        for value in array[~np.isfinite(array)].tolist()
    ]
    return orjson.Fragment(text.replace(b"null", b"%b") % tuple(names))
