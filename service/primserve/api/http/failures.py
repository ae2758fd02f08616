"""A failure as an HTTP reply, in the form that the clients of its route expect."""

from collections.abc import Callable
from typing import Any

import orjson
from starlette.responses import Response

from primserve.errors import InputError
from primserve.ledger import OverBudgetError
from primserve.serving.errors import QueueFullError, RequestError, message_of
from primserve.tasks.requests import TooLongError, WrongTaskError

_Form = Callable[[int, BaseException], tuple[int, dict[str, Any]]]

_HEADERS_BY_STATUS = {
    401: {"www-authenticate": "Bearer"},
    405: {"allow": "POST"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class FieldError(InputError):
    """One field of a request's JSON is at fault."""

    def __init__(self, message: str, field: str | None, is_empty: bool = False) -> None:
        super().__init__(message)
        self.field, self.is_empty = field, is_empty


def _plain(status: int, error: BaseException) -> tuple[int, dict[str, Any]]:
    return status, {"error": message_of(error)}


def _openai(status: int, error: BaseException) -> tuple[int, dict[str, Any]]:
    param = code = None
    if isinstance(error, FieldError):
        param = error.field
    elif isinstance(error, TooLongError):
        code = "context_length_exceeded"
    elif isinstance(error, WrongTaskError):
        param = "model"
    elif isinstance(error, RequestError) and status == 404:
        param, code = "model", "model_not_found"
    elif status == 401:
        code = "invalid_api_key"
    kind = "server_error" if status >= 500 else "invalid_request_error"
    fields = {"message": message_of(error), "type": kind, "param": param, "code": code}
    return status, {"error": fields}


def _cohere(status: int, error: BaseException) -> tuple[int, dict[str, Any]]:
    return status, dict.fromkeys(("message", "error"), message_of(error))


def _tei(status: int, error: BaseException) -> tuple[int, dict[str, Any]]:
    kind = "Unhealthy" if status == 503 else "Backend" if status >= 500 else "Validation"
    if isinstance(error, FieldError) and error.is_empty:
        kind = "Empty"
    elif isinstance(error, WrongTaskError):
        status, kind = 424, "Backend"
    elif isinstance(error, InputError) and status == 400:
        status = 422
    elif isinstance(error, QueueFullError | OverBudgetError) and status == 503:
        status, kind = 429, "Overloaded"
    return status, {"error": message_of(error), "error_type": kind}


# It goes by the path, since a key, a Host or a method is refused before any route is chosen.
_FORMS: dict[str, _Form] = {
    **dict.fromkeys(("/v1/rerank", "/v2/rerank"), _cohere),
    **dict.fromkeys(("/health", "/info", "/embed", "/rerank", "/predict", "/tokenize"), _tei),
}


def failure(path: str, status: int, error: BaseException) -> Response:
    """`status` is that of the plain routes, which another protocol may replace.

    `path` is empty for a request that could not be read that far.
    """
    form = _FORMS.get(path, _openai if path.startswith("/v1/") else _plain)
    status, body = form(status, error)
    return Response(orjson.dumps(body), status, _HEADERS_BY_STATUS.get(status), "application/json")
