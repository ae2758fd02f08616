"""Interrupts the requests whose clients are too slow, or have left."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, Self, TypeVar

from primserve.errors import Error
from primserve.ledger import OverBudgetError, Tier, ledger
from primserve.serving.errors import CLIENT_GONE, RequestError, status_of

_Result = TypeVar("_Result")

# A timer or a task costs a good part of a quick request, so one timer looks at them all this often.
_LOOK_SECONDS = 0.02
# Each look takes a core from a run. Long runs, whose clients are all listened to, need few.
_QUIET_LOOK_SECONDS = 0.5

# A client that sends or reads fewer bytes a second than this falls behind. A phone does better.
_SLOWEST_RATE = 16 * 1024

# When another request lacks room, a client that holds this much and is this far behind gives way.
NOTABLE_BYTES, _STALLED_SECONDS = 64 * 1024, 1.0


class Watchdog:
    """The ledger knows it as the last holder from which memory can be had back."""

    last_used = 0.0

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.watches: set[Watch] = set()
        self._timer: asyncio.TimerHandle | None = None
        self.is_alert = False
        self._memory_is_short = False
        ledger.register(Tier.CLIENTS, self)

    def wake(self, is_alert: bool = True) -> None:
        if self._timer:
            self._timer.cancel()
        seconds, self.is_alert = _LOOK_SECONDS if is_alert else _QUIET_LOOK_SECONDS, is_alert
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def evict(self) -> None:
        self._memory_is_short = bool(self.watches)

    def drop_stalled(self, readers_too: bool) -> list["asyncio.Task[Any]"]:
        """Gives their tasks, which have freed what they held once they are done."""
        stalled = [w for w in self.watches if w.is_stalled() and (readers_too or not w.is_reading)]
        for watch in stalled:
            watch.interrupt(watch.too_slow("and other requests needed its room"))
        return [watch.task for watch in stalled]

    async def make_room(self, readers_too: bool) -> bool:
        """Whether a request that was refused has reason to try again."""
        if tasks := self.drop_stalled(readers_too):
            await asyncio.wait(tasks, timeout=_STALLED_SECONDS)
        return bool(tasks)

    async def make_room_for(self, hold: Callable[[int], None], size: int) -> None:
        """Calls `hold(size)`. If there is no room, clients that have stalled give way first."""
        try:
            hold(size)
        except Error as error:
            if status_of(error) != 503 or not await self.make_room(
                isinstance(error, OverBudgetError)
            ):
                raise
            hold(size)

    def _look(self) -> None:
        if self._memory_is_short:
            self._memory_is_short = False
            self.drop_stalled(readers_too=True)
        now = monotonic()
        for watch in self.watches:
            watch.look(now)
        self._timer, self.is_alert = None, False
        if self.watches:
            self.wake(is_alert=not all(watch.is_settled() for watch in self.watches))


class Watch:
    """Cancels the task within its `with` block, and raises the reason in place of that."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self.task: Any = asyncio.current_task()
        # What the request holds while it waits for its client, and which way the bytes go.
        self.held, self.is_reading = 0, False
        # When the request must have arrived, however steadily it comes.
        self.deadline = math.inf
        # If the request lingers, this is awaited. It returns when the client leaves.
        self.until_gone: Callable[[], Awaitable[object]] | None = None
        self._listener: asyncio.Task[None] | None = None
        self._reason: RequestError | None = None
        self._has_lingered, self._behind = False, 0.0
        self._behind_since: float | None = None

    def __enter__(self) -> Self:
        self._watchdog.watches.add(self)
        if not self._watchdog.is_alert:
            self._watchdog.wake()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        self._watchdog.watches.discard(self)
        self.until_gone = None
        if self._listener:
            self._listener.cancel()
        if kind is asyncio.CancelledError:
            self._raise_reason()

    async def wait(self, transfer: Awaitable[_Result]) -> _Result:
        """Awaits something that only the client can bring about."""
        self._behind_since = monotonic() - self._behind
        try:
            return await transfer
        except asyncio.CancelledError:
            self._raise_reason()
            raise
        finally:
            self._behind, self._behind_since = monotonic() - self._behind_since, None

    def moved(self, size: int) -> None:
        """The client has sent or read this many bytes, and so caught up a little."""
        self._behind = max(self._behind - size / _SLOWEST_RATE, 0)

    def is_settled(self) -> bool:
        """Whether it only waits for the server, and will hear by itself if its client leaves."""
        return self._listener is not None and self._behind_since is None

    def is_stalled(self) -> bool:
        since = self._behind_since
        if since is None or self.held < NOTABLE_BYTES:
            return False
        return monotonic() - since > _STALLED_SECONDS

    def too_slow(self, cause: str) -> RequestError:
        what = "the reply was read too slowly" if self.is_reading else "the body took too long"
        return RequestError(408, f"{what} {cause}")

    def look(self, now: float) -> None:
        if (since := self._behind_since) is not None:
            if now > min(self.deadline, since + self._watchdog.timeout):
                self.interrupt(self.too_slow("(--request-timeout)"))
        elif self.until_gone and self._has_lingered and not self._listener:
            self._listener = asyncio.create_task(self._interrupt_after(self.until_gone))
        self._has_lingered = True

    def interrupt(self, reason: RequestError) -> None:
        if not self._reason:
            self._reason = reason
            self.task.cancel()

    async def _interrupt_after(self, until_gone: Callable[[], Awaitable[object]]) -> None:
        await until_gone()
        if self.until_gone:
            self.interrupt(RequestError(CLIENT_GONE, "the client left before its answer"))

    def _raise_reason(self) -> None:
        # If the task was also cancelled from outside, that comes first.
        if (reason := self._reason) and not self.task.uncancel():
            self._reason = None
            raise reason from None
        self._reason = None
