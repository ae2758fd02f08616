"""A socket with fewer writes, and with reads that take turns."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

# So that a round of the event loop copies 2 MB at most, however many large bodies are arriving.
_LARGE_READS_PER_ROUND = 8


class Turns:
    """Makes the calls that it is given in order, a few in each round of the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Callable[[], None]] = deque()

    def add(self, call: Callable[[], None]) -> None:
        if not self._waiting:
            self._loop.call_soon(self._round)
        self._waiting.append(call)

    def _round(self) -> None:
        count = min(len(self._waiting), _LARGE_READS_PER_ROUND)
        calls = [self._waiting.popleft() for _ in range(count)]
        if self._waiting:
            self._loop.call_soon(self._round)
        for call in calls:
            call()


class Transport:
    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop
        self._pieces: list[bytes] = []
        self._paused = self._awaits_turn = False
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        """Sends once a round, since a head and its body would cost two packets and wake-ups."""
        if not self._pieces:
            self._loop.call_soon(self._flush)
        self._pieces.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def pause_reading(self) -> None:
        self._paused = True
        self._apply_pauses()

    def resume_reading(self) -> None:
        self._paused = False
        self._apply_pauses()

    def await_turn(self, turns: Turns) -> None:
        self._awaits_turn = True
        self._apply_pauses()
        turns.add(self._take_turn)

    def _take_turn(self) -> None:
        self._awaits_turn = False
        self._apply_pauses()

    def _apply_pauses(self) -> None:
        if self.is_closing():
            return
        if self._paused or self._awaits_turn:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def _flush(self) -> None:
        pieces, self._pieces = self._pieces, []
        if pieces and not self.is_closing():
            self._transport.write(b"".join(pieces))
