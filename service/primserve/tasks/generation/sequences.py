"""A request while it is being decoded, and each of its choices."""

import secrets
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from primserve.graph.ops.paged_attention import PAGE_TOKENS
from primserve.ledger import Charge
from primserve.native import Array
from primserve.native.sampler import Picker
from primserve.runtime.kv_cache import Key, KvCache, Page
from primserve.tasks.generation.decoding import Decode, Delta, FinishReason, Scored

# Python's objects, measured and rounded up: a choice with its reader, a token's delta with its
# text, and each log-probability.
CHOICE_BYTES, _DELTA_BYTES, _SCORE_BYTES = 4096, 256, 160


def token_bytes(decode: Decode) -> int:
    """What is kept for each token of an answer, until its request has ended."""
    scores = 0 if decode.logprobs is None else 2 + decode.logprobs
    return _DELTA_BYTES + scores * _SCORE_BYTES


def fixed_bytes(decode: Decode) -> int:
    """What its choices keep, however short their answers are."""
    tokens, choices = sum(map(len, decode.prompts)), len(decode.prompts) * decode.n
    scores = tokens * (2 + (decode.logprobs or 0)) * decode.scores_prompt
    lists = 8 * len(decode.sampling.logit_bias) + 4 * len(decode.stop_tokens)
    return choices * (CHOICE_BYTES + lists) + 4 * tokens * decode.n + scores * _SCORE_BYTES


class Job:
    """The decoder's thread appends to `deltas` and sets `has_ended`, and then calls `notify`."""

    def __init__(self, decode: Decode, prompts: list[Array], limits: list[int]) -> None:
        """`limits` are the lengths at which each prompt's choices end."""
        self.decode, self.prompts, self.limits = decode, prompts, limits
        self.notify: Callable[[], None] = lambda: None
        # The bytes that its request holds, even while it waits.
        self.held = 0
        self.stop_tokens = frozenset(decode.stop_tokens)
        self.deltas: deque[Delta] = deque()
        # Whether to be told of each step's tokens, or only of the first and of the end.
        self.is_streamed = True
        self.has_ended = self.is_cancelled = False
        self.error: Exception | None = None
        # The choices that have begun, and those that have not ended.
        self.choices = len(prompts) * decode.n
        self.begun, self.unfinished = 0, self.choices
        self.prompt_scores: list[list[Scored]] = [[] for _ in prompts]
        # The most that the answers can take. It is charged before the first step, so that no later
        # one can be refused it.
        most_tokens = decode.n * (sum(limits) - sum(map(len, prompts)))
        self.answer_bytes = fixed_bytes(decode) + most_tokens * token_bytes(decode)
        self.charge = Charge()
        self.generated = self.cached_tokens = self.pauses = 0
        # As `time.perf_counter` counts, or 0.
        self.started_at = self.first_token_at = self.ended_at = 0.0

    def take_deltas(self) -> list[Delta]:
        return [self.deltas.popleft() for _ in range(len(self.deltas))]


