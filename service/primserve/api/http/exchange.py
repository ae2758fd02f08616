"""One HTTP request and its reply."""

import asyncio
from typing import Any, cast

from starlette.types import Message, Scope
from uvicorn.protocols.http.flow_control import CLOSE_HEADER, HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE
from uvicorn.protocols.utils import get_local_addr, is_ssl

from primserve.api.http.transport import Transport


class Exchange:
    """Takes the place of uvicorn's `RequestResponseCycle`, for replies that come in one piece.

    uvicorn's connection uses `keep_alive`, `message_event` and the two `response_` flags.
    """

    method = path = ""
    url: Any
    keep_alive = response_started = response_complete = awaits_continue = False
    _has_ended = _end_is_news = False
    _size = 0

    def __init__(
        self, transport: Transport, flow: FlowControl, message_event: asyncio.Event
    ) -> None:
        """All the requests of a connection share these."""
        self._transport, self._flow, self.message_event = transport, flow, message_event
        self.headers: dict[str, str] = {}
        self._chunks: list[bytes] = []

    def scope(self) -> Scope:
        """For the routes that an ASGI app serves."""
        transport = cast(asyncio.Transport, self._transport)
        return {
            "type": "http",
            "method": self.method,
            "scheme": "https" if is_ssl(transport) else "http",
            "server": get_local_addr(transport),
            "root_path": "",
            "path": self.path,
            "raw_path": self.url.path,
            "query_string": self.url.query or b"",
            "headers": [(n.encode(), value.encode("latin-1")) for n, value in self.headers.items()],
        }

    def add_body(self, chunk: bytes) -> None:
        if self.response_complete:  # it was refused unread
            return
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > HIGH_WATER_LIMIT:
            self._flow.pause_reading()
        self.message_event.set()

    def end_body(self) -> None:
        self._has_ended = self._end_is_news = True
        self.message_event.set()

    async def receive(self) -> Message:
        """As in ASGI: what has come of the body and, after its end, only the client's leaving."""
        if self.awaits_continue:
            self.awaits_continue = False
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._flow.resume_reading()
        while not self._transport.is_closing():
            if self._chunks or self._end_is_news:
                body = b"".join(self._chunks)
                self._chunks, self._size, self._end_is_news = [], 0, False
                return {"type": "http.request", "body": body, "more_body": not self._has_ended}
            self.message_event.clear()
            await self.message_event.wait()
        return {"type": "http.disconnect"}

    def reply(self, status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> None:
        """The headers give the body's length, and hold no text that a caller chose freely."""
        if not self.keep_alive:
            headers = [*headers, CLOSE_HEADER]
        head = b"\r\n".join(map(b": ".join, headers))
        self._transport.write(b"%b%b\r\n\r\n" % (STATUS_LINE[status], head))
        if self.method != "HEAD":
            self._transport.write(body)
        self.response_started = self.response_complete = True
        if not self.keep_alive:
            self._transport.close()
