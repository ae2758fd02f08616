"""Runs several requests as one, where that cannot change an answer."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from primserve.runtime import Model
from primserve.serving.served import Cost, Tensors

# Merging saves passes over the weights. Once a batch's own tensors outgrow the last-level cache
# there is nothing more to gain, and its first request only waits longer.
BATCH_MEMORY = 16 * 2**20

# A request's outputs, the seconds that it waited, and the seconds of its run.
Answer = tuple[Tensors, float, float]


@dataclass(eq=False, slots=True)
class Job:
    inputs: Tensors
    cost: Cost
    priority: float
    queued_at: float
    answer: "asyncio.Future[Answer]"


class Run(NamedTuple):
    """One call of a model, with each job's outputs. A run that failed had one job."""

    jobs: list[Job]
    results: list[Tensors] | Exception
    started: float
    seconds: float


def choose_batch(model: Model, waiting: Iterable[Job], memory: int) -> list[Job]:
    """The most urgent job, and those that differ from it only in their number of rows."""
    first, *others = sorted(waiting, key=attrgetter("priority"))
    batch, room = [first], memory - first.cost.memory
    if model.batching_obstacle is None:
        for job in others:
            if job.cost.memory <= room and job.cost.row_shapes == first.cost.row_shapes:
                batch.append(job)
                room -= job.cost.memory
    return batch


def _run_merged(model: Model, batch: list[Job]) -> list[Tensors]:
    joined = {name: np.concatenate([job.inputs[name] for job in batch]) for name in batch[0].inputs}
    outputs = model.run(joined).items()
    bounds = pairwise(accumulate([job.cost.rows for job in batch], initial=0))
    return [{name: array[start:end] for name, array in outputs} for start, end in bounds]


def run_batch(model: Model, batch: list[Job]) -> list[Run]:
    """One run, unless it fails. Then halving finds the job at fault, which fails alone."""
    started = time.perf_counter()
    try:
        results = _run_merged(model, batch) if len(batch) > 1 else [model.run(batch[0].inputs)]
    except Exception as error:
        if len(batch) == 1:
            return [Run(batch, error, started, 0)]
    else:
        return [Run(batch, results, started, time.perf_counter() - started)]
    return run_batch(model, batch[: len(batch) // 2]) + run_batch(model, batch[len(batch) // 2 :])
