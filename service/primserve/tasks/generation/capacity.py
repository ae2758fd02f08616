"""How a decoder shares out the memory that its model leaves, and what it refuses at the door.

A request is only accepted if it could run to its end as the model's only one. Then it may have to
wait, but does not fail for want of memory. Other models are taken to be evictable, except for
decoders with jobs, which may themselves be waiting.
"""

import math
from collections.abc import Collection, Sequence
from numbers import Integral

import numpy as np

from primserve.errors import InputError
from primserve.graph.ops.paged_attention import PAGE_TOKENS
from primserve.ledger import Charge, OverBudgetError, ledger
from primserve.native import Array
from primserve.runtime import Model
from primserve.runtime.decoder_inputs import step_inputs
from primserve.runtime.kv_cache import KvCache
from primserve.tasks.generation.decoding import MOST_ALTERNATIVES, MOST_CHOICES, Decode, check_range
from primserve.tasks.generation.sequences import Job, fixed_bytes, token_bytes
from primserve.tasks.requests import TooLongError

# The shares of the KV cache, of the answers under way, of a step's workspace and logits, and of the
# requests that wait. The rest is for reading requests and writing replies.
_CACHE_SHARE, _ANSWERS_SHARE, _STEP_SHARE, _WAITING_SHARE = 3 / 4, 1 / 8, 1 / 16, 1 / 32

# Other models may hold any part of the budget, so the shares alone cannot keep room for steps and
# replies. New pages leave this share of it free, but no more than a large step needs.
_HEADROOM_SHARE, _MOST_HEADROOM = 1 / 8, 64 * 2**20

# The smallest step needs a plan and the smallest workspace, beyond its own tensors.
_STEP_BYTES = 2**20

# Enough tokens for their own part of a workspace to outweigh the rest.
_TRIAL_TOKENS = 256


# Those of the decoders that have jobs.
_busy: set["Capacity"] = set()


