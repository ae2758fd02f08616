"""What the plans that the calling thread runs ask of the thread pool."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from primserve.native.library import call, ffi, lib
from primserve.native.memory import Array


class Usage(NamedTuple):
    seconds: float
    # The same, with each step's multiplied by the threads that it could use.
    thread_seconds: float


class Region(NamedTuple):
    threads: int
    task_seconds: Array


class RecordedStep(NamedTuple):
    """`seconds` includes the tasks of its regions."""

    seconds: float
    regions: list[Region]


def take_usage() -> Usage:
    """Of the runs since the last call."""
    usage = lib.ps_program_take_usage()
    return Usage(usage.seconds, usage.thread_seconds)


def record_steps(run: Callable[[], object]) -> list[RecordedStep]:
    """Calls `run`, whose work is cut for its threads as ever, but is done and timed on this one."""
    count = ffi.new("size_t *")
    call(lib.ps_program_record_regions)
    try:
        run()
    finally:
        entries = lib.ps_program_take_regions(count)
    log = np.frombuffer(ffi.buffer(entries, 8 * count[0])).copy()
    steps: list[RecordedStep] = []
    regions: list[Region] = []
    while log.size:
        threads, end = int(log[0]), 2 + int(log[1])
        if threads:
            regions.append(Region(threads, log[2:end]))
        else:
            steps.append(RecordedStep(float(log[2]), regions))
            regions = []
        log = log[end:]
    return steps
