"""A request's tokens, on their way from a decoder's thread to the event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Self

from primserve.serving.statistics import Statistics
from primserve.tasks import Model
from primserve.tasks.generation.decoding import Delta
from primserve.tasks.generation.sequences import Job

if TYPE_CHECKING:
    from primserve.tasks.generation.prompts import Prepared


def _wake(loop: asyncio.AbstractEventLoop, news: asyncio.Event) -> None:
    with suppress(RuntimeError):  # the server has stopped
        loop.call_soon_threadsafe(news.set)


class TokenStream:
    """Iterating gives all the deltas that have come since the last time.

    The decoder never waits for it, and the room for every delta is charged beforehand.
    """

    def __init__(
        self, model: Model, decode: "Prepared", job: Job, statistics: Statistics, arrived: float
    ) -> None:
        self.model, self.decode, self._job = model, decode, job
        self._statistics, self._arrived = statistics, arrived
        self._news, self._counted = asyncio.Event(), 0
        job.notify = partial(_wake, asyncio.get_running_loop(), self._news)
        model.decoder.scheduler.on_step = statistics.add_run
        model.decoder.submit(job, model.run)

    @property
    def ended_at(self) -> float:
        return self._job.ended_at

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        job = self._job
        await self._until(lambda: bool(job.deltas))
        if not job.deltas:
            self._raise_failure()
            raise StopAsyncIteration
        self._count_tokens()
        return job.take_deltas()

    async def started(self) -> None:
        await self._until(lambda: bool(self._job.started_at))
        self._raise_failure()

    async def collect(self) -> list[Delta]:
        """All of them, with no work on the event loop meanwhile."""
        self._job.is_streamed = False
        await self._until(lambda: False)
        self._raise_failure()
        return self._job.take_deltas()

    def close(self) -> None:
        """Stops the job if it has not ended, and counts it."""
        job, statistics = self._job, self._statistics
        self.model.decoder.cancel(job)
        self._count_tokens()
        statistics.preemptions += job.pauses
        if job.first_token_at:
            statistics.first_token.add(job.first_token_at - self._arrived)
            statistics.prompt_tokens += sum(map(len, job.prompts))
            statistics.cached_tokens += job.cached_tokens
        if job.has_ended and (later := job.generated - job.choices) > 0:
            statistics.token_rate.add(later / (job.ended_at - job.first_token_at))
        # A traceback may keep the stream, which must not keep the memory.
        del self.model, self.decode, self._job

    async def _until(self, has_happened: Callable[[], bool]) -> None:
        while not (self._job.has_ended or has_happened()):
            await self._news.wait()
            self._news.clear()

    def _raise_failure(self) -> None:
        if self._job.error:
            raise self._job.error

    def _count_tokens(self) -> None:
        generated = self._job.generated
        self._statistics.generated_tokens += generated - self._counted
        self._counted = generated