class Capacity:
    def __init__(
        self,
        model: Model,
        cache: KvCache,
        context: int,
        vocabulary: int,
        resident: int,
        tables: Charge,
    ) -> None:
        """Beside the weights, the model keeps `resident` bytes, and `tables`, which may grow."""

        def needed(tokens: int) -> int:
            ids, table = np.zeros(tokens, np.int32), np.zeros((1, 1), np.int32)
            inputs = step_inputs(ids, [tokens], [0], table, [0], cache.array)
            return model.memory_needed({name: each.shape for name, each in inputs.items()})

        self._cache, self._context, self._vocabulary = cache, context, vocabulary
        self._resident = model.memory["weights"] + resident + _STEP_BYTES + needed(1)
        self._token_bytes = max((needed(_TRIAL_TOKENS) - needed(1)) // _TRIAL_TOKENS, 1)
        self._tables = tables
        # While its one running choice has no room: when that choice's job began, if it is within
        # its share, and otherwise that it needs another decoder to go.
        self.claim, self.is_crowded_out = math.inf, False

    def set_busy(self, is_busy: bool) -> None:
        (_busy.add if is_busy else _busy.discard)(self)

    @property
    def rival_claim(self) -> float:
        """Choices that began after this must give up their pages to another decoder."""
        return min([each.claim for each in self._rivals()], default=math.inf)

    @property
    def pages(self) -> int:
        """The most that may be in use."""
        return min(len(self._cache.array), self._share(_CACHE_SHARE) // self._cache.page_bytes)

    @property
    def answers(self) -> int:
        return self._share(_ANSWERS_SHARE)

    @property
    def headroom(self) -> int:
        return min(self._share(_HEADROOM_SHARE), _MOST_HEADROOM)

    @property
    def step_tokens(self) -> int:
        """The most tokens of prompts in a step."""
        return 1 + self._share(_STEP_SHARE) // self._token_bytes

    @property
    def step_rows(self) -> int:
        """The most tokens of a step that get logits."""
        return 1 + self._share(_STEP_SHARE) // (self._token_bytes + 4 * self._vocabulary)

    def make_job(self, decode: Decode) -> Job:
        self._check(decode)
        prompts = [self._prompt(each, decode.max_tokens != 0) for each in decode.prompts]
        # A choice's last token is never run, so needs no place in the cache.
        held = self.pages * PAGE_TOKENS + 1
        kept = (self.answers - fixed_bytes(decode)) // token_bytes(decode)
        choices, limits = len(prompts) * decode.n, []
        if kept < 0:
            raise self._too_large(f"the answers need {fixed_bytes(decode)} bytes", self.answers)
        for length in map(len, prompts):
            if length >= held:
                raise self._too_large(f"the prompt has {length} tokens", held - 1)
            wanted, most = self._context - length, min(held - length, kept // choices)
            # Without a `max_tokens`, the end of the memory is like the end of the context.
            wanted = min(wanted, max(most, 1) if decode.max_tokens is None else decode.max_tokens)
            if wanted > most:
                each = f" for each of {choices} choices" * (choices > 1)
                raise self._too_large(f"max_tokens asks for {wanted} tokens{each}", most)
            limits.append(length + wanted)
        return Job(decode, prompts, limits)

    def check_waiting(self, jobs: Collection[Job]) -> None:
        """Waiting requests must leave the room that the longest of them needs."""
        if any(each.is_crowded_out for each in self._rivals()):
            message = "another model's answer needs this model's memory (--memory-budget)"
            raise OverBudgetError(message, permanent=False)
        longest = -(-max([max(job.limits) for job in jobs]) // PAGE_TOKENS) * self._cache.page_bytes
        room = self._share(_CACHE_SHARE + _WAITING_SHARE) - longest
        if len(jobs) > 1 and (held := sum([job.held for job in jobs])) > room:
            message = f"the model's requests would hold {held} bytes, and there is room for {room}"
            raise OverBudgetError(f"{message} (--memory-budget)", permanent=False)

    def _rivals(self) -> set["Capacity"]:
        return _busy - {self}

    def _share(self, share: float) -> int:
        taken = sum([each._resident + each._tables.size for each in (self, *self._rivals())])
        return int(min(max(ledger.budget - taken, 0), 2**60) * share)

    def _too_large(self, what: str, most: int) -> OverBudgetError:
        room = (
            f"the limit of {ledger.budget} bytes (--memory-budget) leaves room for {max(most, 0)}"
        )
        beside = " while other models are generating" if self._rivals() else ""
        return OverBudgetError(f"{what}, but {room}{beside}", permanent=not beside)

    def _check(self, decode: Decode) -> None:
        check_range("n", decode.n, 1, MOST_CHOICES, whole=True)
        if decode.max_tokens is not None:
            check_range("max_tokens", decode.max_tokens, 0, whole=True)
        if decode.logprobs is not None:
            check_range("logprobs", decode.logprobs, 0, MOST_ALTERNATIVES, whole=True)
        for token in decode.sampling.logit_bias:
            check_range("logit_bias: a token id", token, 0, self._vocabulary - 1, whole=True)
        for token in decode.stop_tokens:
            check_range("a stop token", token, 0, self._vocabulary - 1, whole=True)
        if not decode.prompts:
            raise InputError("there is no prompt")

    def _prompt(self, ids: Sequence[int], is_continued: bool) -> Array:
        if len(ids) + is_continued > self._context:
            limit = f"the model takes {self._context}" + " with its answer" * is_continued
            raise TooLongError(f"the prompt has {len(ids)} tokens, but {limit}")
        if not len(ids):
            raise InputError("the prompt has no tokens")
        are_whole = all(
            issubclass(kind, Integral) and not issubclass(kind, bool) for kind in {*map(type, ids)}
        )
        if not (are_whole and min(ids) >= 0 and max(ids) < self._vocabulary):
            raise InputError(f"the prompt: expected token ids from 0 to {self._vocabulary - 1}")
        return np.array(ids, np.int32)
