"""Turns texts and images into the tensors that a model takes, to calibrate and measure on."""

from collections.abc import Sequence
from importlib.resources import files
from itertools import pairwise

from primserve.tasks import Classify, Embed, Model
from primserve.tasks.batches import Tensors

# Ranking the layers runs the first few samples once for each layer, so a sample is kept small.
_INPUTS_PER_SAMPLE = 8


def usual_texts() -> list[str]:
    """Queries, passages, reviews and the like, in nine languages. A language model wrote them."""
    return files(__package__).joinpath("texts.txt").read_text(encoding="utf-8").splitlines()


def prepared(model: Model, inputs: Sequence[object]) -> list[Tensors]:
    """What the model is run on when it answers these texts or images."""
    seen: list[Tensors] = []

    def run(tensors: Tensors) -> Tensors:
        seen.append(tensors)
        return model.run(tensors)

    for start in range(0, len(inputs), _INPUTS_PER_SAMPLE):
        part = inputs[start : start + _INPUTS_PER_SAMPLE]
        if model.task and model.task.answers(Embed):
            model.perform(Embed(part, truncate=True), run)
        else:
            model.perform(Classify(part, truncate=True), run)
    return seen


def prepared_texts(model: Model, lines: Sequence[str]) -> list[Tensors]:
    """A tab parts a classifier's pair. Without tabs, a reranker pairs each line with the next."""
    kind = model.task.kind if model.task else None
    if kind not in ("reranking", "text-classification"):
        return prepared(model, lines)
    if kind == "reranking" and not any("\t" in line for line in lines):
        return prepared(model, [*pairwise([*lines, lines[0]])])
    return prepared(model, [line.split("\t", 1) if "\t" in line else line for line in lines])
