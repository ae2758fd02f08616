"""Runs several requests as one, where that cannot change an answer."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from primserve.runtime import Model
from primserve.server.served import Cost, Shapes, Tensors

# Merging saves passes over the weights. Once a batch's own tensors outgrow the last-level cache
# there is nothing more to gain, and its first request only waits longer.
BATCH_MEMORY = 16 * 2**20


@dataclass(eq=False, slots=True)
class Job:
    inputs: Tensors
    shapes: Shapes
    cost: Cost
    rows: int
    priority: float
    queued_at: float
    answer: "asyncio.Future[Tensors]"


def choose_batch(model: Model, waiting: Iterable[Job], memory: int) -> list[Job]:
    """The most urgent job, and those that differ from it only in their number of rows."""
    first, *others = sorted(waiting, key=lambda job: job.priority)
    batch, room = [first], memory - first.cost.memory
    if model.batching_obstacle is None:
        row = [shape[1:] for shape in first.shapes]
        for job in others:
            if job.cost.memory <= room and [shape[1:] for shape in job.shapes] == row:
                batch.append(job)
                room -= job.cost.memory
    return batch


def run_batch(model: Model, batch: Sequence[Job]) -> list[Tensors]:
    if len(batch) == 1:
        return [model.run(batch[0].inputs)]
    joined = {name: np.concatenate([job.inputs[name] for job in batch]) for name in batch[0].inputs}
    outputs = model.run(joined)
    bounds = pairwise(accumulate((job.rows for job in batch), initial=0))
    return [{name: array[start:end] for name, array in outputs.items()} for start, end in bounds]
