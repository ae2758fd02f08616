"""The long arrays and strings of a JSON text, which stay text until their reader is known.

They are read in pieces, so that neither the memory on the way nor the time for which a parser holds
the interpreter's lock grows with their length.
"""

import binascii
import io
import json
import math
import re
import string
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import simdjson

from primserve.errors import InputError
from primserve.formats.json_text import diagnose, without_repeats
from primserve.formats.values import to_array
from primserve.ledger import Charge, bytes_held, string_bytes
from primserve.native import ALL_FLOATS, DTYPES, Array

# simdjson reads this much in 0.2 ms and within the L2 cache, and `json` in 10 ms at worst.
PIECE = 128 * 1024

# A piece ends at a comma, so it may be longer, but no writer of JSON goes on for this long.
_LONGEST_PIECE = 2**20

# The most that `json` allocates for a byte of an array, which is for `[],`.
_OBJECT_BYTES = 32

_STARTS_EMPTY = re.compile(rb"[\[\s]*+]")
# The brackets and commas alone show an array's shape.
_NOT_MARKS = bytes(set(range(256)) - set(b"[],"))
_NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/=".encode()))
_WHOLE_ESCAPES = re.compile(rb"(?:[^\\]++|\\u.{4}|\\[^u])*+", re.DOTALL)

_STRING_PART = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_STRING = re.compile(b'"%b"' % _STRING_PART.pattern, re.DOTALL)
_WHOLE_ITEMS = re.compile(rb'(?:[^",]*+(?:%b[^",]*+)?+,)++' % _STRING.pattern, re.DOTALL)
# A string that a colon follows is the next key.
_STRING_ITEMS = re.compile(rb"(?:[\[\],\s]++|%b(?=\s*+[],]))*+" % _STRING.pattern, re.DOTALL)
_AFTER_ITEM = re.compile(rb"\s*+[],]")


def too_deep(max_depth: int) -> InputError:
    return InputError(f"the JSON is nested more than {max_depth} deep (--max-json-depth)")


def invalid(text: bytes, position: int, cause: str) -> InputError:
    line, column = text.count(b"\n", 0, position) + 1, position - text.rfind(b"\n", 0, position)
    return InputError(f"invalid JSON at line {line}, column {column}: {cause}")


def end_of_string(text: bytes, at: int) -> int:
    """The position after the closing quote, given the one after the opening quote."""
    while (part := _STRING_PART.match(text, at, at + PIECE)) and part.end() > at:
        at = part.end()
    if not text.startswith(b'"', at):
        raise invalid(text, at, "the text is cut off")
    return at + 1


def end_of_strings(text: bytes, at: int) -> int:
    """The position of the first thing that no array of strings holds."""
    while True:
        while (items := _STRING_ITEMS.match(text, at, at + PIECE)) and items.end() > at:
            at = items.end()
        if not text.startswith(b'"', at):
            return at
        if not _AFTER_ITEM.match(text, after := end_of_string(text, at + 1)):
            return at
        at = after


