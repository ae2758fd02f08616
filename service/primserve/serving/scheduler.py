"""Decides where and when each request runs."""

import asyncio
import math
import time
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from primserve.serving.batching import BATCH_MEMORY, Answer, Job, Run, choose_batch, run_batch
from primserve.serving.errors import RequestError
from primserve.serving.served import ServedModel, Tensors
from primserve.serving.settings import Settings

# The trip to a thread and back costs about this much, so anything quicker runs on the event loop.
_INLINE_SECONDS = 250e-6

# Models that may run at the same moment. They share the native pool, and the system's scheduler
# keeps a short run from waiting for a long one. Further models take turns, a batch at a time.
_RUNNING_MODELS = 4

# Waiting jobs, each with any timer that would expire it.
_Queue = dict[Job, asyncio.TimerHandle | None]


@dataclass(slots=True)
class Request:
    """The inputs have the model's names, and come in its order."""

    inputs: Tensors
    # Seconds that the caller is willing to wait for the run to begin.
    timeout: float = math.inf
    # Lower goes first.
    priority: float = math.inf


def _expired() -> RequestError:
    return RequestError(504, "the request's timeout expired while it was waiting")


def _expire(job: Job) -> None:
    if not job.answer.done():
        job.answer.set_exception(_expired())


def _run_and_time(served: ServedModel, batch: list[Job]) -> list[Run]:
    # The thread's own time leaves out waiting for the interpreter, which an inline run is spared.
    before = time.thread_time()
    runs = run_batch(served.model, batch)
    seconds = time.thread_time() - before
    if not any(isinstance(run.results, Exception) for run in runs):  # a failure may be quick
        for job in batch:
            job.cost.seconds = min(job.cost.seconds, seconds)
    return runs


def _deliver(served: ServedModel, runs: list[Run]) -> None:
    for jobs, results, started, seconds in runs:
        if isinstance(results, Exception):
            if not jobs[0].answer.done():
                jobs[0].answer.set_exception(results)
            continue
        served.statistics.add_run(sum([job.cost.rows for job in jobs]), seconds)
        for job, outputs in zip(jobs, results, strict=True):
            if not job.answer.done():
                job.answer.set_result((outputs, started - job.queued_at, seconds))


class Scheduler:
    """A model runs one batch at a time, and what arrives meanwhile makes up the next."""

    def __init__(self, settings: Settings) -> None:
        self._loop = asyncio.get_running_loop()
        self._batch_memory = min(BATCH_MEMORY, settings.max_request_memory)
        self._threads = ThreadPoolExecutor(_RUNNING_MODELS, "model")
        self._turns = asyncio.Semaphore(_RUNNING_MODELS)
        self._tasks: set[asyncio.Task[None]] = set()
        # Each busy model's jobs, in order of arrival: those for the event loop, and for a thread.
        self._quick: dict[ServedModel, _Queue] = {}
        self._slow: dict[ServedModel, _Queue] = {}

    def submit(self, served: ServedModel, request: Request, deadline: float) -> Awaitable[Answer]:
        """Cancelling the wait drops the request, unless it has begun to run."""
        cost = served.cost(tuple([array.shape for array in request.inputs.values()]))
        if (now := time.perf_counter()) > deadline:
            raise _expired()
        job = Job(request.inputs, cost, request.priority, now, self._loop.create_future())
        if cost.seconds > _INLINE_SECONDS:
            return self._wait_for_thread(served, job, deadline - now)
        if served not in self._quick:
            # In two rounds, neither of which sleeps, the loop has decoded the requests that came
            # with this one, and those that came while it was decoding them.
            self._loop.call_soon(self._loop.call_soon, self._work_off_inline, served)
            self._quick[served] = {}
        self._quick[served][job] = None
        return job.answer

    def _work_off_inline(self, served: ServedModel) -> None:
        queue = self._quick.pop(served)
        while queue and (batch := self._take_batch(served, queue)):
            _deliver(served, run_batch(served.model, batch))

    async def _wait_for_thread(self, served: ServedModel, job: Job, seconds: float) -> Answer:
        if served not in self._slow:
            self._slow[served] = {}
            self._tasks.add(task := self._loop.create_task(self._work_off_on_thread(served)))
            task.add_done_callback(self._tasks.discard)
        queue = self._slow[served]
        queue[job] = timer = self._loop.call_later(seconds, _expire, job)
        try:
            return await job.answer
        finally:
            timer.cancel()
            queue.pop(job, None)

    async def _work_off_on_thread(self, served: ServedModel) -> None:
        while True:
            async with self._turns:
                if not (batch := self._take_batch(served, self._slow[served])):
                    del self._slow[served]
                    return
                runs = await self._loop.run_in_executor(self._threads, _run_and_time, served, batch)
                _deliver(served, runs)

    def _take_batch(self, served: ServedModel, queue: _Queue) -> list[Job]:
        if not (wanted := [job for job in queue if not job.answer.done()]):
            return []
        batch = choose_batch(served.model, wanted, self._batch_memory)
        for job in batch:
            if timer := queue.pop(job):
                timer.cancel()
        return batch