class Choice:
    """A sequence of tokens, of which the first `computed` have their keys and values in `pages`."""

    def __init__(self, job: Job, index: int, cache: KvCache) -> None:
        decode, self.job, self.index, self._cache = job.decode, job, index, cache
        number, self._stream = divmod(index, decode.n)
        prompt, self.limit = job.prompts[number], job.limits[number]
        self.length = self.prompt_length = len(prompt)
        self.tokens = np.empty(self.limit, np.int32)
        self.tokens[: self.length] = prompt
        self.pages: list[Page] = []
        self.table = np.zeros(-(-self.limit // PAGE_TOKENS), np.int32)
        self.computed = self._cached = 0
        # The choices of a prompt share these.
        self.prompt_scores = job.prompt_scores[number]
        self.reader = decode.reader(index) if decode.reader else None
        # Whether the reader had a mask when it was last asked.
        self._is_masked = False
        how = decode.sampling
        self.picker = Picker(
            self.tokens,
            {int(token): float(bias) for token, bias in how.logit_bias.items()},
            job.stop_tokens,
            prompt_length=self.prompt_length,
            repetition_penalty=how.repetition_penalty,
            presence_penalty=how.presence_penalty,
            frequency_penalty=how.frequency_penalty,
            temperature=how.temperature,
            top_k=min(how.top_k, 2**31),
            top_p=how.top_p,
            min_p=how.min_p,
            seed=secrets.randbits(64) if how.seed is None else int(how.seed) % 2**64,
            stream=self._stream,
        )

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed to score the prompt."""
        is_wanted = self.job.decode.scores_prompt
        return range(len(self.prompt_scores), self.prompt_length - 1 if is_wanted else 0)

    @property
    def room(self) -> int:
        """For further tokens in the pages that it has."""
        return len(self.pages) * PAGE_TOKENS - self.computed

    @property
    def missing_pages(self) -> int:
        """For the tokens that it has, and the next one."""
        return min(self.length, self.limit - 1) // PAGE_TOKENS + 1 - len(self.pages)

    @property
    def most_ahead(self) -> int:
        """How many tokens the library may add by itself, before any is passed on."""
        is_plain = self.job.decode.logprobs is None and not self._is_masked
        is_decoding = self.computed + 1 == self.length > self.prompt_length
        return self.limit - self.length - 1 if is_plain and is_decoding else 0

    def allowed(self) -> Array | None:
        mask = self.reader.allowed() if self.reader else None
        self._is_masked = mask is not None
        return mask

    def next_key(self) -> Key | None:
        """Of the page that it is about to fill, if another's copy of that would do."""
        page = self.computed // PAGE_TOKENS
        # The last token must be run for its logits, and so must those that are to be scored.
        reusable = self.unscored.start if self.unscored else self.length - 1
        return self._key(page) if (page + 1) * PAGE_TOKENS <= reusable else None

    def reuse_prefix(self) -> None:
        while (key := self.next_key()) and (page := self._cache.find(key)):
            index = self.computed // PAGE_TOKENS
            self._cache.release(self.pages[index : index + 1])
            self.pages[index : index + 1], self.table[index] = [page], page.index
            self._cached += (index + 1) * PAGE_TOKENS - self.computed
            self.computed = (index + 1) * PAGE_TOKENS

    def add_page(self, page: Page) -> None:
        self.table[len(self.pages)] = page.index
        self.pages.append(page)

    def advance(self, count: int) -> None:
        first, self.computed = self.computed // PAGE_TOKENS, self.computed + count
        for index in range(first, self.computed // PAGE_TOKENS):
            page = self.pages[index] = self._cache.publish(self.pages[index], self._key(index))
            self.table[index] = page.index

    def release_pages(self) -> None:
        """It can go on later, from whatever is still cached by then."""
        self._cache.release(self.pages)
        self.pages, self.computed, self._cached = [], 0, 0

    def append(self, token: int | None, scored: Scored | None) -> bool:
        """Passes on a token, or None if only the prompt is wanted. Gives whether it ends."""
        job, is_first = self.job, self.length == self.prompt_length
        text, stops = "", token in job.stop_tokens
        if token is not None:
            self.tokens[self.length] = token
            self.length += 1
            job.generated += 1
            if self.reader and not stops:
                text, stops = self.reader.read(token)
        reason: FinishReason | None = None
        if stops or self.length == self.limit:
            reason = "stop" if stops else "length"
            text += self.reader.flush() if self.reader else ""
        if is_first:
            job.first_token_at = job.first_token_at or time.perf_counter()
            job.cached_tokens += 0 if self._stream else self._cached
            first = self._cached, self.prompt_scores
            job.deltas.append(Delta(self.index, token, text, reason, scored, *first))
        else:
            job.deltas.append(Delta(self.index, token, text, reason, scored))
        return reason is not None

    def _key(self, page: int) -> Key:
        tokens = self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
        return self.pages[page - 1] if page else None, tokens.tobytes()
