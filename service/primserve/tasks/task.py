"""Answers a request in steps: prepare its inputs, have them run in parts, and finish the results.

The steps are a generator, which yields each part and is sent that part's outputs. So the same code
serves a program that runs the parts itself, and a server that merges them with other requests'.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from primserve.errors import InputError, suggestion
from primserve.ledger import Charge, ledger
from primserve.native import Array
from primserve.runtime import TensorInfo
from primserve.tasks.batches import (
    Collator,
    Example,
    Packed,
    Padded,
    Paged,
    Stacked,
    Steps,
    Tensors,
)
from primserve.tasks.entities import find_entities
from primserve.tasks.normalization import normalize
from primserve.tasks.requests import (
    Classify,
    Embed,
    Embeddings,
    Label,
    Labels,
    Rerank,
    Result,
    Scores,
    TaskInfo,
    TaskRequest,
    Token,
    Tokenize,
)

if TYPE_CHECKING:
    from primserve.formats.checkpoint import TaskSpec
    from primserve.tasks.text import TextPreparer

# Takes some inputs' indices, their examples and their outputs.
_Finish = Callable[[list[int], list[Example], list[Tensors]], None]

# The tokens of one run. More run no faster, and only keep other requests waiting.
BATCH_TOKENS = 1024

# A label as a dict with its score, and its place in a list.
_LABEL_BYTES = 256


def _check_count(name: str, value: int | None, most: float = float("inf")) -> None:
    if value is not None and not (isinstance(value, int | np.integer) and 1 <= value <= most):
        expected = "at least 1" if most == float("inf") else f"1 to {most}"
        raise InputError(f"{name}: expected {expected}, got {value!r}")


class Task:
    """A model's tokenizer or image settings, with what its folder says to do."""

    def __init__(
        self,
        spec: "TaskSpec",
        info: TaskInfo,
        inputs: Sequence[TensorInfo],
        preparer: "TextPreparer | None" = None,
    ) -> None:
        """`preparer` stands in for the one that the folder's files would make."""
        self._spec, self._info = spec, info
        outputs = [spec.output, *["logits"] * bool(info.labels)]
        outputs += ["relevance"] * spec.is_reranker
        self.collator: Collator
        # Either library takes a while to import, which a model of tensors is spared.
        if info.max_tokens is None:
            from primserve.tasks.images import ImagePreparer

            self._images, self.collator = ImagePreparer(spec.folder), Stacked(inputs, outputs)
            return
        from primserve.tasks.text import TextPreparer
        from primserve.tasks.text_inputs import TextInputs

        preparer = preparer or TextPreparer.load(spec.folder, info.max_tokens, spec.lower_case)
        self._texts = TextInputs(preparer)
        if spec.kind == "generate":
            self.collator = Paged(inputs, outputs)
        elif spec.is_packed:
            self.collator = Packed(inputs, outputs, per_token=spec.kind == "classify_tokens")
        else:
            pad_id = preparer.pad_id if spec.pad_id is None else spec.pad_id
            self.collator = Padded(inputs, outputs, pad_id or 0)

    def steps(self, request: TaskRequest[Result], budget: int, charge: Charge) -> Steps[Result]:
        """A part has at most `budget` tokens, or one input. `charge` pays for the result."""
        if request.direction not in (None, "left", "right"):
            raise InputError(f"direction: expected 'left' or 'right', got {request.direction!r}")
        steps: Steps[Any]
        match request:
            case Embed():
                steps = self._embed(request, budget)
            case Rerank():
                steps = self._rerank(request, budget)
            case Classify():
                steps = self._classify(request, budget, charge)
            case Tokenize():
                steps = self._tokenize(request, charge)
        return steps

    def _embed(self, request: Embed, budget: int) -> Steps[Embeddings]:
        def finish(indices: list[int], _: list[Example], outputs: list[Tensors]) -> None:
            rows = np.stack([each[self._spec.output][:width] for each in outputs])
            vectors[indices] = normalize(rows) if needs_normalizing else rows

        whole = self._info.dimensions or 0
        _check_count("dimensions", request.dimensions, whole)
        width, is_unit = request.dimensions or whole, self._info.normalized
        wants_unit = is_unit if request.normalize is None else request.normalize
        needs_normalizing = wants_unit and not (is_unit and width == whole)
        vectors = _floats(len(request.inputs), width)
        prompt = self._prompt(request.prompt_name)
        tokens = yield from self._run(request, request.inputs, prompt, budget, finish)
        return Embeddings(vectors, tokens)

    def _rerank(self, request: Rerank, budget: int) -> Steps[Scores]:
        def finish(indices: list[int], _: list[Example], outputs: list[Tensors]) -> None:
            name = "logits" if request.raw_scores else "relevance"
            scores[indices] = [each[name][0] for each in outputs]

        _check_count("max_tokens_per_document", request.max_tokens_per_document)
        scores = _floats(len(request.documents))
        tokens = yield from self._run(request, request.documents, self._prompt(), budget, finish)
        return Scores(scores, tokens)

    def _classify(self, request: Classify, budget: int, charge: Charge) -> Steps[Labels]:
        def finish(indices: list[int], examples: list[Example], outputs: list[Tensors]) -> None:
            for index, example, each in zip(indices, examples, outputs, strict=True):
                scores = each["logits" if request.raw_scores else self._spec.output]
                if has_entities:
                    results[index] = self._entities(str(request.inputs[index]), example, scores)
                    charge.grow(2 * _LABEL_BYTES * len(results[index]))
                else:
                    # Large logits may give equal scores, and still have an order.
                    order = np.argsort(-each["logits"], kind="stable")[: request.top_k].tolist()
                    results[index] = [Label(label=labels[i], score=scores.item(i)) for i in order]

        _check_count("top_k", request.top_k)
        labels, has_entities = self._info.labels, self._info.kind == "token-classification"
        kept = 0 if has_entities else min(len(labels), request.top_k or len(labels))
        charge.grow(_LABEL_BYTES * (kept + 1) * len(request.inputs))
        results: list[list[Label]] = [[]] * len(request.inputs)
        prompt = "" if has_entities else self._prompt()
        tokens = yield from self._run(request, request.inputs, prompt, budget, finish)
        return Labels(results, tokens)

    def _tokenize(self, request: Tokenize, charge: Charge) -> Steps[list[list[Token]]]:
        return self._texts.tokenize(request, self._prompt(request.prompt_name), charge)

    def _entities(self, text: str, example: Example, scores: Array) -> list[Label]:
        preparer = self._texts.preparer
        rows = scores[preparer.leading_tokens :][: len(example.spans)]
        return find_entities(text, example.spans, rows, self._info.labels, preparer.knows_words)

    def _prompt(self, name: str | None = None) -> str:
        prompts = self._spec.prompts
        if (name := self._spec.default_prompt_name if name is None else name) is None:
            return ""
        if name not in prompts:
            hint = suggestion(str(name), prompts) or f"; it has {', '.join(prompts) or 'none'}"
            raise InputError(f"the model has no prompt {name!r}{hint}")
        return prompts[name]

    def _run(
        self,
        request: TaskRequest[Any],
        inputs: Sequence[object],
        prompt: str,
        budget: int,
        finish: _Finish,
    ) -> Steps[int]:
        """Returns the number of tokens."""
        if self._info.takes_images:
            # An image is large, so only one part is decoded at a time.
            images = (self._images.example(each, f"input {i}") for i, each in enumerate(inputs))
            yield from _in_parts(enumerate(images), budget, finish, pauses=len(inputs) > 1)
            return 0
        with Charge() as charge:
            # A bad text is found before any is run.
            has_spans = self._info.kind == "token-classification"
            examples = yield from self._texts.prepare(request, inputs, prompt, has_spans, charge)
            by_length = sorted(enumerate(examples), key=lambda each: each[1].tokens)
            yield from _in_parts(by_length, budget, finish, pauses=False)
            return sum(each.tokens for each in examples)


def _floats(*shape: int) -> Array:
    return ledger.array(4 * int(np.prod(shape)), np.empty, shape, np.float32)


def _in_parts(
    examples: Iterable[tuple[int, Example]], budget: int, finish: _Finish, pauses: bool
) -> Steps[None]:
    indices: list[int] = []
    part: list[Example] = []
    room = budget
    for index, example in examples:
        if part and example.tokens > room:
            finish(indices, part, (yield part))
            indices, part, room = [], [], budget
        elif pauses:
            yield []
        indices.append(index)
        part.append(example)
        room -= example.tokens
    if part:
        finish(indices, part, (yield part))
