"""Parses JSON in any encoding that editors save, with messages that name common mistakes."""

import json
import re
from typing import Any

from primserve.errors import ModelError

# A number of a few characters becomes a Python object, in a list that validation copies.
PARSED_PER_JSON_BYTE = 16

_TRAILING_COMMA = re.compile(r",\s*(?=[]}])")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key[:200]!r} appears twice in one object")
        result[key] = value
    return result


def diagnose(error: json.JSONDecodeError) -> tuple[int, str]:
    """Where the fault is in `error.doc`, and its cause in words that say what to change."""
    # Python points at a trailing comma since 3.13, and before that at the bracket after it.
    comma = _TRAILING_COMMA.match(error.doc, error.pos)
    position = comma.end() if comma else error.pos
    rest, before = error.doc[position:], error.doc[:position].rstrip()
    cause = error.msg.removesuffix(" at")
    if rest.startswith(("//", "/*", "#")):
        cause = "JSON has no comments"
    elif rest.startswith("```"):
        cause = "remove the Markdown fence around it"
    elif before.endswith(",") and rest.startswith(("]", "}")):
        cause = "JSON allows no comma after the last item"
    elif not rest.strip() or cause.startswith("Unterminated"):
        cause = "the text is cut off"
    return position, cause


def parse_json(data: bytes, failure: type[Exception] = ModelError) -> Any:
    """Reads UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        return json.loads(data, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        position, cause = diagnose(error)
        fault = json.JSONDecodeError(cause, error.doc, position)
        raise failure(
            f"invalid JSON at line {fault.lineno}, column {fault.colno}: {cause}"
        ) from None
    except RecursionError:
        raise failure("invalid JSON: it is nested too deeply") from None
    except ValueError as error:
        raise failure(f"invalid JSON: {error}") from None
