"""Cuts the long arrays and strings out of a JSON text, which leaves an outline of bounded size."""

import codecs
import io
import json
import re
import secrets
from bisect import bisect_right
from typing import Any

from primserve.errors import InputError
from primserve.ledger import Charge
from primserve.tensors.json_spans import (
    PIECE,
    ArraySpan,
    StringArraySpan,
    StringSpan,
    end_of_string,
    end_of_strings,
    invalid,
    parse_excerpt,
)

# Values outside tensors. No honest request comes near, and each costs a Python object.
MOST_VALUES = 100_000
# Their text, without padding. `json` reads this much in 40 ms at worst.
_MOST_BYTES = 4 * 2**20

# A value brings at most a comma, a bracket, a key and a string.
_TOKENS_PER_VALUE = 4
# What a token and a byte of the outline come to, once parsed, checked and quoted in a message.
_TOKEN_COST, _BYTE_COST = 256, 24

_STRING_OR_ARRAY = re.compile(rb'["\[]')
# A shorter array is quicker to parse than to cut out.
_SHORT_ARRAY = 256
_LONG_ARRAY = re.compile(rb"[^{}:]{%d}" % _SHORT_ARRAY)
_NON_FINITE = re.compile(rb'(?:"(?:NaN|-?Infinity)"[^"{}:]*+)++')
_STARTS_WITH_STRING = re.compile(rb'[\[\s]{1,4096}+"')

# Stands for a span in the outline. No caller can guess it, and so none can forge a span.
_PLACEHOLDER = secrets.token_hex(16)


def too_many_values() -> InputError:
    return InputError(f"the JSON has more than {MOST_VALUES} values outside its tensors")


def _in_utf8(text: bytes, charge: Charge) -> bytes:
    if (encoding := json.detect_encoding(text)).startswith("utf-8"):
        return text
    charge.grow(len(text) * 3 // 2)
    pieces, result = (text[at : at + PIECE] for at in range(0, len(text), PIECE)), io.BytesIO()
    try:
        result.writelines(map(str.encode, codecs.iterdecode(pieces, encoding)))
    except UnicodeError as error:
        raise InputError(f"invalid JSON: {error}") from None
    return result.getvalue()


def _end_of_numbers(text: bytes, at: int) -> int:
    """The position of the first thing that no array of numbers holds."""
    while at < len(text):
        stop = at + PIECE
        for byte in b'"{}:':
            stop = found if (found := text.find(byte, at, stop)) >= 0 else stop
        if words := _NON_FINITE.match(text, stop, stop + PIECE):
            stop = words.end()
        elif stop < at + PIECE:
            return stop
        at = stop
    return len(text)


class Outline:
    """`spans` gives what was cut out, by the string that stands for it in the parsed outline."""

    def __init__(self, text: bytes, max_depth: int, charge: Charge) -> None:
        self._text, self._max_depth, self._charge = _in_utf8(text, charge), max_depth, charge
        self.spans: dict[str, ArraySpan | StringSpan] = {}
        self._outline, self._tokens, self._bytes = bytearray(), 0, 0
        # Where each part begins in the outline, and in the text.
        self._starts, self._sources = [0], [0]

    def parse(self) -> Any:
        text, follows_colon = self._text, False
        at = len(codecs.BOM_UTF8) if text.startswith(codecs.BOM_UTF8) else 0
        while at < len(text):
            token = _STRING_OR_ARRAY.search(text, at, at + PIECE)
            between = text[at : token.start() if token else at + PIECE]
            self._keep(b" " if between.isspace() else between, at, _count_tokens(between))
            follows_colon = between.rstrip().endswith(b":") or (follows_colon and between.isspace())
            at += len(between)
            if token:
                at = self._string(at) if token[0] == b'"' else self._array(at, follows_colon)
                follows_colon = False
        return parse_excerpt(bytes(self._outline), text, self._locate)

    def expand(self, span: ArraySpan | StringSpan) -> Any:
        """Parses a span that turned out to be neither a tensor nor a file."""
        self._spend(0, span.end - span.start)
        excerpt = self._text[span.start : span.end]
        self._spend(_count_tokens(excerpt) if isinstance(span, ArraySpan) else 0, 0)
        return parse_excerpt(excerpt, self._text, span.start.__add__)

    def _string(self, start: int) -> int:
        end = end_of_string(self._text, start + 1)
        if end - start > PIECE:
            return self._cut(StringSpan(self._text, start, end))
        self._keep(self._text[start:end], start, 1)
        return end

    def _array(self, start: int, is_member: bool) -> int:
        text = self._text
        if is_member and _STARTS_WITH_STRING.match(text, start):
            end = text.rfind(b"]", start, end_of_strings(text, start)) + 1
            if end - start >= _SHORT_ARRAY:
                strings = StringArraySpan(text, start, end, self._max_depth, self._charge)
                if strings.is_closed:
                    return self._cut(strings)
        if is_member and _LONG_ARRAY.match(text, start):
            stop = _end_of_numbers(text, start)
            end = text.rfind(b"]", start, stop) + 1
            span = ArraySpan(text, start, end, self._max_depth, self._charge) if end else None
            if span and span.is_closed:
                return self._cut(span)
            if stop - start > MOST_VALUES:  # so the outline's limits would hide the real fault
                found = {b"": "the end of a text that is cut off", b'"': "text"}
                what = found.get(byte := text[stop : stop + 1], repr(byte.decode()))
                raise invalid(text, stop, f"expected numbers in matching brackets, got {what}")
        self._keep(b"[", start, 1)
        return start + 1

    def _cut(self, span: ArraySpan | StringSpan) -> int:
        self.spans[name := f"{_PLACEHOLDER}{len(self.spans)}"] = span
        self._keep(b'"%b"' % name.encode(), span.start, 1)
        return span.end

    def _keep(self, part: bytes, source: int, tokens: int) -> None:
        self._spend(tokens, len(part))
        if source - self._sources[-1] != len(self._outline) - self._starts[-1]:
            self._starts.append(len(self._outline))
            self._sources.append(source)
        self._outline += part

    def _spend(self, tokens: int, size: int) -> None:
        self._tokens, self._bytes = self._tokens + tokens, self._bytes + size
        if self._tokens > _TOKENS_PER_VALUE * MOST_VALUES:
            raise too_many_values()
        if self._bytes > _MOST_BYTES:
            raise InputError(f"the JSON has more than {_MOST_BYTES} bytes outside its tensors")
        self._charge.grow(tokens * _TOKEN_COST + size * _BYTE_COST)

    def _locate(self, position: int) -> int:
        part = bisect_right(self._starts, position) - 1
        return self._sources[part] + position - self._starts[part]


def _count_tokens(text: bytes) -> int:
    return text.count(b",") + text.count(b"[") + text.count(b"{")
