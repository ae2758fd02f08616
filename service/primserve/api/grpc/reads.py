"""Paces the reading of gRPC messages, whose size shows only once they have come whole.

Until a handler asks for a message, flow control keeps all but its start with the client.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from primserve import heap
from primserve.api.watchdog import NOTABLE_BYTES, Watch, Watchdog
from primserve.ledger import Charge, OverBudgetError, ledger
from primserve.serving.errors import RequestError

# Reads that may be under way with nothing charged for them.
_TURNS = 2

# Most reads are over at once. One that outlasts the first of these is charged as the largest
# message if memory is plentiful, and one that outlasts the second in any case.
_QUICK_SECONDS, _SLOW_SECONDS = 0.02, 1.0

# gRPC holds a message as it came, in pieces, and joined.
_COPIES = 3

# Trimming the heap takes milliseconds, which is little beside reading this much.
_TRIMMED_BYTES = 4 * 2**20

# What gRPC holds for a call that has not been read: its state, and a flow-control window.
_WAITING_BYTES = 96 * 1024


class Reads:
    def __init__(self, watchdog: Watchdog, largest: int, most_waiting: int) -> None:
        self._watchdog, self._largest, self._free = watchdog, largest, _TURNS
        self._most_waiting, self._last_size = most_waiting, 0
        self._waiting: list[asyncio.Future[None]] = []

    async def read(self, context: Any, may_idle: bool = False) -> Any:
        """A call that `may_idle` is a stream, which is taken to be silent if its read is slow."""
        await self._take_turn()
        with Charge() as charge, ExitStack() as turn:
            turn.callback(self._pass_turn)
            # A message is likely to be like the last. If it is not, a refusal here would be wrong.
            with suppress(OverBudgetError):
                await charge.reserve(_COPIES * self._last_size)
            reading = asyncio.create_task(context.read())
            try:
                data = await self._finish(reading, may_idle, charge, turn.close)
            finally:
                reading.cancel()
            if data:  # the end of a stream says nothing about the next message
                self._last_size = len(data) if len(data) >= NOTABLE_BYTES else 0
                # The pieces are free, but stay in the heap. A tight budget needs them back.
                if len(data) >= _TRIMMED_BYTES and ledger.used > ledger.budget / 2:
                    heap.trim()
            return data

    async def _finish(
        self,
        reading: "asyncio.Task[Any]",
        may_idle: bool,
        charge: Charge,
        end_turn: Callable[[], None],
    ) -> Any:
        if (await asyncio.wait([reading], timeout=_QUICK_SECONDS))[0]:
            return reading.result()
        if ledger.used + _COPIES * self._largest <= ledger.budget / 2:
            charge.resize(_COPIES * self._largest)
            end_turn()
        if (await asyncio.wait([reading], timeout=_SLOW_SECONDS))[0]:
            return reading.result()
        self._last_size = 0
        end_turn()
        if may_idle:
            charge.release()
            return await reading
        with Watch(self._watchdog) as watch:
            watch.held = self._largest
            charge.resize(self._largest)
            return await watch.wait(reading)

    async def _take_turn(self) -> None:
        if self._free:
            self._free -= 1
            return
        if len(self._waiting) >= self._most_waiting and not (oldest := self._waiting.pop(0)).done():
            oldest.set_exception(
                RequestError(503, "the queue is full: too many calls await reading")
            )
        with Charge(_WAITING_BYTES):
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            try:
                await turn
            except asyncio.CancelledError:
                if not turn.cancelled() and not turn.exception():
                    self._pass_turn()
                raise

    def _pass_turn(self) -> None:
        # To the newest, which thus waits for one turn at most, however many calls stay silent.
        while self._waiting:
            if not (turn := self._waiting.pop()).done():
                turn.set_result(None)
                return
        self._free += 1
