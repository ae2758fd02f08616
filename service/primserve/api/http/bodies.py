"""Reads request bodies within the limits on size and time."""

import asyncio
import io
from collections.abc import AsyncGenerator, Callable

from starlette.types import Receive

from primserve.serving.access import Headers
from primserve.serving.errors import CLIENT_GONE, RequestError, too_large


def declared_size(headers: Headers, limit: int, flag: str) -> int:
    """0 for a chunked body."""
    size = int(headers.get("content-length", 0))
    if size > limit:
        raise too_large("the body", size, limit, flag)
    return size


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    message = await receive()
    if message["type"] == "http.disconnect":
        raise RequestError(CLIENT_GONE, "the client left before its body had arrived")
    return message.get("body", b""), message.get("more_body", False)


def too_slow() -> RequestError:
    return RequestError(408, "the body took too long to arrive (--request-timeout)")


async def read_body(receive: Receive, limit: int, hold: Callable[[int], None]) -> bytes:
    """Tells `hold` how much has come so far. The caller keeps the time."""
    body, more = io.BytesIO(), True  # unlike a list of chunks, it gives its bytes up with no copy
    while more:
        chunk, more = await _next_chunk(receive)
        if (size := body.tell() + len(chunk)) > limit:
            raise too_large("the body", None, limit, "max-body-size")
        hold(size)
        if not more and size == len(chunk):
            return chunk
        body.write(chunk)
    return body.getvalue()


async def stream_upload(
    receive: Receive, limit: int, patience: float
) -> AsyncGenerator[bytes, None]:
    """A large model may take any time to arrive, so long as it keeps coming."""
    size, more = 0, True
    while more:
        try:
            chunk, more = await asyncio.wait_for(_next_chunk(receive), patience)
        except TimeoutError:
            raise too_slow() from None
        if (size := size + len(chunk)) > limit:
            raise too_large("the body", None, limit, "max-upload-size")
        if chunk:
            yield chunk
