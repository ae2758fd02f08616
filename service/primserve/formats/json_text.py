"""Parses JSON in any encoding that editors save, with messages that name common mistakes."""

import json
from typing import Any

from primserve.errors import ModelError


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice in one object")
        result[key] = value
    return result


def parse_json(data: bytes, failure: type[Exception] = ModelError, **hooks: Any) -> Any:
    """Reads UTF-8, -16 or -32, with or without a byte-order mark. `hooks` go to `json.loads`."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats, **hooks)
    except json.JSONDecodeError as error:
        rest, before = error.doc[error.pos :], error.doc[: error.pos].rstrip()
        cause = error.msg.removesuffix(" at")
        if rest.startswith(("//", "/*", "#")):
            cause = "JSON has no comments"
        elif rest.startswith("```"):
            cause = "remove the Markdown fence around it"
        elif before.endswith(",") and rest.startswith(("]", "}")):
            cause = "JSON allows no comma after the last item"
        elif not rest.strip() or cause.startswith("Unterminated"):
            cause = "the text is cut off"
        raise failure(
            f"invalid JSON at line {error.lineno}, column {error.colno}: {cause}"
        ) from None
    except RecursionError:
        raise failure("invalid JSON: it is nested too deeply") from None
    except ValueError as error:
        raise failure(f"invalid JSON: {error}") from None
