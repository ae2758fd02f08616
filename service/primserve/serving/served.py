"""One version of a model. It is described at all times, and compiled while it is resident."""

import json
import math
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from primserve import formats
from primserve.compiler import batching_obstacle
from primserve.errors import InputError
from primserve.formats.snapshot import ChangedError, Snapshot, note
from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.op import TensorType
from primserve.ledger import Charge, OverBudgetError, Tier, ledger
from primserve.native import DTYPES, Array
from primserve.runtime.inputs import written_inputs
from primserve.runtime.model import input_infos, tensor_infos
from primserve.runtime.plan import Shapes
from primserve.serving.config import Config
from primserve.serving.errors import too_large
from primserve.serving.labels import read_labels
from primserve.serving.layout import read_hub_id
from primserve.serving.settings import Settings
from primserve.serving.signature import Signature
from primserve.serving.statistics import Statistics
from primserve.tasks import Model, TaskInfo, WrongTaskError
from primserve.tasks.description import describe

Tensors = dict[str, Array]

# When a model is compiled: only if no other has to leave for it; or at once; or at once and never
# again, since its files will be gone.
Residency = Literal["if room", "at once", "for good"]

# This covers every length that a text model is likely to see.
_REMEMBERED_COSTS = 1024

# Python's objects, measured and rounded up: a cost, a model's description and statistics, and an
# op while it is being compiled and afterwards.
_COST_BYTES, _DESCRIPTION_BYTES, _COMPILING_OP_BYTES, _COMPILED_OP_BYTES = 512, 8192, 4096, 1024

# A file's times change when a write begins, and only once in a tick of the clock. So a young file
# is left alone for this long, and for as long as a slow write of all of it would take.
_CLOCK_TICK_SECONDS, _WRITTEN_PER_SECOND = 0.02, 500e6

# A warm-up spares the first request some milliseconds. It is not worth holding other loads up.
_LONGEST_WARM_UP_SECONDS = 2

# A longer example is too much to read or to edit on the page.
_LONGEST_EXAMPLE = 64 * 1024


@dataclass(slots=True)
class Cost:
    """What a run on inputs of certain shapes amounts to. `seconds` is the least seen so far."""

    rows: int
    # None if the inputs cannot be merged with any others.
    row_shapes: Shapes | None
    memory: int
    seconds: float = math.inf
    charge: Charge = field(default_factory=lambda: Charge(_COST_BYTES))


def _weight_sizes(graph: Graph) -> list[int]:
    tensors = (tensor for each in graph.with_bodies() for tensor in each.tensors())
    constants = {each.op: each for each in tensors if each.is_constant}.values()
    return [dims.evaluate(each.size, {}) * DTYPES[each.dtype].itemsize for each in constants]


def _let_writes_end(files: Snapshot) -> None:
    for stamp in filter(None, files.values()):
        age = time.time() - stamp.changed_ns / 1e9
        # Another machine's clock may be ahead of ours, which says nothing about a write.
        if (
            -_CLOCK_TICK_SECONDS
            < age
            < (wait := _CLOCK_TICK_SECONDS + stamp.size / _WRITTEN_PER_SECOND)
        ):
            time.sleep(wait - age)


