"""What the decoder is asked for, in token ids, and what it answers."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Literal, NamedTuple, Protocol

from primserve.errors import InputError
from primserve.native import Array

FinishReason = Literal["stop", "length"]

# OpenAI's limits: the choices of one prompt, and the alternatives of one token.
MOST_CHOICES, MOST_ALTERNATIVES = 128, 20


def check_range(
    name: str, value: object, least: float, most: float = math.inf, *, whole: bool = False
) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value != math.inf):  # type: ignore[operator]
        kind = "an integer" if whole else "a number"
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name}: expected {kind} {span}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a token is picked. The defaults change nothing, and the fields apply in this order."""

    # For each token of the prompt or the answer: divides a positive logit, multiplies another.
    repetition_penalty: float = 1
    # Taken off the logit of each token in the answer: once, and for each time that it occurs.
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # 0 picks the likeliest token.
    temperature: float = 1
    # 0 keeps all.
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    # None draws one.
    seed: int | None = None

    def __post_init__(self) -> None:
        check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_range("presence_penalty", self.presence_penalty, -2, 2)
        check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        check_range("temperature", self.temperature, 0, 100)
        check_range("top_k", self.top_k, 0, whole=True)
        check_range("top_p", self.top_p, 0, 1)
        check_range("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            check_range("seed", self.seed, -(2**63), 2**64 - 1, whole=True)
        if not isinstance(self.logit_bias, Mapping):
            raise InputError("logit_bias: expected a mapping from token ids to numbers")
        for token, bias in self.logit_bias.items():
            check_range("logit_bias: a token id", token, 0, whole=True)
            check_range(f"logit_bias of token {token}", bias, -100, 100)


class Reader(Protocol):
    """The text of one choice. The decoder calls it between steps, so it must be quick."""

    def allowed(self) -> Array | None:
        """A bit for each token that may come next, lowest first in int32 words, or None for all.

        It may be asked more than once for a token.
        """

    def read(self, token: int) -> tuple[str, bool]:
        """The text that the token releases, and whether the choice ends with it."""

    def flush(self) -> str:
        """What is still held back when the choice has ended, for whatever reason."""


@dataclass(frozen=True)
class Decode:
    """Continues each prompt `n` times. Choice `i` of prompt `p` has the index `p * n + i`."""

    prompts: Sequence[Sequence[int]]
    sampling: Sampling = field(default_factory=Sampling)
    # Of each choice. None, or too many, goes on until the context is full. 0 only reads the prompt.
    max_tokens: int | None = None
    n: int = 1
    # The alternatives that come with each token's log-probability. None gives neither.
    logprobs: int | None = None
    # Whether the prompt's own tokens get log-probabilities too.
    scores_prompt: bool = False
    # These end a choice, and are not shown to its reader.
    stop_tokens: Collection[int] = ()
    # Makes the reader of the choice with an index. Without one there is no text.
    reader: Callable[[int], Reader] | None = None


class Scored(NamedTuple):
    """Log-probabilities are the model's own, before penalties, temperature and masks."""

    token: int
    logprob: float
    # The likeliest tokens in its place, best first.
    alternatives: Sequence[tuple[int, float]]


class Delta(NamedTuple):
    """What a step added to one choice. Its last has a `finish_reason`."""

    choice: int
    # None only if `max_tokens` is 0.
    token: int | None
    text: str
    finish_reason: FinishReason | None = None
    scored: Scored | None = None
    # In a choice's first: how many of the prompt's tokens were found in the cache, and the score
    # of each of them but the first.
    cached_tokens: int = 0
    prompt_scores: Sequence[Scored] = ()
