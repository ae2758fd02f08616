"""Runs several requests as one, where that cannot change an answer."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from primserve.errors import Error
from primserve.ledger import ledger
from primserve.runtime import Model
from primserve.runtime.plan import Shapes
from primserve.serving.served import Cost, Tensors

# Merging saves passes over the weights. Once a batch's own tensors outgrow the last-level cache
# there is nothing more to gain, and its first request only waits longer.
BATCH_MEMORY = 16 * 2**20

# A job's result, and the times at which its run began and ended.
Answer = tuple[Any, float, float]


@dataclass(eq=False, slots=True)
class Job:
    model: Model
    inputs: Tensors
    cost: Cost
    priority: float
    deadline: float
    answer: "asyncio.Future[Answer]"
    # Its result is the time of each primitive, and not the outputs.
    is_profile: bool = False


class Run(NamedTuple):
    """One call of a model, with each job's result. A run that failed had one job."""

    jobs: list[Job]
    results: list[Any] | Exception
    started: float
    finished: float


class AbandonedError(Error):
    """No one waits for the run any more."""


def stop_if_abandoned(batch: list[Job]) -> None:
    if all(job.answer.done() for job in batch):
        raise AbandonedError


def choose_batch(waiting: Iterable[Job], memory: int) -> list[Job]:
    """The most urgent job, and those that differ from it only in their number of rows."""
    first, *others = sorted(waiting, key=attrgetter("priority"))
    batch, room = [first], memory - first.cost.memory
    if first.model.batching_obstacle is None and not first.is_profile:
        for job in others:
            cost = job.cost
            if (
                cost.memory <= room
                and cost.row_shapes == first.cost.row_shapes
                and not job.is_profile
            ):
                batch.append(job)
                room -= cost.memory
    return batch


def merged_shapes(batch: list[Job]) -> Shapes:
    arrays = batch[0].inputs.values()
    if len(batch) == 1:
        return tuple([array.shape for array in arrays])
    rows = sum([job.cost.rows for job in batch])
    return tuple([(rows, *array.shape[1:]) for array in arrays])


def _join(arrays: list[Any]) -> Any:
    return ledger.array(sum([each.nbytes for each in arrays]), np.concatenate, arrays)


def run_together(batch: list[Job]) -> Run:
    """Raises if any of the jobs fails."""
    first, checkpoint, started = batch[0], partial(stop_if_abandoned, batch), time.perf_counter()
    results: list[Any]
    if first.is_profile:
        results = [first.model.profile(first.inputs, checkpoint=checkpoint)]
    elif len(batch) == 1:
        results = [first.model.run(first.inputs, checkpoint=checkpoint)]
    else:
        joined = {name: _join([job.inputs[name] for job in batch]) for name in first.inputs}
        outputs = first.model.run(joined, checkpoint=checkpoint).items()
        bounds = pairwise(accumulate([job.cost.rows for job in batch], initial=0))
        results = [{name: array[start:end] for name, array in outputs} for start, end in bounds]
    return Run(batch, results, started, time.perf_counter())


def run_batch(batch: list[Job]) -> list[Run]:
    """One run, unless it fails. Then halving finds the job at fault, which fails alone."""
    try:
        stop_if_abandoned(batch)
        with (
            ledger.waiting(partial(stop_if_abandoned, batch)) if len(batch) == 1 else nullcontext()
        ):
            return [run_together(batch)]
    except AbandonedError:
        return []
    except Exception as error:
        if len(batch) == 1:
            if isinstance(error, Error):  # its frames hold the run's tensors, and explain nothing
                error.__traceback__ = error.__context__ = error.__cause__ = None
            return [Run(batch, error, 0, 0)]
    return run_batch(batch[: len(batch) // 2]) + run_batch(batch[len(batch) // 2 :])
