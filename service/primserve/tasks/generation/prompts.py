"""Makes a user's request into the decoder's: token ids, sampling, and a reader for each choice."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primserve.errors import InputError, ModelError
from primserve.formats.checkpoint.settings import Settings, read_settings
from primserve.graph.graph import blame
from primserve.ledger import Charge
from primserve.tasks.generation.answers import AnswerParser, Shape
from primserve.tasks.generation.chat_template import ChatTemplate, read_templates
from primserve.tasks.generation.decoding import MOST_CHOICES, Decode, Sampling, check_range
from primserve.tasks.generation.messages import Conversation, Function, check_conversation
from primserve.tasks.generation.reader import TextReader
from primserve.tasks.generation.requests import Generate, listed_prompts
from primserve.tasks.generation.tool_syntax import END_THINK, THINK
from primserve.tasks.generation.vocabulary import Vocabulary, check_unicode
from primserve.tasks.tokenizer_files import read_tokenizer_settings, special_token

if TYPE_CHECKING:
    from primserve.tasks.generation.grammar import Constraint, Grammars

# OpenAI takes 4 stop strings. Each is looked for after every token.
_MOST_STOPS, _LONGEST_STOP = 64, 1024
# Of all the prompts of a request together.
_MOST_IN_ALL = 2048
# An id as a Python integer, and its place in a list.
_ID_BYTES = 40


class _Ends(Settings):
    eos_token_id: int | list[int] | None = None


class _GenerationConfig(_Ends):
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def defaults(self) -> dict[str, Any]:
        """What the file leaves out is as at OpenAI, which is to sample from all tokens."""
        given = self.model_dump(exclude={"eos_token_id", "do_sample"}, exclude_none=True)
        return _normalized(given | ({"temperature": 0} if self.do_sample is False else {}))


def _normalized(sampling: dict[str, Any]) -> dict[str, Any]:
    """Other servers also take a top_k of -1 for all tokens."""
    return sampling | {"top_k": 0} if sampling.get("top_k") == -1 else sampling


@dataclass(frozen=True)
class Prepared(Decode):
    """The text of its deltas is for a `parser`, since markers have stand-ins there."""

    shape: Shape = field(default_factory=Shape)
    stand_ins: Mapping[str, str] = field(default_factory=dict)

    def parser(self) -> AnswerParser:
        """A new one, for one choice."""
        return AnswerParser(self.shape, self.stand_ins)


def _stop_strings(stop: object) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop or []
    if not (
        isinstance(stops, list | tuple)
        and len(stops) <= _MOST_STOPS
        and all(isinstance(each, str) and len(each) <= _LONGEST_STOP for each in stops)
    ):
        raise InputError(
            f"stop: expected at most {_MOST_STOPS} texts of at most {_LONGEST_STOP} characters"
        )
    check_unicode("".join(stops))
    return [each for each in stops if each]


def _with_stand_ins(text: str, stand_ins: Mapping[str, str]) -> str:
    for marker, stand_in in stand_ins.items():
        text = text.replace(marker, stand_in)
    return text


def _callable(conversation: Conversation) -> list[Function]:
    functions, choice = [t["function"] for t in conversation["tools"]], conversation["tool_choice"]
    if isinstance(choice, dict):
        return [each for each in functions if each["name"] == choice["function"]["name"]]
    return [] if choice == "none" else functions


def _shape(template: ChatTemplate, prompt: str, conversation: Conversation, many: bool) -> Shape:
    choice, ending = conversation["tool_choice"], prompt.rstrip()
    may_reason = template.reasons and not ending.endswith(END_THINK)
    return Shape(
        reasoning=None if not may_reason else "begun" if ending.endswith(THINK) else "optional",
        syntax=template.syntax if _callable(conversation) else None,
        names=[function["name"] for function in _callable(conversation)],
        must_call=choice not in ("none", "auto"),
        is_parallel=many and not isinstance(choice, dict),
    )


class Prompter:
    """All that a model's folder says about its text. Any number of threads may use it at once."""

    def __init__(self, folder: Path, context: int, vocabulary: int) -> None:
        """`vocabulary` is the number of the model's logits."""
        settings, self._size, self.charge = read_tokenizer_settings(folder), vocabulary, Charge()
        self.vocabulary = Vocabulary(folder, settings, context, self.charge)
        self._templates = {
            name: ChatTemplate(source, settings, self.vocabulary)
            for name, source in read_templates(folder, settings, self.charge).items()
        }
        config = read_settings(folder, "generation_config.json", _GenerationConfig, missing={})
        self._defaults = config.defaults()
        with blame("generation_config.json"):
            try:
                Sampling(**self._defaults)
            except InputError as error:
                raise ModelError(str(error)) from None
        # The three files often name different tokens, and a model may end with any of them.
        ends = [self.vocabulary.control.get(special_token(settings, "eos") or "", -1)]
        for each in (config, read_settings(folder, "config.json", _Ends, missing={})):
            found = each.eos_token_id
            ends += [found] if isinstance(found, int) else found or []
        self._end_tokens = [id_ for id_ in dict.fromkeys(ends) if 0 <= id_ < vocabulary]
        self._grammars: Grammars | None = None
        self._lock = threading.Lock()

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._templates

    def prepare(self, request: Generate, charge: Charge) -> Prepared:
        """`charge` pays for the result."""
        if (request.prompt is None) == (request.messages is None):
            raise InputError("expected either a prompt or messages")
        if request.schema is not None and not isinstance(request.schema, Mapping):
            raise InputError(f"schema: expected an object, got a {type(request.schema).__name__}")
        check_range("n", request.n, 1, MOST_CHOICES, whole=True)
        sampling, stops = self._sampling(request), _stop_strings(request.stop)
        if request.messages is None:
            prompts, shape, constraint = self._completion(request, charge)
        else:
            prompts, shape, constraint = self._chat(request, charge)
        stand_ins = shape.stand_ins(self.vocabulary.control)
        return Prepared(
            prompts,
            sampling,
            request.max_tokens,
            request.n,
            request.logprobs,
            request.scores_prompt,
            self._stop_tokens(request, stops),
            self._readers(request, prompts, stops, stand_ins, constraint),
            shape,
            stand_ins,
        )

    def _sampling(self, request: Generate) -> Sampling:
        asked = {name: getattr(request, name) for name in Sampling.__dataclass_fields__}
        given = {name: value for name, value in asked.items() if value is not None}
        return Sampling(**self._defaults | _normalized(given))

    def _stop_tokens(self, request: Generate, stops: list[str]) -> frozenset[int]:
        for token in request.stop_token_ids:
            check_range("stop_token_ids", token, 0, self._size - 1, whole=True)
        # A special token has no text in which its stop string could be found.
        spelled = {self.vocabulary.control.get(stop, -1) for stop in stops}
        ends = () if request.ignore_eos else self._end_tokens
        return frozenset([*ends, *request.stop_token_ids, *spelled & self.vocabulary.special])

    def _completion(
        self, request: Generate, charge: Charge
    ) -> "tuple[list[list[int]], Shape, Constraint | None]":
        if request.tools or request.tool_choice or request.chat_template_kwargs:
            raise InputError("tools and chat_template_kwargs need messages, not a prompt")
        given, prompts = listed_prompts(request.prompt), []
        if (choices := len(given) * request.n) > _MOST_IN_ALL:
            raise InputError(f"the prompts ask for {choices} choices; the limit is {_MOST_IN_ALL}")
        for prompt in given:
            is_text = isinstance(prompt, str)
            prompts.append(self.vocabulary.encode_raw(prompt, "the prompt") if is_text else prompt)
            charge.grow(_ID_BYTES * len(prompts[-1]))
        if request.schema is None:
            return prompts, Shape(), None
        return prompts, Shape(), self._constraint(Shape(), request.schema, [], choices, charge)

    def _chat(
        self, request: Generate, charge: Charge
    ) -> "tuple[list[list[int]], Shape, Constraint | None]":
        assert request.messages is not None
        conversation = check_conversation(
            request.messages, request.tools, request.tool_choice, request.chat_template_kwargs
        )
        name = "tool_use" if request.tools and "tool_use" in self._templates else "default"
        if not (template := self._templates.get(name)):
            raise InputError(
                "the model has no chat template, so it can only continue a prompt, "
                "as with /v1/completions"
            )
        text = template.render(conversation)
        ids = self.vocabulary.encode(text, "the prompt")
        charge.grow(_ID_BYTES * len(ids))
        shape = _shape(template, text, conversation, request.parallel_tool_calls)
        if request.schema is None and not request.tools:
            return [ids], shape, None
        functions = _callable(conversation)
        return [ids], shape, self._constraint(shape, request.schema, functions, request.n, charge)

    def _constraint(self, *arguments: Any) -> "Constraint":
        with self._lock:
            if self._grammars is None:
                # Its tables take some tens of MB, and most models are never asked for a schema.
                from primserve.tasks.generation.grammar import Grammars

                self._grammars = Grammars(
                    self.vocabulary, self._size, self._end_tokens, self.charge
                )
        return self._grammars.constraint(*arguments)

    def _readers(
        self,
        request: Generate,
        prompts: Sequence[Sequence[int]],
        stops: list[str],
        stand_ins: Mapping[str, str],
        constraint: "Constraint | None",
    ) -> Callable[[int], TextReader]:
        def reader(choice: int) -> TextReader:
            # A completion goes on from its prompt, so the space before its first word is its own.
            begins_text = is_chat or vocabulary.special.issuperset(prompts[choice // n])
            return TextReader(
                vocabulary, stops, begins_text, markers, constraint and constraint.copy()
            )

        vocabulary, n, is_chat = self.vocabulary, request.n, request.messages is not None
        markers = {vocabulary.control[marker]: text for marker, text in stand_ins.items()}
        stops = list({*stops, *(_with_stand_ins(stop, stand_ins) for stop in stops)})
        return reader
