"""Reads a request's JSON. A long tensor comes back as a span of the text, and not as objects."""

from collections.abc import Sized
from typing import Any

import orjson

from primserve.errors import InputError
from primserve.formats.json_text import parse_json
from primserve.ledger import Charge
from primserve.tensors.json_outline import MOST_VALUES, Outline, too_many_values
from primserve.tensors.json_spans import ArraySpan, StringSpan, too_deep

# The keys of the parameters that hold a model's files in base64.
FILE_PREFIX = "file:"

# Up to here, an object for each number costs less than cutting the tensors out.
SHORT_TEXT = 8 * 1024

# No model has this many inputs.
_MOST_KEYS = 1000

# orjson makes a double of an integer beyond 64 bits. Only those just below -2**63 would then pass
# for one that fits, and they all begin like this.
_NEAR_LEAST_INTEGER = b"-922337203685477"

_BACKSLASH = ord("\\")


class _Checker:
    """Holds a parsed document to the limits, and puts back what was cut out of it."""

    def __init__(self, max_depth: int, outline: Outline | None = None) -> None:
        self._max_depth, self._outline = max_depth, outline
        self._spans = outline.spans if outline else {}
        self._values = self.colons = 0

    def value(self, node: Any, depth: int = 1, key: str = "") -> Any:
        """A tensor is the `data` of an object, or any member of the object `inputs`."""
        if type(node) is dict:
            return self._object(node, depth, key)
        if type(node) is list:
            self._enter(node, depth)
            return [self.value(item, depth + 1) for item in node]
        if type(node) is str:
            self.colons += node.count(":")
            if self._outline and node in self._spans:
                return self.value(self._outline.expand(self._spans[node]), depth)
        return node

    def _enter(self, node: Sized, depth: int) -> None:
        self._values += len(node)
        if self._values > MOST_VALUES:
            raise too_many_values()
        if depth > self._max_depth:
            raise too_deep(self._max_depth)

    def _object(self, node: dict[str, Any], depth: int, key: str) -> dict[str, Any]:
        self._enter(node, depth)
        if len(node) > _MOST_KEYS:
            raise InputError(f"a JSON object has more than {_MOST_KEYS} keys")
        for name, member in node.items():
            if name in self._spans:
                raise InputError("a key of a JSON object is too long")
            self.colons += 1 + name.count(":")
            span = self._spans.get(member) if type(member) is str else None
            if (key == "inputs" or name == "data") and (
                type(member) is list or isinstance(span, ArraySpan)
            ):
                node[name] = self._tensor(span or member, depth)
            elif type(span) is StringSpan and key == "parameters" and name.startswith(FILE_PREFIX):
                node[name] = span
            else:
                node[name] = self.value(member, depth + 1, name)
        return node

    def _tensor(self, node: Any, depth: int) -> Any:
        first = node
        while type(first) is list:
            depth, first = depth + 1, first[0] if first else None
        if depth + (node.rank if isinstance(node, ArraySpan) else 0) > self._max_depth:
            raise too_deep(self._max_depth)
        return node


def _read_short(text: bytes, max_depth: int) -> Any:
    checker = _Checker(max_depth)
    try:
        document = checker.value(orjson.loads(text))
    except orjson.JSONDecodeError:
        pass  # `json` reads NaN and other encodings, and explains a fault better
    else:
        # orjson silently keeps the last duplicate key, so count colons to detect one.
        is_whole = checker.colons == text.count(b":") and (
            _BACKSLASH not in text or b"\\u003" not in text
        )
        if is_whole and _NEAR_LEAST_INTEGER not in text:
            return document
    return _Checker(max_depth).value(parse_json(text, InputError))


def read_object(text: bytes, max_depth: int, charge: Charge) -> dict[str, Any]:
    """`charge` grows by what the document takes, and later by the arrays made from its spans."""
    if not text:
        raise InputError("expected a JSON object, got an empty body")
    if len(text) <= SHORT_TEXT:
        document = _read_short(text, max_depth)
    else:
        outline = Outline(text, max_depth, charge)
        document = _Checker(max_depth, outline).value(outline.parse())
    if type(document) is not dict:
        raise InputError(f"expected a JSON object, got {repr(document)[:40]}")
    return document
