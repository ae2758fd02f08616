"""Checks and tokenises all the texts of a request, a few at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from primserve.errors import InputError
from primserve.ledger import Charge
from primserve.tasks.batches import Example, Steps
from primserve.tasks.requests import (
    Direction,
    Embed,
    Rerank,
    TaskRequest,
    Token,
    Tokenize,
    WrongTaskError,
)
from primserve.tasks.text import TextPreparer, Tokens, shorten

# The characters that are tokenised between two pauses, in about 5 ms. An input counts for at
# least `_LEAST_CHARACTERS`, since it takes some time however short it is.
_STEP_CHARACTERS, _LEAST_CHARACTERS = 16 * 1024, 64

# An example's own objects, apart from its tokens.
_EXAMPLE_BYTES = 400


def _text(value: object, what: str) -> str:
    if isinstance(value, bytes | bytearray | memoryview):
        raise WrongTaskError(f"{what}: the model takes texts, but got an image or other bytes")
    if not isinstance(value, str):
        raise InputError(f"{what}: expected a text, got {type(value).__name__}")
    if not value:
        raise InputError(f"{what} is empty")
    return value


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _length(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if not _is_list(value):
        return 0
    return len(value) + sum(len(each) for each in value[:2] if isinstance(each, str))


def _chunks(inputs: Sequence[object], more_each: int) -> Iterator[range]:
    start, size = 0, 0
    for index, each in enumerate(inputs):
        length = max(_length(each) + more_each, _LEAST_CHARACTERS)
        if size and size + length > _STEP_CHARACTERS:
            yield range(start, index)
            start, size = index, 0
        size += length
    yield range(start, len(inputs))


class TextInputs:
    def __init__(self, preparer: TextPreparer) -> None:
        self.preparer = preparer

    def prepare(
        self,
        request: TaskRequest[Any],
        inputs: Sequence[Any],
        prompt: str,
        has_spans: bool,
        charge: Charge,
    ) -> Steps[list[Example]]:
        """`charge` pays for the examples."""
        preparer, examples = self.preparer, list[Example]()
        side = request.direction or preparer.direction
        cut = side if request.truncate else None
        prompt_length, spans = preparer.prompt_length(prompt), charge if has_spans else None
        query: list[Tokens] = []
        noun, most = "input", None
        if isinstance(request, Rerank):
            query = self._encode([("the query", prompt + _text(request.query, "the query"))], cut)
            noun, most, prompt = "document", request.max_tokens_per_document, ""
        for chunk in _chunks(inputs, len(prompt) + sum(len(each.ids) for each in query)):
            if chunk.start:
                yield []
            names = [f"{noun} {index}" for index in chunk]
            texts = [
                self._texts_of(request, inputs[index], prompt, has_spans, name)
                for index, name in zip(chunk, names, strict=True)
            ]
            named = [(name, text) for name, own in zip(names, texts, strict=True) for text in own]
            encoded = iter(self._encode(named, side if most else cut, spans))
            for index, name, own in zip(chunk, names, texts, strict=True):
                if own:
                    tokens = [next(encoded) for _ in own]
                    tokens = [shorten(tokens[0], most, side)] if most else tokens
                    what = f"{name} with the query" if query else name
                    example = preparer.example([*query, *tokens], cut, what)
                    example.prompt_length = prompt_length
                else:
                    example = preparer.example_of_ids(inputs[index], cut, name)
                examples.append(example)
            charge.grow(
                sum(_EXAMPLE_BYTES + each.values.nbytes for each in examples[chunk.start :])
            )
        return examples

    def tokenize(self, request: Tokenize, prompt: str, charge: Charge) -> Steps[list[list[Token]]]:
        results, special = [], request.add_special_tokens
        for chunk in _chunks(request.texts, len(prompt)):
            if chunk.start:
                yield []
            for index in chunk:
                text = prompt + _text(request.texts[index], name := f"input {index}")
                results.append(self.preparer.tokenize(text, special, name, charge))
        return results

    def _encode(
        self, named: list[tuple[str, str]], cut: Direction | None, spans: Charge | None = None
    ) -> list[Tokens]:
        for name, text in () if cut else named:
            self.preparer.check_size(text, name)
        return self.preparer.encode([text for _, text in named], cut, spans)

    @staticmethod
    def _texts_of(
        request: TaskRequest[Any], value: Any, prompt: str, has_spans: bool, what: str
    ) -> list[str]:
        """One text or a pair. Token ids have none."""
        if isinstance(request, Rerank) or not _is_list(value):
            return [prompt + _text(value, what)]
        if isinstance(request, Embed):
            if request.prompt_name is not None:
                raise InputError(f"{what}: a prompt goes with texts, and not with token ids")
            return []
        if len(value) not in ((1,) if has_spans else (1, 2)):
            expected = "a text" if has_spans else "a text or a pair of texts"
            raise InputError(f"{what}: expected {expected}, got a list of {len(value)}")
        first, *second = [_text(each, what) for each in value]
        return [prompt + first, *second]
