"""One run of a decoder on the new tokens of several choices, and the tokens that come of it."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from primserve.errors import ModelError
from primserve.native import Array
from primserve.native.plan import FinishedRun
from primserve.native.sampler import TokenSampler
from primserve.runtime.decoder_inputs import LOGITS, step_inputs
from primserve.runtime.plan import Checkpoint, Sequel
from primserve.tasks.generation.decoding import Scored
from primserve.tasks.generation.sequences import Choice

# Each choice with the number of its tokens to run.
Batch = Sequence[tuple[Choice, int]]

# A choice that has ended, with the error that ended it, if any.
Ending = tuple[Choice, Exception | None]

# Tables are padded to a power of two from this on, so growing ones need no new plan.
_NARROWEST_TABLE = 256


class Runner(Protocol):
    def __call__(
        self, inputs: dict[str, Array], *, checkpoint: Checkpoint, sequel: Sequel | None
    ) -> dict[str, Array]: ...


class _AbandonedError(Exception):
    pass


def _scores(
    sampler: TokenSampler, logits: Array, rows: list[int], tokens: Sequence[int] | Array, top: int
) -> Iterator[Scored]:
    for ids, logprobs in zip(*sampler.score(logits, rows, tokens, top), strict=True):
        yield Scored(ids[0], logprobs[0], list(zip(ids[1:], logprobs[1:], strict=True)))


class Step:
    def __init__(self, batch: Batch) -> None:
        self._batch, self.runs = batch, 1
        # The tokens that get logits. Then, by rows of those: each choice whose prompt is scored,
        # with the positions and the first one's row; and each choice that gets a token.
        self._logit_rows: list[int] = []
        self._scored: list[tuple[Choice, range, int]] = []
        self._picking: dict[Choice, int] = {}
        rows, first = self._logit_rows, 0
        for choice, count in batch:
            start, end = choice.computed, choice.computed + count
            if count > 1 or end < choice.length:
                unscored = choice.unscored
                if positions := range(max(unscored.start, start), min(unscored.stop, end)):
                    self._scored.append((choice, positions, len(rows)))
                    rows += [first + position - start for position in positions]
            first += count
            if end == choice.length:
                self._picking[choice] = len(rows)
                rows.append(first - 1)

    def run(
        self, runner: Runner, kv_cache: Array, sampler: TokenSampler, ahead: int
    ) -> list[Ending]:
        """If the run raises, nothing has changed, and the step can be taken again.

        The library goes on for up to `ahead` more tokens of each choice. A run leaves the caches
        cold, so a return to Python after each would add a fifth to a small model's time.
        """

        def run_ahead(run: FinishedRun) -> None:
            for choice in self._picking:
                choice.picker.prepare(choice.length, None)
            pickers = [choice.picker for choice in self._picking]
            changing = inputs["input_ids"], inputs["past_lengths"]
            self.runs += sampler.run_ahead(run, *changing, pickers, ahead)

        inputs, sequel = self._inputs(kv_cache), run_ahead if ahead else None
        try:
            logits = runner(inputs, checkpoint=self._stop_if_abandoned, sequel=sequel)[LOGITS]
        except _AbandonedError:
            return []
        endings = [*self._catch_up()] if self.runs > 1 else []
        for choice, count in self._batch:
            choice.advance(count)
        for choice, positions, row in self._scored:
            # Another choice of the prompt may have just scored some of them.
            known = len(choice.prompt_scores) - positions.start
            rows = [*range(row + known, row + len(positions))]
            following = choice.tokens[positions.start + known + 1 : positions.stop + 1]
            top = choice.job.decode.logprobs or 0
            choice.prompt_scores += _scores(sampler, logits, rows, following, top)
        return [*endings, *self._pick(logits, sampler)]

    def _inputs(self, kv_cache: Array) -> dict[str, Array]:
        batch = self._batch
        longest = max([len(choice.pages) for choice, _ in batch])
        width = max(_NARROWEST_TABLE, 1 << (longest - 1).bit_length())
        tables = np.zeros((len(batch), width), np.int32)
        for row, (choice, _) in enumerate(batch):
            tables[row, : len(choice.pages)] = choice.table[: len(choice.pages)]
        return step_inputs(
            np.concatenate([c.tokens[c.computed : c.computed + count] for c, count in batch]),
            [count for _, count in batch],
            [choice.computed for choice, _ in batch],
            tables,
            self._logit_rows,
            kv_cache,
        )

    def _stop_if_abandoned(self) -> None:
        if all(choice.job.is_cancelled for choice, _ in self._batch):
            raise _AbandonedError

    def _catch_up(self) -> Iterator[Ending]:
        """Passes on the tokens that the library added. A choice may not want them all."""
        for choice in [*self._picking]:
            try:
                for token in choice.tokens[choice.length :][: self.runs - 1].tolist():
                    if choice.allowed() is not None:  # so the next step picks this token again
                        break
                    choice.advance(1)
                    if choice.append(token, None):
                        yield choice, None
                        break
                else:
                    continue
            except Exception as error:
                yield choice, error
            del self._picking[choice]
        self._batch = [(choice, 1) for choice in self._picking]

    def _pick(self, logits: Array, sampler: TokenSampler) -> Iterator[Ending]:
        """A reader is the request's own code, so its failure is no one else's."""
        choices, rows = [], []
        for choice, row in self._picking.items():
            try:
                if choice.length == choice.limit:
                    choice.append(None, None)
                    yield choice, None
                    continue
                choice.picker.prepare(choice.length, choice.allowed())
            except Exception as error:
                yield choice, error
                continue
            choices.append(choice)
            rows.append(row)
        tokens = sampler.pick(logits, rows, [each.picker for each in choices])
        for choice, row, token in zip(choices, rows, tokens, strict=True):
            try:
                if token < 0:
                    raise ModelError("the model gave no finite logit for any token that may follow")
                top, scored = choice.job.decode.logprobs, None
                if top is not None:
                    (scored,) = _scores(sampler, logits, [row], [token], top)
                if choice.append(token, scored):
                    yield choice, None
            except Exception as error:
                yield choice, error
