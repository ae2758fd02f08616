"""Projects the time of a run to more cores than this machine has.

The model is planned for T threads. One thread then runs and times every task of every parallel
region, and the times are scheduled on T cores by the pool's own rules. Each region pays a fixed
cost, and whatever lies outside the tasks, Python included, stays serial.

It leaves out what one core cannot show: traffic between caches, the limit of memory's bandwidth,
and the lower clock of a busy chip.
"""

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from primserve.native.thread_usage import RecordedStep, Region, record_steps

# To begin and end a region. Two real threads take about 0.4 us. Each further one is assumed to add
# a cache line's trip each way, of which several overlap.
REGION_SECONDS, SECONDS_PER_THREAD = 0.5e-6, 0.05e-6
# To take a task from another thread's share, which moves one cache line.
STEAL_SECONDS = 0.1e-6


class Recording(NamedTuple):
    steps: list[RecordedStep]
    # Of the run, outside its steps.
    host_seconds: float


def record(run: Callable[[], object]) -> Recording:
    seconds = []

    def timed() -> None:
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)

    steps = record_steps(timed)
    return Recording(steps, seconds[0] - sum(step.seconds for step in steps))


def _serial_seconds(step: RecordedStep) -> float:
    return step.seconds - sum(float(region.task_seconds.sum()) for region in step.regions)


def typical(recordings: Sequence[Recording]) -> Recording:
    """The median of each task and of each serial part, over recordings of the same run."""
    steps = []
    for alike in zip(*(each.steps for each in recordings), strict=True):
        regions = [
            Region(same[0].threads, np.median([each.task_seconds for each in same], axis=0))
            for same in zip(*(step.regions for step in alike), strict=True)
        ]
        serial = float(np.median([_serial_seconds(step) for step in alike]))
        in_tasks = sum(float(each.task_seconds.sum()) for each in regions)
        steps.append(RecordedStep(serial + in_tasks, regions))
    return Recording(steps, float(np.median([each.host_seconds for each in recordings])))


def _victims(thread: int, threads: int) -> Iterator[int]:
    """The shares that a thread steals from, as in native/src/platform/thread_pool.cpp."""
    step = 1
    while step < threads:
        yield (thread + step) % threads
        step += step if thread else 1


def makespan(threads: int, task_seconds: Sequence[float]) -> float:
    """When the last task ends, if each thread works through its share and then steals."""
    shares = [deque(part.tolist()) for part in np.array_split(np.array(task_seconds), threads)]
    free, now = [(0.0, thread) for thread in range(threads)], 0.0
    while free:
        now, thread = heapq.heappop(free)
        if shares[thread]:
            heapq.heappush(free, (now + shares[thread].popleft(), thread))
        elif victim := next(filter(None, (shares[i] for i in _victims(thread, threads))), None):
            heapq.heappush(free, (now + STEAL_SECONDS + victim.pop(), thread))
    return now


def step_seconds(step: RecordedStep) -> float:
    return _serial_seconds(step) + sum(
        REGION_SECONDS + SECONDS_PER_THREAD * threads + makespan(threads, tasks.tolist())
        for threads, tasks in step.regions
    )


def run_seconds(recording: Recording) -> float:
    return recording.host_seconds + sum(map(step_seconds, recording.steps))
