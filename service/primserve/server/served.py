"""One loaded version of a model, held to the operator's limits."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from primserve import formats
from primserve.errors import InputError, ModelError
from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.native import DTYPES, Array
from primserve.runtime import Model, StepProfile
from primserve.server.errors import too_large
from primserve.server.settings import Settings
from primserve.server.statistics import Statistics

Tensors = dict[str, Array]
Shapes = tuple[tuple[int, ...], ...]

# A cost is a few hundred bytes, and this covers every length that a text model is likely to see.
_REMEMBERED_COSTS = 1024


@dataclass(slots=True)
class Cost:
    """What a run on inputs of certain shapes takes. `seconds` is the least seen so far."""

    memory: int
    seconds: float = math.inf


def _input_bytes(model: Model, shapes: Shapes) -> int:
    pairs = zip(model.inputs, shapes, strict=True)
    return sum(math.prod(shape) * DTYPES[info.dtype].itemsize for info, shape in pairs)


def _check_memory(shapes: Shapes, needed: int, limit: int) -> None:
    if needed > limit:
        what = f"a run on shapes {list(map(list, shapes))}"
        raise too_large(what, needed, limit, "max-request-memory")


def _cost(model: Model, limit: int, shapes: Shapes) -> Cost:
    named = {info.name: shape for info, shape in zip(model.inputs, shapes, strict=True)}
    needed = model.memory_needed(named) + _input_bytes(model, shapes)
    _check_memory(shapes, needed, limit)
    return Cost(needed)


def _check_size(graph: Graph, settings: Settings) -> None:
    tensors = graph.tensors()
    ops = sum(bool(each.inputs) for each in tensors)
    if ops > settings.max_ops:
        raise ModelError(f"the model has {ops} ops, more than {settings.max_ops} (--max-ops)")
    weights = sum(
        dims.evaluate(each.size, {}) * DTYPES[each.dtype].itemsize
        for each in tensors
        if each.is_constant
    )
    if weights > settings.max_model_memory:
        raise too_large("the model", weights, settings.max_model_memory, "max-model-memory")


def _labels(*folders: Path) -> list[str]:
    for folder in folders:
        if (path := folder / "labels.txt").is_file():
            try:
                return path.read_text(encoding="utf-8-sig").split("\n")
            except UnicodeError as error:
                raise ModelError(f"labels.txt is not UTF-8: {error}") from None
    return []


class ServedModel:
    """Making one reads, compiles and warms the model. `folder` is shared by all its versions."""

    def __init__(
        self, name: str, version: int, path: Path, folder: Path, settings: Settings
    ) -> None:
        file = formats.find_model_file(path)
        graph = formats.read(file)
        _check_size(graph, settings)
        self.name, self.version = name, str(version)
        self.format = "onnx" if file.suffix.lower() == ".onnx" else "network"
        self.labels = _labels(file.parent, folder)
        self.model = model = Model(graph, settings.threads)
        self.inputs = {info.name: info for info in model.inputs}
        self.outputs = {info.name: info for info in model.outputs}
        # What clients call a batching model. Whether we may merge its requests is another matter.
        self.has_batch_axis = all(
            info.shape and isinstance(info.shape[0], str)
            for info in (*model.inputs, *model.outputs)
        )
        self.statistics = Statistics()
        self._memory_limit = settings.max_request_memory
        # Checks the shapes. Not a bound method, so that no cycle delays the release of the model.
        self.cost = lru_cache(_REMEMBERED_COSTS)(partial(_cost, model, self._memory_limit))
        with suppress(InputError):  # ones are not valid inputs for every model
            model.run(self._sample({}))

    def profile(self, sizes: Mapping[str, int]) -> tuple[Tensors, list[StepProfile]]:
        sample = self._sample(sizes)
        return sample, self.model.profile(sample)

    def _sample(self, sizes: Mapping[str, int]) -> Tensors:
        least = tuple(
            tuple(sizes.get(dim, 1) if isinstance(dim, str) else dim for dim in info.shape)
            for info in self.model.inputs
        )
        _check_memory(least, _input_bytes(self.model, least), self._memory_limit)
        sample = self.model.sample_inputs(sizes)
        self.cost(tuple(array.shape for array in sample.values()))
        return sample