def parse_excerpt(excerpt: bytes, text: bytes, locate: Callable[[int], int]) -> Any:
    """`locate` maps a position in the excerpt to the one in the text, which a message shows."""
    try:
        return json.loads(excerpt.decode(), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        position, cause = diagnose(error)
        raise invalid(text, locate(len(error.doc[:position].encode())), cause) from None
    except RecursionError:
        raise InputError("invalid JSON: it is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"invalid JSON: {error}") from None


def _regular_shape(marks: bytes, rank: int) -> list[int] | None:
    """The shape whose brackets and commas these are, if any. `[]` counts as one value here."""
    shape: list[int] = []
    view, item_size = memoryview(marks), 0
    for start in reversed(range(rank)):
        # The first array of this depth must repeat its first item, which is known to be regular.
        end = marks.find(b"]" * (rank - start)) + rank - start
        count, rest = divmod(end - start - 1, item_size + 1)
        first, second = start + 1, start + item_size + 2
        if rest or count < 1 or (count > 1 and marks[second - 1] != ord(",")):
            return None
        if count > 1 and not marks.startswith(view[second : end - 1], first):
            return None
        shape.insert(0, count)
        item_size = end - start
    return shape if item_size == len(marks) else None


class ArraySpan:
    """Nested arrays of numbers, from `start` to `end` of a text. `shape` is None if ragged."""

    def __init__(self, text: bytes, start: int, end: int, max_depth: int, charge: Charge) -> None:
        self._text, self.start, self.end = text, start, end
        # Each piece's start and end, and the arrays that are open there.
        self._pieces: list[tuple[int, int, int, int]] = []
        marks, depth = io.BytesIO(), 0
        with Charge() as scratch:
            while start < end:
                stop, outside_strings = self._next_piece(start)
                found = outside_strings.translate(None, _NOT_MARKS)
                scratch.grow(len(found))
                marks.write(found)
                before, depth = depth, depth + found.count(b"[") - found.count(b"]")
                if depth > max_depth:
                    raise too_deep(max_depth)
                self._pieces.append((start, stop, before, depth))
                start = stop + 1
            self.is_closed = depth == 0
            head = marks.getvalue()[: max_depth + 1]
            self.rank = len(head) - len(head.lstrip(b"["))
            self.shape = _regular_shape(marks.getvalue(), self.rank)
        if self.shape and _STARTS_EMPTY.match(text, self.start):
            self.shape[-1] = 0
        self._charge = charge

    def __repr__(self) -> str:
        return "[...]"

    def _next_piece(self, start: int) -> tuple[int, bytes]:
        """Where a piece stops, at a comma or the end, and its text up to and including that."""
        stop = self._next_comma(start + PIECE)
        if stop - start > _LONGEST_PIECE:
            raise invalid(self._text, start, f"expected a comma within {_LONGEST_PIECE} bytes")
        return stop, self._text[start : min(stop + 1, self.end)]

    def _next_comma(self, start: int) -> int:
        return comma if (comma := self._text.find(b",", start, self.end)) >= 0 else self.end

    def to_array(self, dtype: str) -> Array:
        """Converts the values straight to the type, by the rules of `to_array`."""
        shape, filled, parser = self.shape or [0], 0, simdjson.Parser()
        self._charge.grow(math.prod(shape) * DTYPES[dtype].itemsize)
        array = np.empty(math.prod(shape), DTYPES[dtype])

        def locate(index: int, _: object) -> tuple[Any, ...]:
            return np.unravel_index(filled + index, shape)

        # The pieces of a ragged array are parsed too, since a slip of syntax may be the cause.
        for piece, offset in self._closed_pieces():
            values = self._values(parser, piece, offset, dtype)
            if filled + len(values) <= len(array):
                array[filled : filled + len(values)] = part = to_array(
                    values, dtype, InputError, locate
                )
                self._charge.grow(bytes_held(part) - part.nbytes)
            filled += len(values)
        if self.shape is None or filled != len(array):
            raise InputError(
                f"expected a rectangular array of {'strings' if dtype == 'string' else 'numbers'}"
            )
        return array.reshape(shape)

    def _closed_pieces(self) -> Iterator[tuple[bytes, int]]:
        """Each piece as a JSON text of its own, and where that would begin in the whole."""
        for start, stop, before, after in self._pieces:
            middle = memoryview(self._text)[start:stop]
            yield b"".join((b"[" * before, middle, b"]" * after)), start - before

    def _values(self, parser: simdjson.Parser, piece: bytes, offset: int, dtype: str) -> Any:
        kind, numpy_type = ("d", np.float64) if dtype in ALL_FLOATS else ("i", np.int64)
        try:
            document: Any = parser.parse(piece)
            return np.frombuffer(document.as_buffer(of_type=kind), numpy_type)
        except (ValueError, TypeError, RuntimeError, AttributeError):
            pass  # it holds NaN, booleans, a number of another kind, or a fault to explain
        return self._objects(piece, offset, len(piece) * _OBJECT_BYTES)

    def _objects(self, piece: bytes, offset: int, most_bytes: int) -> list[Any]:
        with Charge(most_bytes):
            values = parse_excerpt(piece, self._text, offset.__add__)
            for _ in range(self.rank - 1 if self.shape else 0):
                values = chain.from_iterable(values)
            return [*values] if self.shape else []


class StringArraySpan(ArraySpan):
    """Nested arrays of strings, in which brackets and commas may be text."""

    def _next_piece(self, start: int) -> tuple[int, bytes]:
        text = self._text
        if items := _WHOLE_ITEMS.match(text, start, min(start + PIECE, self.end)):
            return items.end() - 1, _STRING.sub(b"", items[0])
        # The next item is the last, or is longer than a piece.
        quote = after = text.find(b'"', start, stop := self._next_comma(start))
        if quote >= 0:
            stop = self._next_comma(after := end_of_string(text, quote + 1))
        if stop - start - (after - quote) > _LONGEST_PIECE:
            raise invalid(text, start, f"expected a comma within {_LONGEST_PIECE} bytes")
        last = min(stop + 1, self.end)
        return stop, text[start:quote] + text[after:last] if quote >= 0 else text[start:last]

    def _values(self, parser: simdjson.Parser, piece: bytes, offset: int, dtype: str) -> Any:
        # Beyond the usual length a piece is one string, which is decoded and then parsed.
        most_bytes = (
            min(len(piece), PIECE) * _OBJECT_BYTES + len(piece) + string_bytes(2, 2 * len(piece))
        )
        return self._objects(piece, offset, most_bytes)


class StringSpan:
    """A string, from its opening quote at `start` to `end` of a text."""

    def __init__(self, text: bytes, start: int, end: int) -> None:
        self._text, self.start, self.end = text, start, end

    def __repr__(self) -> str:
        return '"..."'

    def decode_base64(self) -> bytes:
        """Raises ValueError. Like `base64.b64decode`, it skips line breaks."""
        result, left, start, end = io.BytesIO(), b"", self.start + 1, self.end - 1
        while start < end:
            # Some writers escape `/`, `+` or `=`, and a piece must not end within an escape.
            whole = _WHOLE_ESCAPES.match(self._text, start, min(start + PIECE, end))
            if not whole or not whole[0]:
                raise ValueError("a broken escape")
            left += json.loads(b'"%b"' % whole[0]).encode("ascii").translate(None, _NOT_BASE64)
            ready = len(left) - len(left) % 4
            result.write(binascii.a2b_base64(left[:ready]))
            left, start = left[ready:], whole.end()
        result.write(binascii.a2b_base64(left))
        return result.getvalue()