class ServedModel:
    """Making one reads the model, and compiles and warms it, which takes a thread."""

    def __init__(
        self,
        name: str,
        version: int,
        file: Path,
        config: Config,
        settings: Settings,
        residency: Residency = "at once",
    ) -> None:
        self.name, self.version, self._file, self.settings = name, str(version), file, settings
        self.format = {".onnx": "onnx", ".gguf": "gguf"}.get(file.suffix.lower(), "network")
        if file.name == "config.json":
            self.format = "checkpoint"
        self.hub_id = read_hub_id(config.folder) if config.folder else None
        self.statistics = Statistics()
        self.costs: dict[Shapes, Cost] = {}
        self.model: Model | None = None
        self.precision: str | None = None
        # The requests that hold the model, or are waiting for it.
        self.leases = 0
        self.last_used = time.monotonic()
        self._pinned = residency == "for good"
        self._files, self._charge = Snapshot(), Charge(_DESCRIPTION_BYTES)
        with self._reading() as graph:
            self._describe(graph, config)
            own_labels = graph.labels
            if self._load_size(graph) <= ledger.budget - ledger.used or residency != "if room":
                self.model = self._compile(graph)
        with ledger.waiting():
            self.labels = read_labels(self.outputs, own_labels, file, config, self._charge)
        if self.model:
            self._warm_up(self.model)
        ledger.register(Tier.MODELS, self)

    @property
    def resident(self) -> bool:
        return self.model is not None

    @property
    def task_info(self) -> TaskInfo | None:
        return self.description.info

    @property
    def task_obstacle(self) -> str | None:
        return self.description.obstacle

    @property
    def generates(self) -> bool:
        return (info := self.task_info) is not None and info.kind == "generation"

    @property
    def memory(self) -> dict[str, int]:
        model = self.model
        memory = model.memory if model else {"weights": 0, "workspace": 0}
        if self.generates:
            memory["kv_cache"] = model.decoder.cache.size if model else 0
        return memory

    def make_resident(self) -> Model:
        """Raises `ChangedError` if the files are no longer those that were described."""
        if (model := self.model) is None:
            if path := self._files.first_changed():
                raise ChangedError(path.name)
            with self._reading() as graph:
                model = self._compile(graph)
            self.model, self.last_used = model, time.monotonic()
        return model

    def evict(self) -> None:
        """A model whose files have changed stays, since it could not be loaded again as it is."""
        if self.model and not self.leases and not self._pinned and not self._files.first_changed():
            self.model = None

    def example_request(self) -> str | None:
        """The text of a short `request.json` in the model's folder, or in its version's."""
        folder = self._file.parent
        for each in (folder, folder.parent) if folder.name == self.version else (folder,):
            path = each / "request.json"
            if path.is_file() and path.stat().st_size <= _LONGEST_EXAMPLE:
                data = path.read_bytes()
                return data.decode(json.detect_encoding(data), errors="replace")
        return None

    def moved(self, old: Path, new: Path) -> None:
        """Follows a folder that was renamed."""
        self._file = new / self._file.relative_to(old)
        self._files = Snapshot({new / p.relative_to(old): s for p, s in self._files.items()})

    def check_takes_tensors(self) -> None:
        for name in self._written_inputs:
            hint = (
                "; it generates text at /v1/chat/completions and /v1/completions" * self.generates
            )
            reason = self.task_obstacle and f". It cannot generate text, since {self.task_obstacle}"
            raise WrongTaskError(
                f"model {self.name!r} takes no tensors, as it writes its input {name!r} in place"
                f"{hint}{reason or ''}"
            )

    def check_memory(self, model: Model, shapes: Shapes) -> int:
        """Checks the shapes against the model and the limits. It plans, so it takes a thread."""
        given = list(zip(model.inputs + model.optional_inputs, shapes, strict=False))
        needed = model.memory_needed({info.name: shape for info, shape in given})
        needed += sum(math.prod(shape) * DTYPES[info.dtype].itemsize for info, shape in given)
        what, limit = (
            f"a run on shapes {list(map(list, shapes))}",
            self.settings.max_request_memory,
        )
        if needed > limit:
            raise too_large(what, needed, limit, "max-request-memory")
        ledger.check(needed + model.memory["weights"], f"with the model's weights, {what}")
        return needed

    def price(self, model: Model, shapes: Shapes) -> Cost:
        """Checks the shapes as `check_memory` does, and remembers what they cost."""
        needed = self.check_memory(model, shapes)
        is_batch = shapes and (self.has_batch_axis or not self.batching_obstacle)
        rows = shapes[0][0] if is_batch and shapes[0] else 1
        if len(self.costs) >= _REMEMBERED_COSTS:
            self.costs = {}
        is_even = len(shapes) == len(model.inputs) and all(s[:1] == (rows,) for s in shapes)
        row_shapes = tuple(s[1:] for s in shapes) if is_even else None
        return self.costs.setdefault(shapes, Cost(rows, row_shapes, needed))

    @contextmanager
    def _reading(self) -> Iterator[Graph]:
        displace = partial(_displace_for, self.name)
        with ledger.waiting(displace, self._check_weights), self._files.reading():
            note(self._file)
            _let_writes_end(self._files)
            graph = formats.read(self._file, self.settings.max_ops)
            _let_writes_end(self._files)
            yield graph

    def _describe(self, graph: Graph, config: Config) -> None:
        inputs, optional = input_infos(graph)
        outputs = {name: TensorType(t.dtype, t.shape) for name, t in graph.outputs.items()}
        self.signature = signature = Signature(inputs, optional, tensor_infos(outputs), config)
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self.all_inputs = signature.inputs | signature.optional_inputs
        self.has_batch_axis = signature.has_batch_axis
        self.max_batch_size = signature.max_batch_size
        self.batching_obstacle = batching_obstacle(graph)
        self._written_inputs = written_inputs(graph)
        self.description = describe(self._file, inputs, optional, tensor_infos(outputs))

    def _check_weights(self, size: int) -> None:
        if size > (limit := self.settings.max_model_memory):
            raise too_large("the model", size, limit, "max-model-memory")

    def _load_size(self, graph: Graph) -> int:
        """The peak of a load, in which each tensor is read whole and then packed, largest first."""
        sizes = sorted(_weight_sizes(graph), reverse=True)
        self._check_weights(sum(sizes))
        packed, peak = 0, 0
        for size in sizes:
            packed += size // 2 if self.settings.fpmath == "bf16" else size
            peak = max(peak, packed + size)
        ledger.check(peak, "loading the model")
        return peak + len(graph.tensors()) * _COMPILING_OP_BYTES

    def _compile(self, graph: Graph) -> Model:
        settings, ops = self.settings, len(graph.tensors())
        with Charge(ops * (_COMPILING_OP_BYTES - _COMPILED_OP_BYTES)):
            kept = Charge(ops * _COMPILED_OP_BYTES)
            model = Model(
                graph,
                settings.threads,
                path=self._file,
                prefix_cache_size=settings.prefix_cache_size,
                skip_padding=settings.skip_padding,
                fpmath=settings.fpmath,
            )
        weakref.finalize(model, kept.release)
        self.precision, self.description = model.precision, model.description
        if self.generates:
            model.decoder.scheduler.on_stall = partial(_displace_for, self.name, True)
        return model

    def _warm_up(self, model: Model) -> None:
        def give_up_in_time() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        deadline = time.monotonic() + _LONGEST_WARM_UP_SECONDS
        # Ones are not valid inputs for every model.
        with suppress(InputError, OverBudgetError, TimeoutError):
            self.price(model, tuple(model.sample_shapes().values()))
            model.run(model.sample_inputs(), checkpoint=give_up_in_time)


def _displace_for(name: str, spares_decoders: bool = False) -> None:
    """Keeps steady traffic from starving a model. The requests that hold the other finish."""
    others = [each for each in ledger.holders(Tier.MODELS) if isinstance(each, ServedModel)]
    others = [each for each in others if each.model and not each._pinned]
    # Decoders settle it among themselves, and a second copy of one would only take more room.
    others = [each for each in others if not (spares_decoders and each.generates)]
    # Last come those that could not be loaded again, and what is to serve on if a load fails.
    others.sort(key=lambda each: (each.name == name, bool(each._files.first_changed())))
    for other in others[:1]:
        other.model = None
