"""How failures look from outside. HTTP statuses serve for gRPC too."""

import asyncio
import traceback

from primserve.errors import Error
from primserve.ledger import OverBudgetError

# The status that proxies log for a client that left before its answer.
CLIENT_GONE = 499

# A message may quote the request, which may be huge.
_LONGEST_MESSAGE = 4000


class RequestError(Error):
    """A request that the server will not carry out."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class QueueFullError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(503, message)


def too_large(what: str, size: int | None, limit: int, flag: str) -> RequestError:
    amount = "more than" if size is None else f"{size} bytes, more than"
    return RequestError(413, f"{what} needs {amount} the limit of {limit} bytes (--{flag})")


def status_of(error: BaseException) -> int:
    if isinstance(error, RequestError):
        return error.status
    if isinstance(error, OverBudgetError):
        return 413 if error.permanent else 503
    if isinstance(error, asyncio.CancelledError):
        return CLIENT_GONE
    return 400 if isinstance(error, Error) else 500


def message_of(error: BaseException) -> str:
    text = str(error) if isinstance(error, Error) else f"internal error: {type(error).__name__}"
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def drop_locals(error: BaseException | None) -> None:
    """Frees the request that an error's frames hold, which a reference cycle could keep."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
