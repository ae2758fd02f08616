"""Paces the reading of gRPC messages, whose size shows only once they have come whole.

Until a handler asks for a message, flow control keeps all but its start with the client.
"""

import asyncio
from typing import Any

from primserve.ledger import Charge

# Reads that may be under way with nothing charged for them. Most are over at once.
_TURNS = 4

# What gRPC holds for a call that has not been read: its state, and a flow-control window.
_WAITING_BYTES = 96 * 1024


class Reads:
    def __init__(self, turn_seconds: float) -> None:
        self._turn_seconds, self._free = turn_seconds, _TURNS
        self._waiting: list[asyncio.Future[None]] = []

    async def begin(self, context: Any) -> "asyncio.Task[Any]":
        """Gives the read, once it is done or has used up its turn. The caller must end it."""
        await self._take_turn()
        reading = asyncio.create_task(context.read())
        try:
            await asyncio.wait([reading], timeout=self._turn_seconds)
        except asyncio.CancelledError:
            reading.cancel()
            raise
        finally:
            self._pass_turn()
        return reading

    async def _take_turn(self) -> None:
        if self._free:
            self._free -= 1
            return
        with Charge(_WAITING_BYTES):
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            try:
                await turn
            except asyncio.CancelledError:
                if not turn.cancelled():
                    self._pass_turn()
                raise

    def _pass_turn(self) -> None:
        # To the newest, which thus waits for one turn at most, however many calls stay silent.
        while self._waiting:
            if not (turn := self._waiting.pop()).done():
                turn.set_result(None)
                return
        self._free += 1
