"""Decides where and when each request runs."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from primserve.ledger import ledger
from primserve.serving import batching
from primserve.serving.batching import BATCH_MEMORY, Job, Run
from primserve.serving.errors import RequestError, too_large
from primserve.serving.served import ServedModel, Tensors
from primserve.serving.settings import Settings

_Result = TypeVar("_Result")

# The trip to a thread and back costs about this much, so anything quicker runs on the event loop.
_INLINE_SECONDS = 250e-6

# Models that may run at the same moment. They share the native pool, and the system's scheduler
# keeps a short run from waiting for a long one. Further models take turns, a batch at a time.
_RUNNING_MODELS = 4

# A run's workspace is rounded up to less than this, however little it needs.
_ALWAYS_ALLOWED_BYTES = 2**20

# Waiting jobs, in order of arrival.
_Queue = dict[Job, None]


@dataclass(slots=True)
class Request:
    """The inputs have the model's names, and come in its order."""

    inputs: Tensors
    # Seconds that the caller is willing to wait for the answer.
    timeout: float = math.inf
    # Lower goes first.
    priority: float = math.inf


def expired() -> RequestError:
    return RequestError(504, "the request's timeout expired before its run had ended")


def _expire(job: Job) -> None:
    if not job.answer.done():
        job.answer.set_exception(expired())


def _patiently(work: Callable[..., _Result], *arguments: object) -> _Result:
    with ledger.waiting():
        return work(*arguments)


def _run_and_time(batch: list[Job], limit: int) -> list[Run]:
    def check_array(size: int) -> None:
        """A size that depends on values could not be checked before the run."""
        if size > max(limit, _ALWAYS_ALLOWED_BYTES):
            raise too_large("a stage of the run", size, limit, "max-request-memory")

    # The thread's own time leaves out waiting for the interpreter, which an inline run is spared.
    before = time.thread_time()
    runs = batching.run_batch(batch, check_array)
    seconds = time.thread_time() - before
    # A run that failed or was stopped may have been quick.
    if len(runs) == 1 and runs[0].jobs is batch and not isinstance(runs[0].results, Exception):
        for job in batch:
            job.cost.seconds = min(job.cost.seconds, seconds)
    return runs


def _deliver(served: ServedModel, runs: list[Run]) -> None:
    for jobs, results, started, finished in runs:
        if isinstance(results, Exception):
            if not jobs[0].answer.done():
                jobs[0].answer.set_exception(results)
            continue
        if not jobs[0].is_profile:
            served.statistics.add_run(sum([job.cost.rows for job in jobs]), finished - started)
        for job, result in zip(jobs, results, strict=True):
            if not job.answer.done():
                job.answer.set_result((result, started, finished))


class Scheduler:
    """A model runs one batch at a time, and what arrives meanwhile makes up the next."""

    def __init__(self, settings: Settings) -> None:
        self._batch_memory = min(BATCH_MEMORY, settings.max_request_memory)
        self._limit = settings.max_request_memory
        self._batch_tokens = settings.max_batch_tokens
        self._threads = ThreadPoolExecutor(_RUNNING_MODELS, "model")
        self._planners = ThreadPoolExecutor(_RUNNING_MODELS, "planner")
        self._preparers = ThreadPoolExecutor(_RUNNING_MODELS, "preparer")
        self._turns = asyncio.Semaphore(_RUNNING_MODELS)
        self._tasks: set[asyncio.Task[None]] = set()
        # Each busy model's jobs: those for the event loop, and those for a thread.
        self._quick: dict[ServedModel, _Queue] = {}
        self._slow: dict[ServedModel, _Queue] = {}

    def plan(self, work: Callable[..., _Result], *arguments: object) -> Awaitable[_Result]:
        """Runs work that may make a plan on a thread, where it waits for no model's run."""
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(self._planners, _patiently, work, *arguments)

    def prepare(self, step: Callable[..., _Result], *arguments: object) -> "Future[_Result]":
        """Takes one short step of a task on a thread, in turn with other requests' steps."""
        return self._preparers.submit(_patiently, step, *arguments)

    def submit(self, served: ServedModel, job: Job) -> None:
        """Cancelling `job.answer` drops the job, and stops its run unless others share that."""
        if job.cost.seconds > _INLINE_SECONDS or job.is_profile:
            self._queue_for_thread(served, job)
        elif served in self._quick:
            self._quick[served][job] = None
        else:
            # In two rounds, neither of which sleeps, the loop has decoded the requests that came
            # with this one, and those that came while it was decoding them.
            loop = job.answer.get_loop()
            loop.call_soon(loop.call_soon, self._work_off_inline, served)
            self._quick[served] = {job: None}

    def close(self) -> None:
        """Runs that are under way stop at their next checkpoint."""
        for task in self._tasks:
            task.cancel()
        for threads in (self._threads, self._planners, self._preparers):
            threads.shutdown(wait=False, cancel_futures=True)

    def _work_off_inline(self, served: ServedModel) -> None:
        queue = self._quick.pop(served)
        while queue and (batch := self._take_batch(queue)):
            # Planning, waiting for memory and finding the job at fault are work for a thread.
            if batch[0].model.is_planned(batching.merged_shapes(batch)):
                with suppress(Exception):
                    _deliver(served, [batching.run_together(batch)])
                    continue
            for job in batch:
                self._queue_for_thread(served, job)

    def _queue_for_thread(self, served: ServedModel, job: Job) -> None:
        loop = job.answer.get_loop()
        if served not in self._slow:
            self._slow[served] = {}
            self._tasks.add(task := loop.create_task(self._work_off_on_thread(served)))
            task.add_done_callback(self._tasks.discard)
        queue = self._slow[served]
        queue[job] = None
        timer = loop.call_later(job.deadline - time.perf_counter(), _expire, job)

        def forget(_: object) -> None:
            timer.cancel()
            queue.pop(job, None)

        job.answer.add_done_callback(forget)

    async def _work_off_on_thread(self, served: ServedModel) -> None:
        loop, queue = asyncio.get_running_loop(), self._slow[served]
        batch: list[Job] = []
        try:
            while queue:
                async with self._turns:
                    if not (batch := self._take_batch(queue)):
                        break
                    _deliver(
                        served,
                        await loop.run_in_executor(
                            self._threads, _run_and_time, batch, self._limit
                        ),
                    )
                    batch = []
        finally:
            del self._slow[served]
            for job in (*batch, *queue):
                job.answer.cancel()

    def _take_batch(self, queue: _Queue) -> list[Job]:
        if not (wanted := [job for job in queue if not job.answer.done()]):
            return []
        batch = batching.choose_batch(wanted, self._batch_memory, self._batch_tokens)
        for job in batch:
            del queue[job]
        return batch
