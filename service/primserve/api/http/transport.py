"""A socket with fewer writes, and with reads that take turns."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

# A longer write goes out at once, so that its writer learns if the client is slow.
_SHORT_WRITE = 4096

# What a round of the event loop gives to long reads, however many are waiting.
_TURNS_PER_ROUND, _SECONDS_PER_ROUND = 8, 0.002


class Turns:
    """Makes the calls that it is given in order, a few in each round of the event loop."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()

    def add(self, call: Callable[[], None]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._round)
        self._waiting.append(call)

    def _round(self) -> None:
        end = monotonic() + _SECONDS_PER_ROUND
        try:
            for _ in range(min(len(self._waiting), _TURNS_PER_ROUND)):
                self._waiting.popleft()()
                if monotonic() > end:
                    break
        finally:
            if self._waiting:
                asyncio.get_running_loop().call_soon(self._round)


class Transport:
    """Lets two parties pause the reading, and sends short writes together at the end of a round.

    A head and its body would otherwise cost two packets, and wake the client twice.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.is_closing = transport, transport.is_closing
        self._call_soon = asyncio.get_running_loop().call_soon
        self._unsent, self._pauses = b"", 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._call_soon(self._flush)
        self._unsent += data
        if len(self._unsent) > _SHORT_WRITE:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if data and not self.is_closing():
            self._transport.write(data)

    def pause_reading(self) -> None:
        self._pauses += 1
        if self._pauses == 1 and not self.is_closing():
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._pauses -= 1
        if not self._pauses and not self.is_closing():
            self._transport.resume_reading()
