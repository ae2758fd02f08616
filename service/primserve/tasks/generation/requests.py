"""What a user asks of a model that generates text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from primserve.errors import InputError
from primserve.tasks.requests import TaskRequest


@dataclass(frozen=True, kw_only=True)
class Generate(TaskRequest[Any]):
    """It has a `prompt` or `messages`. The fields are those of OpenAI's routes, if it has them."""

    kinds, verb = ("generation",), "generate"

    # A text to continue, or the model's own token ids, or a list of either.
    prompt: str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]] | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    # Further variables of the chat template, such as `enable_thinking`.
    chat_template_kwargs: Mapping[str, Any] | None = None

    # None goes on until the context is full.
    max_tokens: int | None = None
    n: int = 1
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    # None does as generation_config.json says.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None

    # The alternatives that come with each token's log-probability. None gives neither.
    logprobs: int | None = None
    # Whether the prompt's own tokens get log-probabilities too.
    scores_prompt: bool = False

    # A JSON schema that the answer must follow.
    schema: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True


def listed_prompts(prompt: Any) -> list[Any]:
    """Each is a text, or a list of what should be token ids."""
    prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if not isinstance(prompt, str | list | tuple):
        raise InputError(f"prompt: expected a text or token ids, got a {type(prompt).__name__}")
    if isinstance(prompt, str) or not (prompt and isinstance(prompt[0], str | list | tuple)):
        return [prompt]
    if not all(isinstance(each, str | list | tuple) for each in prompt):
        raise InputError("prompt: expected a list of texts, or of lists of token ids")
    return list(prompt)
