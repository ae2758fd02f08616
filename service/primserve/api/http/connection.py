"""uvicorn's HTTP connection, with less to set up for each request.

A task, a timer and an ASGI cycle for each would cost more than a small model's run.
"""

import asyncio
import time
from typing import Any, cast
from urllib.parse import unquote

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from primserve.api.http.exchange import Exchange
from primserve.api.http.front import failure
from primserve.api.http.transport import Transport, Turns
from primserve.serving.errors import RequestError
from primserve.serving.logs import choose_request_id, log

# A read of this size is part of a large body. uvloop's reads stop at 256 kB.
_LARGE_READ = 64 * 1024

# The parser keeps a head or a trailer whole, however long. No honest one comes near this.
_LONGEST_HEAD = 64 * 1024


class Connection(HttpToolsProtocol):
    """Its app is a `Front`."""

    app: Any
    cycle: Any  # the latest `Exchange`
    _head_size = 0
    # Since when no request has been open. One opens with the end of its head.
    _idle_since: float | None = None
    _idle_timer: asyncio.TimerHandle | None = None

    def __init__(self, turns: Turns, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._turns, self._news = turns, asyncio.Event()
        # The request to answer next, or None once the connection is lost.
        self._next: asyncio.Future[Exchange | None] = self.loop.create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._wrapped = Transport(transport, self.loop)
        super().connection_made(cast(asyncio.Transport, self._wrapped))
        self.tasks.add(task := self.loop.create_task(self._answer_all()))
        task.add_done_callback(self.tasks.discard)
        self._become_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._idle_timer:
            self._idle_timer.cancel()
        if not self._next.done():
            self._next.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._head_size += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            self._refuse(RequestError(400, f"invalid HTTP: {error.__context__ or error}"))
            return
        if self._head_size > _LONGEST_HEAD:
            self._refuse(RequestError(431, f"expected at most {_LONGEST_HEAD} bytes of headers"))
        elif len(data) >= _LARGE_READ:
            self._wrapped.await_turn(self._turns)

    def on_message_begin(self) -> None:
        self.url, self._arriving = b"", Exchange(self._wrapped, self.flow, self._news)

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is not self.cycle:  # or else it is a trailer, after a chunked body
            self._arriving.headers[name.decode().lower()] = value.decode("latin-1").rstrip(" \t")

    def on_headers_complete(self) -> None:
        parser, exchange = self.parser, self._arriving
        exchange.method = parser.get_method().decode()
        if exchange.method == "CONNECT":  # which the parser takes for an upgrade too
            raise ValueError("this is no proxy")
        if parser.should_upgrade():
            return
        self._head_size, self._idle_since = 0, None
        exchange.url = url = httptools.parse_url(self.url)
        exchange.path = unquote(url.path.decode("ascii"))
        exchange.awaits_continue = exchange.headers.get("expect", "").lower() == "100-continue"
        exchange.keep_alive = (
            parser.should_keep_alive()
            and parser.get_http_version() != "1.0"
            and time.monotonic() < self.deadline  # which a shutdown brings forward
        )
        earlier, self.cycle = self.cycle, exchange
        if earlier is None or earlier.response_complete:
            self._next.set_result(self.cycle)
        else:
            self.flow.pause_reading()
            self.pipeline.appendleft((self.cycle, self.app))

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        self.cycle.add_body(body)

    def on_message_complete(self) -> None:
        if self._arriving is self.cycle:  # or else it offered an upgrade, and will come again
            self.cycle.end_body()

    def on_response_complete(self) -> None:
        self.flow.resume_reading()
        if self.pipeline:
            self._next.set_result(cast(Exchange, self.pipeline.pop()[0]))
        else:
            self._become_idle()

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                # The parser skips the body of a request that offers HTTP/2, as Java's client does
                # by default. A new one reads the request again, without the offer.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _head_without_upgrade(self) -> bytes:
        method, headers = self._arriving.method, self._arriving.headers
        first = f"{method} {self.url.decode('latin-1')} HTTP/{self.parser.get_http_version()}"
        fields = (f"{name}: {value}" for name, value in headers.items() if name != "upgrade")
        return "\r\n".join([first, *fields, "\r\n"]).encode("latin-1")

    def _refuse(self, error: RequestError) -> None:
        """Answers what is no request, and closes the connection."""
        request_id = choose_request_id(None)
        log("unreadable request", error, request_id=request_id, status=error.status)
        body, described = failure(error.status, error)
        described += (b"content-length", b"%d" % len(body)), (b"x-request-id", request_id.encode())
        exchange = Exchange(self._wrapped, self.flow, self._news)
        exchange.reply(error.status, self.server_state.default_headers + described, body)

    def _become_idle(self) -> None:
        self._idle_since = self.loop.time()
        if not self._idle_timer:
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        self._idle_timer = None
        if self._idle_since is None:
            return
        if (left := self._idle_since + self.timeout_keep_alive - self.loop.time()) > 0:
            self._idle_timer = self.loop.call_later(left, self._close_if_idle)
        else:
            self.timeout_keep_alive_handler()

    async def _answer_all(self) -> None:
        while exchange := await self._next:
            self._next = self.loop.create_future()
            await self._answer(exchange)
            if self._wrapped.is_closing():
                return
            self.on_response_complete()
            if self._next.done():
                await asyncio.sleep(0)  # so that a long pipeline keeps no other client waiting

    async def _answer(self, exchange: Exchange) -> None:
        try:
            status, (body, described) = await self.app(exchange)
            if self.flow.write_paused:
                await self.flow.drain()
        except (Exception, asyncio.CancelledError) as error:  # as when --shutdown-timeout is over
            self.logger.exception("a request was cut short")
            status, (body, described) = 500, failure(500, error)
            described.append((b"content-length", b"%d" % len(body)))
            exchange.keep_alive = False
        exchange.reply(status, self.server_state.default_headers + described, body)
