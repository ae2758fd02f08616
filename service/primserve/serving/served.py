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
from primserve.serving.errors import too_large
from primserve.serving.settings import Settings
from primserve.serving.statistics import Statistics

Tensors = dict[str, Array]
Shapes = tuple[tuple[int, ...], ...]

# A cost is a few hundred bytes, and this covers every length that a text model is likely to see.
_REMEMBERED_COSTS = 1024


@dataclass(slots=True)
class Cost:
    """What a run on inputs of certain shapes amounts to. `seconds` is the least seen so far."""

    rows: int
    row_shapes: Shapes
    memory: int
    seconds: float = math.inf


def _cost(model: Model, has_batch_axis: bool, limit: int, shapes: Shapes) -> Cost:
    given = list(zip(model.inputs, shapes, strict=True))
    needed = model.memory_needed({info.name: shape for info, shape in given})
    needed += sum(math.prod(shape) * DTYPES[info.dtype].itemsize for info, shape in given)
    if needed > limit:
        what = f"a run on shapes {list(map(list, shapes))}"
        raise too_large(what, needed, limit, "max-request-memory")
    rows = shapes[0][0] if shapes and has_batch_axis else 1
    return Cost(rows, tuple(shape[1:] for shape in shapes), needed)


def _check_weights(graph: Graph, limit: int) -> None:
    constants = [each for each in graph.tensors() if each.is_constant]
    size = sum(dims.evaluate(each.size, {}) * DTYPES[each.dtype].itemsize for each in constants)
    if size > limit:
        raise too_large("the model", size, limit, "max-model-memory")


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
        graph = formats.read(file, settings.max_ops)
        _check_weights(graph, settings.max_model_memory)
        self.name, self.version = name, str(version)
        self.format = "onnx" if file.suffix.lower() == ".onnx" else "network"
        self.labels = _labels(file.parent, folder)
        self.model = model = Model(
            graph, settings.threads, skip_padding=settings.skip_padding, fpmath=settings.fpmath
        )
        self.inputs = {info.name: info for info in model.inputs}
        self.outputs = {info.name: info for info in model.outputs}
        # What clients call a batching model. Whether we may merge its requests is another matter.
        self.has_batch_axis = all(
            info.shape and isinstance(info.shape[0], str)
            for info in (*model.inputs, *model.outputs)
        )
        self.statistics = Statistics()
        # Checks the shapes. Not a bound method, so that no cycle delays the release of the model.
        self.cost = lru_cache(_REMEMBERED_COSTS)(
            partial(_cost, model, self.has_batch_axis, settings.max_request_memory)
        )
        with suppress(InputError):  # ones are not valid inputs for every model
            model.run(self._sample({}))

    def profile(self, sizes: Mapping[str, int]) -> tuple[Tensors, list[StepProfile]]:
        sample = self._sample(sizes)
        return sample, self.model.profile(sample)

    def _sample(self, sizes: Mapping[str, int]) -> Tensors:
        self.cost(tuple(self.model.sample_shapes(sizes).values()))
        return self.model.sample_inputs(sizes)
