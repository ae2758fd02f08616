"""Runs several requests as one, where that cannot change an answer."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from primserve.errors import Error
from primserve.ledger import OverBudgetError, ledger
from primserve.runtime.plan import Checkpoint, Shapes
from primserve.serving.errors import RequestError
from primserve.serving.served import Cost, Tensors
from primserve.tasks import Model
from primserve.tasks.batches import Example

# Merging saves passes over the weights. Once a batch's own tensors outgrow the last-level cache
# there is nothing more to gain, and its first request only waits longer.
BATCH_MEMORY = 16 * 2**20

# A job's result, and the times at which its run began and ended.
Answer = tuple[Any, float, float]


class Part(NamedTuple):
    """Prepared texts or images of one request. Its result is a list of each one's outputs."""

    examples: Sequence[Example]
    tokens: int
    # Raises if a run on inputs of these shapes would take more memory than the limits allow.
    check_memory: Callable[[Model, Shapes], object]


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
    # It stands in for the inputs.
    part: Part | None = None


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


def choose_batch(waiting: Iterable[Job], memory: int, tokens: int) -> list[Job]:
    """The most urgent job, and those that can share its run within `memory` or `tokens`.

    Tensors must differ only in their number of rows. Parts may hold texts of any lengths.
    """
    first, *others = sorted(waiting, key=attrgetter("priority"))
    if first.part:
        batch, room = [first], tokens - first.part.tokens
        for job in others:
            if job.part and job.part.tokens <= room and job.model is first.model:
                batch.append(job)
                room -= job.part.tokens
        return batch
    batch, room = [first], memory - first.cost.memory
    if first.model.batching_obstacle is None and first.cost.row_shapes and not first.is_profile:
        for job in others:
            cost = job.cost
            if (
                cost.memory <= room
                and cost.row_shapes == first.cost.row_shapes
                and not (job.is_profile or job.part)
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


def _bounds(batch: list[Job]) -> Iterable[tuple[int, int]]:
    return pairwise(accumulate([job.cost.rows for job in batch], initial=0))


def _run_part(model: Model, part: Part, checkpoint: Checkpoint) -> list[Tensors]:
    """Takes it in halves if there is no memory for all of it. Only a lone input waits for room."""

    def run(inputs: Tensors) -> Tensors:
        part.check_memory(model, tuple([array.shape for array in inputs.values()]))
        return model.run(inputs, checkpoint=checkpoint)

    try:
        checkpoint()
        with nullcontext() if len(part.examples) == 1 else ledger.not_waiting():
            return model.run_examples(part.examples, run)
    except (RequestError, OverBudgetError):
        if len(part.examples) == 1:
            raise
    middle = len(part.examples) // 2
    halves = [part._replace(examples=e) for e in (part.examples[:middle], part.examples[middle:])]
    return [outputs for half in halves for outputs in _run_part(model, half, checkpoint)]


def run_together(batch: list[Job]) -> Run:
    """Raises if any of the jobs fails."""
    first, checkpoint, started = batch[0], partial(stop_if_abandoned, batch), time.perf_counter()
    results: list[Any]
    if first.part:
        examples = [each for job in batch if job.part for each in job.part.examples]
        found = _run_part(first.model, first.part._replace(examples=examples), checkpoint)
        results = [found[start:end] for start, end in _bounds(batch)]
    elif first.is_profile:
        results = [first.model.profile(first.inputs, checkpoint=checkpoint)]
    elif len(batch) == 1:
        results = [first.model.run(first.inputs, checkpoint=checkpoint)]
    else:
        joined = {name: _join([job.inputs[name] for job in batch]) for name in first.inputs}
        outputs = first.model.run(joined, checkpoint=checkpoint).items()
        results = [{name: array[a:b] for name, array in outputs} for a, b in _bounds(batch)]
    return Run(batch, results, started, time.perf_counter())


def run_batch(batch: list[Job], check_array: Callable[[int], None]) -> list[Run]:
    """One run, unless it fails. Then halving finds the job at fault, which fails alone."""
    try:
        stop_if_abandoned(batch)
        alone = ledger.waiting(partial(stop_if_abandoned, batch), check_array)
        with alone if len(batch) == 1 else nullcontext():
            return [run_together(batch)]
    except AbandonedError:
        return []
    except Exception as error:
        if len(batch) == 1:
            if isinstance(error, Error):  # its frames hold the run's tensors, and explain nothing
                error.__traceback__ = error.__context__ = error.__cause__ = None
            return [Run(batch, error, 0, 0)]
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    return [run for half in halves for run in run_batch(half, check_array)]
