"""Generation as a Python program sees it: its arguments, and whole or streamed answers."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from primserve.errors import InputError, suggestion
from primserve.tasks.generation.answers import whole
from primserve.tasks.generation.decoding import Delta, Scored
from primserve.tasks.generation.requests import Generate

if TYPE_CHECKING:
    from primserve.tasks.generation.prompts import Prepared

_OPTIONS = {each.name for each in fields(Generate)} - {
    "prompt",
    "messages",
    "truncate",
    "direction",
}


@dataclass(frozen=True)
class Generation:
    """One answer. Printing it shows its text."""

    text: str
    # "stop", "length" or "tool_calls".
    finish_reason: str
    # The ids of the answer, with the one that ended it.
    tokens: list[int]
    prompt_tokens: list[int]
    reasoning: str
    # In the form that an assistant's message has them.
    tool_calls: list[dict[str, Any]]
    # One for each token, and for each of the prompt's but the first, if they were asked for.
    logprobs: list[Scored]
    prompt_logprobs: list[Scored]

    def __str__(self) -> str:
        return self.text


def _first(prompt: object) -> object:
    return prompt[0] if isinstance(prompt, list | tuple) and prompt else None


def is_list_of_prompts(prompt: object) -> bool:
    return isinstance(_first(prompt), str | list | tuple)


def make_request(prompt: Any, options: Mapping[str, Any]) -> Generate:
    for name in options.keys() - _OPTIONS:
        raise InputError(f"there is no option {name!r}{suggestion(name, _OPTIONS)}")
    if isinstance(_first(prompt), Mapping):
        return Generate(messages=prompt, **options)
    return Generate(prompt=prompt, **options)


def _generation(prepared: "Prepared", deltas: list[Delta]) -> Generation:
    text = "".join(each.text for each in deltas)
    answer = whole([prepared.parser().feed(text, deltas[-1].finish_reason)])
    return Generation(
        answer.content,
        str(answer.finish_reason),
        [each.token for each in deltas if each.token is not None],
        [*prepared.prompts[deltas[0].choice // prepared.n]],
        answer.reasoning,
        [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for _, arguments, id_, name in answer.calls
        ],
        [each.scored for each in deltas if each.scored],
        [*deltas[0].prompt_scores],
    )


def gather(prepared: "Prepared", deltas: Generator[Delta, None, None]) -> list[Generation]:
    choices: list[list[Delta]] = [[] for _ in range(len(prepared.prompts) * prepared.n)]
    with closing(deltas):
        for delta in deltas:
            choices[delta.choice].append(delta)
    return [_generation(prepared, each) for each in choices]


def pieces(prepared: "Prepared", deltas: Generator[Delta, None, None]) -> Iterator[str]:
    parser = prepared.parser()
    with closing(deltas):
        for delta in deltas:
            if content := parser.feed(delta.text, delta.finish_reason).content:
                yield content
