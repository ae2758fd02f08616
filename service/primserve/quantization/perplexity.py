"""How well a decoder predicts a text."""

import math
from collections.abc import Iterator

from primserve.errors import InputError
from primserve.tasks import Model
from primserve.tasks.generation.decoding import Decode

# llama.cpp's default, which most published figures use.
_WINDOW = 512
# A text is tokenised in pieces, since one prompt may not be much longer than the context.
_CHARACTERS_AT_ONCE = 1 << 14


def _windows(model: Model, text: str) -> Iterator[list[int]]:
    """Each begins with the tokens that the tokenizer puts before a text."""
    vocabulary = model.prompter.vocabulary
    leading, context = vocabulary.encode_raw("", "the text"), vocabulary.context
    room = max(min(_WINDOW, context - 1) - len(leading), 1)
    for start in range(0, len(text), _CHARACTERS_AT_ONCE):
        piece = text[start : start + _CHARACTERS_AT_ONCE]
        ids = vocabulary.encode_raw(piece, "the text")[len(leading) :]
        yield from (leading + ids[first : first + room] for first in range(0, len(ids), room))


def perplexity(model: Model, text: str) -> tuple[float, int]:
    """With the number of tokens that were predicted."""
    logprobs = [
        scored.logprob
        for window in _windows(model, text)
        for delta in model.decoder.stream(
            Decode([window], max_tokens=0, logprobs=0, scores_prompt=True), model.run
        )
        for scored in delta.prompt_scores
    ]
    if not logprobs:
        raise InputError("the text has too few tokens to predict any")
    return math.exp(min(-math.fsum(logprobs) / len(logprobs), 700)), len(logprobs)
