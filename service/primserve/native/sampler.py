"""Picks and scores a decoder's tokens in the library, with the interpreter's lock released."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from primserve.ledger import ledger
from primserve.native.library import check, ffi, lib
from primserve.native.memory import Array
from primserve.native.plan import FinishedRun

# A row takes some tens of microseconds, so more threads would only take more scratch memory.
_MOST_THREADS = 8


class Picker:
    """How one sequence's tokens are picked: the `ps_sampling_t` of native/src/api/sampler.h."""

    __slots__ = ("_allowed", "_referenced", "struct")

    def __init__(
        self,
        tokens: Array,
        biases: Mapping[int, float],
        stop_tokens: Collection[int] = (),
        **settings: float,
    ) -> None:
        """`tokens` is the int32 array that the sequence grows in. All ids must be valid."""
        self._referenced = {
            "tokens": ffi.from_buffer("int32_t[]", tokens),
            "biased_tokens": ffi.new("int32_t[]", [*biases]),
            "biases": ffi.new("float[]", [*biases.values()]),
            "stop_tokens": ffi.new("int32_t[]", [*stop_tokens]),
        }
        fields = {
            **self._referenced,
            **settings,
            "nbiases": len(biases),
            "nstops": len(stop_tokens),
        }
        self.struct = ffi.new("ps_sampling_t *", fields)

    def prepare(self, length: int, allowed: Array | None) -> None:
        """For the token after the first `length`. `allowed` has a bit for each, in int32 words."""
        struct = self.struct
        struct.length = length
        if allowed is None:
            struct.allowed = ffi.NULL
        else:
            struct.allowed = self._allowed = ffi.from_buffer("uint32_t[]", allowed)
            struct.allowed_words = len(self._allowed)


class TokenSampler:
    """For one thread at a time. `logits` are f32 [rows, vocabulary]."""

    def __init__(self, vocabulary: int, threads: int) -> None:
        threads = min(threads, _MOST_THREADS)
        self.size: int = threads * lib.ps_sampler_get_scratch_size(vocabulary)
        scratch = ledger.array(self.size, np.zeros, self.size // 4, np.float32)
        self._vocabulary, self._scratch = vocabulary, ffi.from_buffer("float[]", scratch)
        self._struct = ffi.new("ps_sampler_t *", [vocabulary, threads, self._scratch])

    def pick(self, logits: Array, rows: list[int], pickers: Sequence[Picker]) -> list[int]:
        """A token for each of `rows`, or -1 where the best allowed logit is not finite."""
        picked, structs = ffi.new("int32_t[]", len(rows)), [each.struct for each in pickers]
        values = ffi.from_buffer("float[]", logits)
        check(lib.ps_sampler_pick(self._struct, values, len(rows), rows, structs, picked))
        return list(picked)

    def run_ahead(
        self,
        run: FinishedRun,
        ids: Array,
        past_lengths: Array,
        pickers: Sequence[Picker],
        most: int,
    ) -> int:
        """Picks a token for each sequence and runs the plan on those, up to `most` times.

        The logits are the run's first output, and the two arrays are among its inputs. Each picker
        must have room for the tokens. Gives how many were added.
        """
        buffers, done = ffi.new("void *[]", run.pointers), ffi.new("int64_t *")
        inputs = [ffi.from_buffer("int32_t[]", each) for each in (ids, past_lengths)]
        logits, structs = ffi.from_buffer("float[]", run.outputs[0]), [p.struct for p in pickers]
        fields = [run.plan._handle, len(buffers), buffers, run.scratch, *inputs, logits]
        step = ffi.new("ps_decoder_step_t *", fields)
        check(lib.ps_sampler_run_ahead(self._struct, step, len(structs), structs, most, done))
        return int(done[0])

    def score(
        self, logits: Array, rows: list[int], tokens: Sequence[int] | Array, alternatives: int
    ) -> tuple[list[list[int]], list[list[float]]]:
        """For each of `rows`: its token and then the likeliest, and their log-probabilities."""
        alternatives = min(alternatives, self._vocabulary)
        ids = np.empty((len(rows), 1 + alternatives), np.int32)
        ids[:, 0], logprobs = tokens, np.empty(ids.shape, np.float32)
        values = ffi.from_buffer("float[]", logits)
        results = ffi.from_buffer("int32_t[]", ids), ffi.from_buffer("float[]", logprobs)
        check(lib.ps_sampler_score(self._struct, values, len(rows), rows, alternatives, *results))
        return ids.tolist(), logprobs.tolist()
