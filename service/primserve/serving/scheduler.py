"""Decides where and when each request runs."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from primserve.ledger import ledger
from primserve.native import Engine
from primserve.native.thread_usage import take_usage
from primserve.serving import batching
from primserve.serving.batching import BATCH_MEMORY, Job, Run
from primserve.serving.errors import RequestError, too_large
from primserve.serving.served import ServedModel, Tensors
from primserve.serving.settings import Settings

_Result = TypeVar("_Result")

# The trip to a thread and back costs about this much, so anything quicker runs on the event loop.
_INLINE_SECONDS = 250e-6

# Models that may run at the same moment, however few the cores. The native pool shares those out,
# so a short run does not wait for a long one. Further models take turns, a batch at a time.
_RUNNING_MODELS = 4

# A batch of a small model gains less from more cores than these than another batch would.
_TEAM_CORES = 8

# Shorter runs gain more from being merged than from running side by side.
_LEAST_MEASURED_SECONDS = 1e-3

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


@dataclass(eq=False, slots=True)
class _Running:
    served: ServedModel
    batch: list[Job]
    cores: int


def expired() -> RequestError:
    return RequestError(504, "the request's timeout expired before its run had ended")


def _expire(job: Job) -> None:
    if not job.answer.done():
        job.answer.set_exception(expired())


def _is_wanted(queue: _Queue) -> bool:
    return not all(job.answer.done() for job in queue)


def _patiently(work: Callable[..., _Result], *arguments: object) -> _Result:
    with ledger.waiting():
        return work(*arguments)


def _run_and_time(batch: list[Job], limit: int) -> tuple[list[Run], int | None]:
    """Also returns the cores that the batch could keep busy, if it was long enough to tell."""

    def check_array(size: int) -> None:
        """A size that depends on values could not be checked before the run."""
        if size > max(limit, _ALWAYS_ALLOWED_BYTES):
            raise too_large("a stage of the run", size, limit, "max-request-memory")

    # The thread's own time leaves out waiting for the interpreter, which an inline run is spared.
    before, _ = time.thread_time(), take_usage()
    runs = batching.run_batch(batch, check_array)
    seconds, native = time.thread_time() - before, take_usage()
    # A run that failed or was stopped may have been quick.
    if len(runs) == 1 and runs[0].jobs is batch and not isinstance(runs[0].results, Exception):
        for job in batch:
            job.cost.seconds = min(job.cost.seconds, seconds)
    # Runs that are mostly Python could not overlap.
    if seconds < _LEAST_MEASURED_SECONDS or native.seconds < seconds / 2:
        return runs, None
    return runs, min(round(native.thread_seconds / native.seconds), _TEAM_CORES)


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
    """What arrives while a model runs makes up its next batch, which starts once cores are free."""

    def __init__(self, settings: Settings) -> None:
        self._batch_memory = min(BATCH_MEMORY, settings.max_request_memory)
        self._limit = settings.max_request_memory
        self._batch_tokens = settings.max_batch_tokens
        cores = Engine().threads
        self.cores = min(settings.threads or cores, cores)
        self._threads = ThreadPoolExecutor(_RUNNING_MODELS + self.cores, "model")
        self._planners = ThreadPoolExecutor(_RUNNING_MODELS, "planner")
        self._preparers = ThreadPoolExecutor(_RUNNING_MODELS, "preparer")
        # Each busy model's jobs: those for the event loop, and those for a thread. The model whose
        # turn is next comes first.
        self._quick: dict[ServedModel, _Queue] = {}
        self._slow: dict[ServedModel, _Queue] = {}
        self._running: set[_Running] = set()
        # The cores that each model's last batch could keep busy.
        self._widths: WeakKeyDictionary[ServedModel, int] = WeakKeyDictionary()
        self._is_closed = False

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
        self._is_closed = True
        for jobs in (*self._slow.values(), *(each.batch for each in self._running)):
            for job in jobs:
                job.answer.cancel()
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
        if self._is_closed:
            job.answer.cancel()
            return
        queue = self._slow.setdefault(served, {})
        loop.call_soon(self._start_batches)  # by when the jobs that came with this one are queued
        queue[job] = None
        timer = loop.call_later(job.deadline - time.perf_counter(), _expire, job)

        def forget(_: object) -> None:
            timer.cancel()
            queue.pop(job, None)

        job.answer.add_done_callback(forget)

    def _start_batches(self) -> None:
        """Each waiting model gets one batch before any gets a further one."""
        self._slow = {served: queue for served, queue in self._slow.items() if _is_wanted(queue)}
        busy = {each.served for each in self._running}
        for served in self._slow:
            if served not in busy:
                if len(busy) >= _RUNNING_MODELS and not self._has_cores_for(served):
                    return
                if self._start_batch(served):
                    busy.add(served)
        for served in self._slow:
            while self._has_cores_for(served) and self._start_batch(served):
                pass

    def _width(self, served: ServedModel) -> int:
        return self._widths.get(served, self.cores)

    def _has_cores_for(self, served: ServedModel) -> bool:
        return sum([each.cores for each in self._running]) + self._width(served) <= self.cores

    def _start_batch(self, served: ServedModel) -> bool:
        if not (batch := self._take_batch(self._slow[served])):
            return False
        self._running.add(running := _Running(served, batch, self._width(served)))
        loop = batch[0].answer.get_loop()
        run = loop.run_in_executor(self._threads, _run_and_time, batch, self._limit)
        run.add_done_callback(partial(self._end_batch, running))
        return True

    def _end_batch(
        self, running: _Running, run: "asyncio.Future[tuple[list[Run], int | None]]"
    ) -> None:
        served = running.served
        try:
            if not run.cancelled():
                runs, width = run.result()
                _deliver(served, runs)
                if width:
                    self._widths[served] = width
        finally:
            for job in running.batch:
                job.answer.cancel()  # those that have their answers keep them
            self._running.remove(running)
            self._slow[served] = self._slow.pop(served, {})
            self._start_batches()

    def _take_batch(self, queue: _Queue) -> list[Job]:
        if not (wanted := [job for job in queue if not job.answer.done()]):
            return []
        batch = batching.choose_batch(wanted, self._batch_memory, self._batch_tokens)
        for job in batch:
            del queue[job]
        return batch
