"""Interrupts a request whose body is late, or whose client has left."""

import asyncio
from typing import Any, Self

from starlette.types import Receive

from primserve.api.http.bodies import too_slow
from primserve.serving.errors import CLIENT_GONE, RequestError

# A timer or a task costs a good part of a quick request, so only those that linger get one.
_LINGERING_SECONDS = 0.02


class Watcher:
    def __init__(self, body_timeout: float) -> None:
        self.loop, self.body_timeout = asyncio.get_running_loop(), body_timeout
        self.newcomers: set[Watch] = set()
        self._will_look = False

    def add(self, watch: "Watch") -> None:
        self.newcomers.add(watch)
        if not self._will_look:
            self._will_look = True
            self.loop.call_later(_LINGERING_SECONDS, self._look)

    def _look(self) -> None:
        self._will_look = False
        while self.newcomers:
            self.newcomers.pop().begin()


class Watch:
    """Raises the reason for an interruption from its `with` block."""

    _has_body = False
    _pending: "asyncio.Handle | asyncio.Task[None] | None" = None
    _reason: RequestError | None = None

    def __init__(self, watcher: Watcher, receive: Receive) -> None:
        self._watcher, self._receive = watcher, receive
        self._task: Any = asyncio.current_task(watcher.loop)

    def __enter__(self) -> Self:
        self._watcher.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        self._watcher.newcomers.discard(self)
        if self._pending:
            self._pending.cancel()
        if self._reason and kind is asyncio.CancelledError:
            self._task.uncancel()
            raise self._reason from None

    def body_has_come(self) -> None:
        self._has_body = True
        if self._pending:
            self._pending.cancel()
            self.begin()

    def begin(self) -> None:
        loop, timeout = self._watcher.loop, self._watcher.body_timeout
        if self._has_body:
            self._pending = loop.create_task(self._until_gone())
        else:
            self._pending = loop.call_later(timeout, self._interrupt, too_slow())

    async def _until_gone(self) -> None:
        await self._receive()
        self._interrupt(RequestError(CLIENT_GONE, "the client left before its answer"))

    def _interrupt(self, reason: RequestError) -> None:
        self._reason = reason
        self._task.cancel()
