"""A model that also takes texts or images, if its folder says how to prepare them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from primserve import formats, heap, runtime
from primserve.errors import InputError, ModelError
from primserve.formats.folders import CONFIG_FILE
from primserve.formats.snapshot import Snapshot
from primserve.graph.graph import Graph
from primserve.ledger import Charge
from primserve.native import Array
from primserve.runtime.decoder_inputs import LOGITS
from primserve.runtime.model import input_infos, output_infos
from primserve.tasks.batches import Example, Steps, Tensors
from primserve.tasks.description import Description, describe
from primserve.tasks.generation.decoder import Decoder
from primserve.tasks.generation.requests import Generate
from primserve.tasks.generation.results import (
    Generation,
    gather,
    is_list_of_prompts,
    make_request,
    pieces,
)
from primserve.tasks.requests import (
    Classify,
    Direction,
    Embed,
    Label,
    Rerank,
    Result,
    TaskInfo,
    TaskRequest,
)
from primserve.tasks.task import BATCH_TOKENS, Task

if TYPE_CHECKING:
    from primserve.tasks.generation.prompts import Prepared, Prompter


def _is_one(inputs: object) -> bool:
    return isinstance(inputs, str | bytes | bytearray | memoryview) or not isinstance(
        inputs, Iterable
    )


def _listed(inputs: Any) -> list[Any]:
    if isinstance(inputs, dict | set | frozenset):
        raise InputError(f"expected a list of inputs, got a {type(inputs).__name__}")
    return [inputs] if _is_one(inputs) else list(inputs)


def _cutting(truncate: bool | Direction) -> dict[str, Any]:
    direction = None if isinstance(truncate, bool | np.bool_) else truncate
    return {"truncate": bool(truncate), "direction": direction}


def _vocabulary(outputs: Sequence[runtime.TensorInfo]) -> int:
    return int(next(each.shape[-1] for each in outputs if each.name == LOGITS))


def _prompter(folder: Path, context: int, outputs: Sequence[runtime.TensorInfo]) -> "Prompter":
    from primserve.tasks.generation.prompts import Prompter  # takes a while to import

    return Prompter(folder, context, _vocabulary(outputs))


class Model(runtime.Model):
    """Made by `primserve.load`. Any number of threads may use it at once."""

    def __init__(
        self,
        graph: Graph,
        threads: int | None = None,
        *,
        path: Path | None = None,
        prefix_cache_size: int | None = None,
        **options: Any,
    ) -> None:
        """`path` is what the graph was read from."""
        (inputs, optional), outputs = input_infos(graph), output_infos(graph)
        self.description = describe(path, inputs, optional, outputs) if path else Description()
        spec, info, _ = self.description
        if path and spec and info:
            try:
                if info.kind == "generation":
                    self.prompter = _prompter(spec.folder, info.max_tokens or 0, outputs)
                else:
                    self._task = Task(spec, info, inputs)
            except ModelError as error:
                # An exported graph is of use without the files that happen to lie beside it.
                if spec.is_packed or formats.find_model_file(path).name == CONFIG_FILE:
                    raise
                self.description = Description(obstacle=str(error))
            # Parsing a tokenizer takes thrice what it keeps, which must not add to the weights.
            heap.trim()
        super().__init__(graph, threads, **options)
        if (info := self.task) and info.kind == "generation":
            sizes = info.max_tokens or 0, _vocabulary(outputs)
            self.decoder = Decoder(self, *sizes, self.prompter.charge, prefix_cache_size)

    @property
    def task(self) -> TaskInfo | None:
        """What the model does with texts or images. None if it takes only tensors."""
        return self.description.info

    def embed(
        self,
        inputs: Any,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool | Direction = False,
    ) -> Array:
        """A vector for one text or image, or a row for each of a list."""
        request = Embed(_listed(inputs), prompt_name, dimensions, normalize, **_cutting(truncate))
        vectors = self.perform(request).vectors
        return vectors[0] if _is_one(inputs) else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        raw_scores: bool = False,
        truncate: bool | Direction = False,
    ) -> Array:
        """Each document's relevance to the query, from 0 to 1, in the order of the documents."""
        request = Rerank(query, _listed(documents), raw_scores, **_cutting(truncate))
        return self.perform(request).scores

    def classify(
        self,
        inputs: Any,
        *,
        top_k: int | None = None,
        raw_scores: bool = False,
        truncate: bool | Direction = False,
    ) -> list[Label] | list[list[Label]]:
        """The labels of one text or image, best first, or those of each of a list."""
        request = Classify(_listed(inputs), top_k, raw_scores, **_cutting(truncate))
        results = self.perform(request).results
        return results[0] if _is_one(inputs) else results

    def generate(self, prompt: Any, **options: Any) -> Generation | list[Generation]:
        """Continues a text or token ids, or answers a list of messages.

        The options are the fields of `Generate`. Several prompts, or an `n` above 1, give a list.
        """
        prepared = self._prepare(prompt, options)
        generations = gather(prepared, self.decoder.stream(prepared, self.run, is_streamed=False))
        return generations if len(generations) > 1 or is_list_of_prompts(prompt) else generations[0]

    def stream(self, prompt: Any, **options: Any) -> Iterator[str]:
        """As `generate`, but gives one answer's `text` in pieces. Closing it stops the model."""
        prepared = self._prepare(prompt, options)
        if len(prepared.prompts) * prepared.n > 1:
            raise InputError("a stream has one answer, so it takes one prompt and an n of 1")
        return pieces(prepared, self.decoder.stream(prepared, self.run))

    def perform(
        self, request: TaskRequest[Result], run: Callable[[Tensors], Tensors] | None = None
    ) -> Result:
        """`run` stands in for `self.run`, for a caller that wants to see the tensors."""
        steps = self.steps(request, BATCH_TOKENS, Charge())
        try:
            part = next(steps)
            while True:
                part = steps.send(self.run_examples(part, run or self.run) if part else [])
        except StopIteration as end:
            result: Result = end.value
            return result

    def steps(self, request: TaskRequest[Result], budget: int, charge: Charge) -> Steps[Result]:
        """For a caller that has the parts run itself: see `Task.steps`."""
        self.description.check(type(request))
        return self._task.steps(request, budget, charge)

    def run_examples(
        self, examples: Sequence[Example], run: Callable[[Tensors], Tensors]
    ) -> list[Tensors]:
        """`run` runs this model. Inputs that could change each other's answers never share it."""
        return self._task.collator.run(examples, run, alone=self.batching_obstacle is not None)

    @cached_property
    def _task(self) -> Task:
        """Only a model that generates comes here, when it is first asked to embed."""
        spec, info, _ = self.description
        assert spec is not None
        assert info is not None
        return Task(spec, info, self.inputs, self.prompter.vocabulary.preparer())

    def _prepare(self, prompt: Any, options: dict[str, Any]) -> "Prepared":
        self.description.check(Generate)
        return self.prompter.prepare(make_request(prompt, options), Charge())


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    skip_padding: bool = False,
    fpmath: str = "f32",
) -> Model:
    """Loads a checkpoint's folder, a .json or .onnx file, or a folder that holds one.

    `threads` caps the model's share of the process's thread pool. With `skip_padding`, an output
    [batch, tokens, ...] has zeros for the tokens that the attention mask hides, and they cost
    no time. With an `fpmath` of "bf16", weights are rounded to that type, and take half the memory.
    """
    with Snapshot().reading():
        graph = formats.read(Path(path))
        return Model(graph, threads, path=Path(path), skip_padding=skip_padding, fpmath=fpmath)
