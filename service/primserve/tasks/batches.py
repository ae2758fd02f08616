"""Lays prepared inputs out as a model takes them, and hands each its share of the outputs."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from primserve.graph.ops.paged_attention import PAGE_TOKENS
from primserve.ledger import ledger
from primserve.native import DTYPES, Array
from primserve.runtime import TensorInfo
from primserve.runtime.decoder_inputs import KV_CACHE, step_inputs

if TYPE_CHECKING:
    from primserve.tasks.text import Span

Tensors = dict[str, Array]
_Result = TypeVar("_Result")

# A padded run wastes at most this share of a text's rows. Beyond it, a further run costs less.
_MOST_PADDING = 1 / 4

# The texts of a decoder's run. However short, each takes a page and a row of logits.
_MOST_PAGED = 32


@dataclass(slots=True)
class Example:
    """One prepared input: a row of token ids above a row of their types, or an image's pixels."""

    values: Array
    # What it takes of a batch's budget.
    tokens: int
    # The leading tokens that pooling may have to leave out.
    prompt_length: int = 0
    spans: Sequence["Span"] = ()


# Work that yields parts to be run, and is sent each part's outputs. An empty part is only a pause,
# at which a server attends to others.
Steps = Generator[list[Example], list[Tensors], _Result]


class Collator:
    """Knows one way in which models take a batch."""

    def __init__(self, inputs: Sequence[TensorInfo], outputs: Sequence[str]) -> None:
        self._inputs, self._outputs = {info.name: info for info in inputs}, outputs

    def run(
        self, examples: Sequence[Example], run: Callable[[Tensors], Tensors], alone: bool
    ) -> list[Tensors]:
        """Each example's outputs. With `alone`, no run that pads or stacks has two of them."""
        results: dict[int, Tensors] = {}
        for group in self._groups(examples, alone):
            members = [examples[index] for index in group]
            arrays = self._collate(members)
            outputs = run({name: arrays[name] for name in self._inputs})
            wanted = {name: outputs[name] for name in self._outputs}
            results |= zip(group, self._split(members, wanted), strict=True)
        return [results[index] for index in range(len(examples))]

    def _groups(self, examples: Sequence[Example], alone: bool) -> list[list[int]]:
        """The examples that share a run, largest first."""
        groups: list[list[int]] = []
        for index in sorted(range(len(examples)), key=lambda i: examples[i].values.shape)[::-1]:
            if groups and not alone and self._may_join(examples[groups[-1][0]], examples[index]):
                groups[-1].append(index)
            else:
                groups.append([index])
        return groups

    def _may_join(self, largest: Example, other: Example) -> bool:
        return bool(largest.values.shape == other.values.shape)

    def _collate(self, examples: Sequence[Example]) -> Tensors:
        raise NotImplementedError

    def _split(self, examples: Sequence[Example], outputs: Tensors) -> Iterator[Tensors]:
        for index in range(len(examples)):
            yield {name: array[index] for name, array in outputs.items()}


class Stacked(Collator):
    """Images of one size."""

    def _collate(self, examples: Sequence[Example]) -> Tensors:
        arrays = [each.values for each in examples]
        return {"pixel_values": ledger.array(len(arrays) * arrays[0].nbytes, np.stack, arrays)}


class Packed(Collator):
    """Texts one after another, with their lengths. `per_token` outputs have a row for each."""

    def __init__(
        self, inputs: Sequence[TensorInfo], outputs: Sequence[str], per_token: bool
    ) -> None:
        super().__init__(inputs, outputs)
        self._per_token = per_token

    def _groups(self, examples: Sequence[Example], alone: bool) -> list[list[int]]:
        return [list(range(len(examples)))]

    def _collate(self, examples: Sequence[Example]) -> Tensors:
        ids, types = np.concatenate([each.values for each in examples], axis=1)
        return {
            "input_ids": ids,
            "token_type_ids": types,
            "lengths": np.array([each.tokens for each in examples], np.int32),
            "prompt_lengths": np.array([each.prompt_length for each in examples], np.int32),
        }

    def _split(self, examples: Sequence[Example], outputs: Tensors) -> Iterator[Tensors]:
        if not self._per_token:
            yield from super()._split(examples, outputs)
            return
        for start, end in pairwise(accumulate([each.tokens for each in examples], initial=0)):
            yield {name: array[start:end] for name, array in outputs.items()}


class Paged(Collator):
    """Whole texts as one step of a decoder, on a KV cache that lasts only for that step."""

    def _groups(self, examples: Sequence[Example], alone: bool) -> list[list[int]]:
        indices = [*range(len(examples))]
        return [indices[first : first + _MOST_PAGED] for first in indices[::_MOST_PAGED]]

    def _collate(self, examples: Sequence[Example]) -> Tensors:
        lengths, cache = [each.tokens for each in examples], self._inputs[KV_CACHE]
        pages = -(-np.array(lengths) // PAGE_TOKENS)
        is_used = np.arange(pages.max()) < pages[:, None]
        tables = np.zeros(is_used.shape, np.int32)
        tables[is_used] = range(pages.sum())
        shape, dtype = (int(pages.sum()), *map(int, cache.shape[1:])), DTYPES[cache.dtype]
        return step_inputs(
            np.concatenate([each.values[0] for each in examples]),
            lengths,
            [0] * len(lengths),
            tables,
            [end - 1 for end in accumulate(lengths)],
            ledger.array(math.prod(shape) * dtype.itemsize, np.zeros, shape, dtype),
        )


class Padded(Collator):
    """Texts of about one length in the rows of a matrix, as exported models take them."""

    def __init__(self, inputs: Sequence[TensorInfo], outputs: Sequence[str], pad_id: int) -> None:
        super().__init__(inputs, outputs)
        self._pad_id, self._width = pad_id, fixed_length(self._inputs) or 0

    def _may_join(self, largest: Example, other: Example) -> bool:
        if "attention_mask" not in self._inputs:  # the model would read the padding
            return largest.tokens == other.tokens
        return bool(self._width) or other.tokens >= (1 - _MOST_PADDING) * largest.tokens

    def _collate(self, examples: Sequence[Example]) -> Tensors:
        shape = len(examples), self._width or examples[0].tokens
        ids, (types, mask) = np.full(shape, self._pad_id), np.zeros((2, *shape), np.int64)
        for row, each in enumerate(examples):
            ids[row, : each.tokens], types[row, : each.tokens] = each.values
            mask[row, : each.tokens] = 1
        arrays: Tensors = {
            "input_ids": ids,
            "token_type_ids": types,
            "attention_mask": mask,
            "position_ids": np.broadcast_to(np.arange(shape[1]), shape),
            "prompt_lengths": np.array([each.prompt_length for each in examples]),
        }
        return {
            name: np.ascontiguousarray(arrays[name], DTYPES[info.dtype])
            for name, info in self._inputs.items()
        }


def fixed_length(inputs: Mapping[str, TensorInfo]) -> int | None:
    """The number of tokens that a model was exported for, if it takes no other."""
    length = inputs["input_ids"].shape[-1]
    return length if isinstance(length, int) else None
