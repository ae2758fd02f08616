"""The bounds that uvicorn's HTTP connection lacks. It is given to uvicorn as its `http=` option."""

import asyncio
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from primserve.api.http.failures import failure
from primserve.api.http.transport import Transport, Turns
from primserve.ledger import Charge, OverBudgetError
from primserve.serving.errors import RequestError, status_of
from primserve.serving.logs import choose_request_id, log

# The parser cannot be stopped between requests, so it is fed this much and on to the end of a line.
_SLICE = 4096
# What uvicorn keeps for a request that waits behind another, and for a header.
_PIPELINED_BYTES, _HEADER_BYTES = 3072, 160

# The parser keeps a head or a trailer whole, however long. No honest one comes near these.
_LONGEST_HEAD, _MOST_HEADERS = 64 * 1024, 256


class Connection(HttpToolsProtocol):
    cycle: Any
    _idle_timer: asyncio.TimerHandle
    _answering: Any = None  # uvicorn's `cycle` is the latest request, which may be a later one
    _backlog, _head_size, _is_in_body = b"", 0, False
    _write_timer: asyncio.TimerHandle | None = None

    def __init__(self, turns: Turns, most: int, write_timeout: float, **arguments: Any) -> None:
        """`most` is the number of connections that may be open."""
        super().__init__(**arguments)
        self._turns, self._most, self._write_timeout = turns, most, write_timeout
        self._charge = Charge()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, Transport(transport)))
        # A reply is then finished only once the system has taken all of it.
        transport.set_write_buffer_limits(1, 0)
        self.app_state = {**self.app_state, "abort": self._abort}
        # Others may have been heard since this was accepted, which must not make it the quietest.
        self._last_heard = self._last_answered = monotonic()
        self._close_if_idle()
        if len(self.connections) > self._most:
            quietest = min(cast(set[Connection], self.connections), key=Connection._claim)
            self.connections.discard(quietest)
            quietest._refuse(RequestError(503, f"{self._most} connections are open"), at_once=True)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._idle_timer.cancel()
        self.resume_writing()
        if self._answering and not self._answering.response_complete:
            self._answering.disconnected = True
            self._answering.message_event.set()
        self.pipeline.clear()
        self._backlog, self.app_state, self.cycle, self._answering = b"", {}, None, None
        self._charge.release()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self._write_timeout, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._last_heard = monotonic()
        if not (len(data) > _SLICE or self.pipeline or self._backlog):
            self._parse(data)
        else:
            if not self._backlog:
                self.transport.pause_reading()
                self._turns.add(self._parse_backlog)
            self._backlog += data

    def on_headers_complete(self) -> None:
        if len(self.headers) > _MOST_HEADERS:
            raise RequestError(431, f"expected at most {_MOST_HEADERS} headers")
        if self.parser.should_upgrade():
            if self.parser.get_method() == b"CONNECT":
                raise ValueError("this is no proxy")
            return
        super().on_headers_complete()
        self.headers = []  # so that the trailers of a chunked body do not pass for headers
        self._head_size, self._is_in_body = 0, True
        if not self.pipeline:
            self._answering = self.cycle

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_in_body:  # or else it offered an upgrade, and will come again
            self._is_in_body = False
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._answering.body.clear()  # what had come of a body that was refused
        self._last_answered = monotonic()
        if not self.pipeline:
            self.flow.resume_reading()  # uvicorn would also set a timer, and we have our own
            return
        self._answering = self.pipeline[-1][0]
        if len(self.pipeline) == 1:
            self._turns.add(self._parse_backlog)
        super().on_response_complete()

    def _close_if_idle(self) -> None:
        """Nothing but a whole head keeps a connection open."""
        is_open = self.cycle and not self.cycle.response_complete
        left = self.timeout_keep_alive - (0 if is_open else monotonic() - self._last_answered)
        if left > 0:
            self._idle_timer = self.loop.call_later(left, self._close_if_idle)
        else:
            self.transport.close()

    def _parse_backlog(self) -> None:
        data, start = self._backlog, 0
        while start < len(data) and not self.pipeline and not self.transport.is_closing():
            end = data.find(b"\n", start + _SLICE) + 1 or len(data)
            self._parse(data[start:end])
            start = end
        self._backlog = data[start:]
        self._charge_for_waiting()
        if data and not self._backlog:
            self.transport.resume_reading()

    def _parse(self, data: bytes) -> None:
        self._head_size += len(data)
        try:
            while data := self._feed(data):
                pass
        except httptools.HttpParserError as error:
            cause = error.__context__ or error
            is_ours = isinstance(cause, RequestError)
            self._refuse(cause if is_ours else RequestError(400, f"invalid HTTP: {cause}"))
        if self._head_size > _LONGEST_HEAD:
            self._refuse(RequestError(431, f"expected at most {_LONGEST_HEAD} bytes of headers"))
        elif self.pipeline or self._head_size > _SLICE or self._charge.size:
            self._charge_for_waiting()

    def _feed(self, data: bytes) -> bytes:
        """Gives what has to be fed again."""
        try:
            self.parser.feed_data(data)
            return b""
        except httptools.HttpParserUpgrade as upgrade:
            # The parser skips the body of a request that offers HTTP/2, as Java's client does
            # by default. A new one reads the request again, without the offer.
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            fields = (b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade")
            self.parser = httptools.HttpRequestParser(self)
            lines = (b"%b %b HTTP/%b" % (method, self.url, version), *fields, b"")
            return b"\r\n".join([*lines, data[upgrade.args[0] :]])

    def _charge_for_waiting(self) -> None:
        size = (
            self._head_size + len(self.headers) * _HEADER_BYTES if self._head_size > _SLICE else 0
        )
        if self.pipeline:
            size += len(self._backlog) + len(self.pipeline) * _PIPELINED_BYTES
        try:
            self._charge.resize(0 if self.transport.is_closing() else size)
        except OverBudgetError as error:
            self._refuse(error, at_once=True)

    def _claim(self) -> tuple[bool, float]:
        """The least is that of the connection that has been keeping us waiting for longest."""
        is_open = self.cycle and not self.cycle.response_complete
        is_being_served = is_open and not self._is_in_body and not self.flow.write_paused
        return bool(is_being_served), self._last_heard

    def _refuse(self, error: BaseException, at_once: bool = False) -> None:
        """Closes the connection, with a reply unless one is under way or none is expected."""
        if self.transport.is_closing():
            return
        request_id, status = choose_request_id(None), status_of(error)
        log("a connection was closed", error, request_id=request_id, status=status)
        is_expected = self._head_size or self._is_in_body
        if is_expected and not (self._is_in_body and self._answering.response_started):
            reply = failure("", status, error)
            own = (b"x-request-id", request_id.encode()), (b"connection", b"close")
            headers = map(
                b": ".join, [*self.server_state.default_headers, *reply.raw_headers, *own]
            )
            self.transport.write(
                b"\r\n".join([b"HTTP/1.1 %d " % status, *headers, b"", reply.body])
            )
        self.transport.close()
        if at_once:
            self.transport.abort()

    def _abort(self) -> None:
        """For the app, which cannot finish a reply that it has begun."""
        if answering := self._answering:
            self.transport.abort()
            answering.disconnected = True
