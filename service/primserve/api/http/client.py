"""The other end of one HTTP request. Its body and its reply pass within limits of size and time."""

import asyncio
import io
from collections.abc import Callable
from time import monotonic

from starlette.types import Receive, Send

from primserve.api.access import Headers
from primserve.api.codecs.replies import Reply
from primserve.api.watchdog import NOTABLE_BYTES, Watch, Watchdog
from primserve.ledger import Charge
from primserve.serving.errors import CLIENT_GONE, RequestError, too_large


def check_announced_size(headers: Headers, limit: int, flag: str) -> None:
    if (size := int(headers.get("content-length", 0))) > limit:
        raise too_large("the body", size, limit, flag)


class Client(Watch):
    """Within its `with` block. Once the body has come, a client that leaves cancels the block."""

    def __init__(
        self,
        watchdog: Watchdog,
        receive: Receive,
        limit: int = 0,
        flag: str = "",
        is_timed: bool = False,
    ) -> None:
        """`flag` sets the body's `limit`. If it `is_timed`, all of it must come in time."""
        Watch.__init__(self, watchdog)
        self._receive, self._limit, self._flag = receive, limit, flag
        self._size, self._has_more, self._early = 0, True, b""
        if is_timed:
            self.deadline = monotonic() + watchdog.timeout

    async def next_chunk(self) -> bytes:
        """Empty only at the end of the body."""
        while self._has_more:
            message = await self.wait(self._receive())
            if message["type"] == "http.disconnect":
                raise RequestError(CLIENT_GONE, "the client left before its body had arrived")
            self._has_more = message.get("more_body", False)
            chunk: bytes = message.get("body", b"")
            if chunk:
                self._size += len(chunk)
                if self._size > self._limit:
                    raise too_large("the body", None, self._limit, self._flag)
                if self._has_more:
                    self.moved(len(chunk))
                return chunk
        return b""

    async def read_start(self, charge: Charge) -> None:
        """Returns once the body has ended, or enough of it has come to show that it is meant."""
        while self._has_more and self._size < NOTABLE_BYTES:
            charge.resize(len(self._early))
            self._early += await self.next_chunk()
        charge.release()

    async def read_body(self, hold: Callable[[int], None]) -> bytes:
        """Tells `hold` how much has come so far."""
        chunk, self._early = self._early or await self.next_chunk(), b""
        if not self._has_more and len(chunk) < NOTABLE_BYTES:
            hold(len(chunk))
            return chunk
        body = io.BytesIO()  # unlike a list of chunks, it gives its bytes up with no copy
        while chunk:
            await self._watchdog.make_room_for(hold, self.held + len(chunk))
            self.held += body.write(chunk)
            chunk = await self.next_chunk()
        return body.getvalue()

    def cancel_if_gone(self) -> None:
        """For a request whose body has been read, or that has none."""
        self.until_gone = self._wait_until_gone

    async def _wait_until_gone(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def reply(self, send: Send, reply: Reply) -> None:
        """Returns once the server has passed a long reply on."""
        self.until_gone, size = None, reply.size
        reply.headers.append((b"content-length", b"%d" % size))
        if size < NOTABLE_BYTES:
            await send({"type": "http.response.start", "status": 200, "headers": reply.headers})
            await send({"type": "http.response.body", "body": b"".join(reply.parts)})
            return
        self.held = size
        await self.start_reply(send, reply.headers)
        for piece in map(bytes, reply.pieces()):
            await self.write(send, piece)
            await asyncio.sleep(0)  # `send` waits only for a reader that is slower than we are
        await self.write(send, b"", is_last=True)

    async def start_reply(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        """For a reply that comes in pieces, which the client must keep on reading."""
        self.is_reading, self.deadline = True, float("inf")
        await self.wait(send({"type": "http.response.start", "status": 200, "headers": headers}))

    async def write(self, send: Send, piece: bytes, is_last: bool = False) -> None:
        if is_last:
            self.until_gone = None  # the end of a reply looks like a client that has left
        message = {"type": "http.response.body", "body": piece, "more_body": not is_last}
        await self.wait(send(message))
        self.moved(len(piece))
