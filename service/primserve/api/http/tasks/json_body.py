"""Parses and validates a request whose JSON is mostly text, within limits of memory and time."""

import json
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from primserve.api.http.failures import FieldError
from primserve.errors import Error, suggestion
from primserve.formats.json_text import parse_json
from primserve.ledger import Charge
from primserve.serving.errors import RequestError

_Model = TypeVar("_Model", bound=BaseModel)

# A parser holds the interpreter's lock throughout, and makes this many objects in about 0.1 s.
_MOST_VALUES, _MOST_CONTAINERS = 500_000, 100_000
# A value's Python object, and its places in the parser's tape and in the validated copy.
_VALUE_BYTES = 128
# No route has this many fields.
_MOST_KEYS = 48

# A long body is searched in pieces of this size, so that other threads get their turns.
_PIECE = 256 * 1024


def _outside_strings(body: bytes) -> Iterator[bytes]:
    at, is_inside = 0, False
    while at < len(body):
        piece = body[at : at + _PIECE].replace(b"\\\\", b"").replace(b'\\"', b"")
        at += _PIECE + piece.endswith(b"\\")  # which escapes the next piece's first byte
        parts = piece.split(b'"')
        yield b"".join(parts[is_inside::2])
        is_inside ^= len(parts) % 2 == 0


def _count_values(body: bytes) -> int:
    """Each key and each inner value follows a bracket, a comma or a colon."""
    containers = values = 0
    for text in _outside_strings(body):
        containers += (opened := text.count(b"[") + text.count(b"{"))
        values += opened + text.count(b",") + text.count(b":")
        if values > _MOST_VALUES or containers > _MOST_CONTAINERS:
            limits = f"{_MOST_VALUES} values, or {_MOST_CONTAINERS} lists and objects"
            raise RequestError(413, f"the JSON has more than {limits}")
    return values


def _in_utf8(body: bytes, charge: Charge) -> bytes:
    if (encoding := json.detect_encoding(body)) == "utf-8":
        return body
    charge.grow(6 * len(body))  # for the text, and then its bytes
    try:
        return body.decode(encoding).encode()
    except UnicodeError as error:
        raise Error(f"invalid JSON: {error}") from None


def _parse(body: bytes, charge: Charge) -> Any:
    """Leaves `charge` at what the document takes."""
    body = _in_utf8(body, charge)
    # One character beyond ASCII can make Python store all of its string in four bytes each.
    text_size = len(body) * (1 if body.isascii() and b"\\u" not in body else 4)
    kept = text_size + _count_values(body) * _VALUE_BYTES
    charge.grow(kept + len(body))
    try:
        document = orjson.loads(body)
        keys = islice(document, _MOST_KEYS) if type(document) is dict else ()
        # orjson silently keeps the last duplicate key. A long key is refused later anyway.
        is_whole = all(body.count(orjson.dumps(key)) <= 1 for key in keys if len(key) < 100)
    except orjson.JSONDecodeError:
        is_whole = False
    if not is_whole:
        # `json` explains a fault better, and tells a duplicate key from a text that quotes it.
        document = None
        charge.grow(text_size)
        document = parse_json(body, Error)
    charge.resize(kept)
    return document


def _quote(value: object) -> str:
    """Briefly, and without the cost of writing out a large value."""
    if isinstance(value, list | dict):
        return f"{'a list' if isinstance(value, list) else 'an object'} of {len(value)}"
    return repr(value[:60] if isinstance(value, str) else value)[:80]


def _explain(error: ValidationError) -> FieldError:
    fault = error.errors(include_url=False)[0]
    where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in fault["loc"]).lstrip(".")
    if is_empty := fault["type"] in ("too_short", "string_too_short") and not fault["input"]:
        message = "it must not be empty"
    elif fault["type"] == "string_unicode":
        message = "it is not valid Unicode, since it has a lone surrogate"
    elif fault["type"] in ("missing", "value_error", "too_long", "too_short"):
        message = fault["msg"].removeprefix("Value error, ")
    else:
        message = f"{fault['msg']}, got {_quote(fault['input'])}"
    return FieldError(f"{where}: {message}", str(fault["loc"][0]), is_empty)


def check_known(key: str, known: Collection[str]) -> None:
    """A field that is passed over could leave its sender with another answer than it asked for."""
    if key not in known:
        hint = suggestion(key, known) or f"; this route takes {', '.join(known)}"
        raise FieldError(f"the field {key[:100]!r} is not supported{hint}", repr(key[:100])[1:-1])


def read_fields(body: bytes, charge: Charge) -> dict[str, Any]:
    """`charge` becomes what they take."""
    if not body:
        raise Error("expected a JSON object, got an empty body")
    if type(document := _parse(body, charge)) is not dict:
        raise Error(f"expected a JSON object, got {_quote(document)}")
    return document


def validate(model: type[_Model], fields: dict[str, Any]) -> _Model:
    """Clients write null or {} for what their caller left out, so those count as absent."""
    given = {key: value for key, value in fields.items() if value not in (None, {})}
    for key in given:
        check_known(key, model.model_fields)
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise _explain(error) from None


def json_as(model: type[_Model]) -> Callable[[bytes, Charge], _Model]:
    """Content-Type does not matter, so that `curl -d` is enough."""
    return lambda body, charge: validate(model, read_fields(body, charge))
