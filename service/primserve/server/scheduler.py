"""Decides where and when each request runs."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from primserve.server.batching import BATCH_MEMORY, Job, choose_batch, run_batch
from primserve.server.errors import RequestError
from primserve.server.served import ServedModel, Tensors
from primserve.server.settings import Settings

# The trip to a thread and back costs about this much, so anything quicker runs on the event loop.
_INLINE_SECONDS = 250e-6

# Models that may run at the same moment. They share the native pool, and the system's scheduler
# keeps a short run from waiting for a long one. Further models take turns, a batch at a time.
_RUNNING_MODELS = 4


@dataclass(slots=True)
class Request:
    """The inputs have the model's names and types, and come in its order."""

    inputs: Tensors
    # Seconds that the caller is willing to wait for the run to begin.
    timeout: float = math.inf
    # Lower goes first.
    priority: float = math.inf


def _expired() -> RequestError:
    return RequestError(504, "the request's timeout expired while it was waiting")


def _timed_run(served: ServedModel, batch: list[Job]) -> tuple[list[Tensors], float, float]:
    started, busy_before = time.perf_counter(), time.thread_time()
    results = run_batch(served.model, batch)
    # The thread's own time leaves out waiting for the interpreter, which an inline run is spared.
    busy = time.thread_time() - busy_before
    for job in batch:
        job.cost.seconds = min(job.cost.seconds, busy)
    return results, started, time.perf_counter() - started


class Scheduler:
    """A model runs one batch at a time, and what arrives meanwhile makes up the next."""

    def __init__(self, settings: Settings) -> None:
        self._batch_memory = min(BATCH_MEMORY, settings.max_request_memory)
        self._threads = ThreadPoolExecutor(_RUNNING_MODELS, "model")
        self._turns = asyncio.Semaphore(_RUNNING_MODELS)
        # Each busy model's waiting jobs, in order of arrival, with the timers that expire them.
        self._waiting: dict[ServedModel, dict[Job, asyncio.TimerHandle]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, served: ServedModel, request: Request, deadline: float) -> Tensors:
        """Cancelling the call drops the request, unless it has begun to run."""
        shapes = tuple([array.shape for array in request.inputs.values()])
        cost, now = served.cost(shapes), time.perf_counter()
        rows = shapes[0][0] if shapes and served.has_batch_axis else 1
        if now > deadline:
            raise _expired()
        if cost.seconds < _INLINE_SECONDS:
            outputs = served.model.run(request.inputs)
            seconds = time.perf_counter() - now
            served.statistics.add_run(rows, seconds)
            served.statistics.queue.add(0)
            served.statistics.compute.add(seconds)
            return outputs

        loop = asyncio.get_running_loop()
        job = Job(request.inputs, shapes, cost, rows, request.priority, now, loop.create_future())
        if served not in self._waiting:
            self._waiting[served] = {}
            self._tasks.add(task := loop.create_task(self._work_off(served)))
            task.add_done_callback(self._tasks.discard)
        waiting = self._waiting[served]
        waiting[job] = timer = loop.call_later(deadline - now, _fail, job, _expired())
        try:
            return await job.answer
        finally:
            timer.cancel()
            waiting.pop(job, None)

    async def _work_off(self, served: ServedModel) -> None:
        waiting = self._waiting[served]
        while True:
            async with self._turns:
                if not (wanted := [job for job in waiting if not job.answer.done()]):
                    del self._waiting[served]
                    return
                batch = choose_batch(served.model, wanted, self._batch_memory)
                for job in batch:
                    waiting.pop(job).cancel()
                await self._run(served, batch)

    async def _run(self, served: ServedModel, batch: list[Job]) -> None:
        try:
            results, started, seconds = await asyncio.get_running_loop().run_in_executor(
                self._threads, _timed_run, served, batch
            )
        except Exception as error:
            if len(batch) == 1:
                _fail(batch[0], error)
                return
            # Halving finds the request at fault, which then fails alone.
            await self._run(served, batch[: len(batch) // 2])
            await self._run(served, batch[len(batch) // 2 :])
            return
        served.statistics.add_run(sum(job.rows for job in batch), seconds)
        for job, outputs in zip(batch, results, strict=True):
            served.statistics.queue.add(started - job.queued_at)
            served.statistics.compute.add(seconds)
            if not job.answer.done():
                job.answer.set_result(outputs)


def _fail(job: Job, error: Exception) -> None:
    if not job.answer.done():
        job.answer.set_exception(error)
