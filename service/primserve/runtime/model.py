"""A loaded model."""

import math
import os
import statistics
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from primserve import formats
from primserve.compiler import Program, batching_obstacle, compile_graph
from primserve.errors import InputError, ModelError, suggestion
from primserve.formats.snapshot import Snapshot
from primserve.graph import dims
from primserve.graph.graph import Graph, sizes_in
from primserve.graph.host_types import UNRANKED, VARIES, scalar_type
from primserve.graph.op import TensorType
from primserve.graph.ops.sequence import Items
from primserve.ledger import ledger
from primserve.native import DTYPES, Array, Engine, PrimitiveError
from primserve.runtime.executor import Frame, Run, allocate
from primserve.runtime.inputs import check_names, free_sizes, input_values
from primserve.runtime.plan import Checkpoint, PlanCache, Shapes, StepProfile, unmet_constraint
from primserve.runtime.workspaces import workspaces

FPMATH_MODES = ("f32", "bf16")

# Sizes to try for a sample's free dimensions: one, a sentence, an image, a second of sound.
_SAMPLE_SIZES = (1, 16, 224, 16000)

# As a whole shape, it stands for any number of axes.
ANY_RANK = "..."


@dataclass(frozen=True)
class TensorInfo:
    """A string in the shape is a free dimension, an expression of those, or `ANY_RANK`."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


def tensor_infos(types: Mapping[str, TensorType]) -> list[TensorInfo]:
    return [
        TensorInfo(name, dtype.removeprefix(UNRANKED), (ANY_RANK,))
        if dtype.startswith(UNRANKED)
        else TensorInfo(name, dtype, tuple(d if isinstance(d, int) else d.text for d in shape))
        for name, (dtype, shape) in types.items()
    ]


class Model:
    """Made by `primserve.load`. Any number of threads may run it at once."""

    def __init__(
        self,
        graph: Graph,
        threads: int | None = None,
        *,
        skip_padding: bool = False,
        fpmath: str = "f32",
    ) -> None:
        if fpmath not in FPMATH_MODES:
            raise ModelError(f"expected an fpmath of {' or '.join(FPMATH_MODES)}, got {fpmath!r}")
        engine = Engine(threads)
        # Why requests cannot be merged along their first axis, or None if they can.
        self.batching_obstacle = batching_obstacle(graph)
        self._input_types = {t.name: TensorType(t.dtype, t.shape) for t in graph.inputs}
        self.inputs = tensor_infos(self._input_types)
        self.outputs = tensor_infos(
            {name: TensorType(t.dtype, t.shape) for name, t in graph.outputs.items()}
        )
        try:
            compiled = compile_graph(graph, engine, skip_padding, fpmath == "bf16")
        except (PrimitiveError, MemoryError) as error:
            raise ModelError(f"cannot compile the model: {error}") from error
        self._schedule, self._weight_bytes = compiled
        self._plans = {each: PlanCache(each) for each in self._schedule.programs()}
        free = sizes_in(tuple(each.shape for each in self._input_types.values()))
        # The stages whose sizes follow from the inputs' shapes, and which every run goes through.
        self._foreseen = [
            stage.work
            for stage in self._schedule.stages
            if isinstance(stage.work, Program) and free.issuperset(stage.work.free_dimensions)
        ]
        self._is_static = len(self._foreseen) == len(self._plans) and not graph.binders
        self.threads = engine.threads
        lower = [
            name
            for dtype, name in (("s8", "int8"), ("bf16", "bf16"))
            if any(dtype in each.weight_types for each in self._plans)
        ]
        # "f32"; or what some of the matmuls use instead: "int8", "bf16" or "int8+bf16".
        self.precision = "+".join(lower) or "f32"
        # Stands for the model in the pool, which must not keep its weights alive.
        self._token = object()
        weakref.finalize(self, workspaces.drop, self._token)

    def run(
        self, inputs: Mapping[str, Any], *, checkpoint: Checkpoint | None = None
    ) -> dict[str, Array]:
        """Computes every output from arrays, or nested lists, of the inputs.

        A long run calls `checkpoint` between primitives, and stops if that raises.
        """
        return self._run(inputs, Run(self._plans, self._token, checkpoint))

    def profile(
        self,
        inputs: Mapping[str, Any] | None = None,
        runs: int = 3,
        *,
        checkpoint: Checkpoint | None = None,
    ) -> list[StepProfile]:
        """The compiled stream, with each primitive's median time over some runs."""
        given = self.sample_inputs() if inputs is None else inputs
        profiles = []
        for _ in range(max(runs, 1)):
            stages: dict[int, list[StepProfile]] = {}
            self._run(given, Run(self._plans, self._token, checkpoint, stages))
            profiles.append([step for steps in stages.values() for step in steps])
        # A random number may have sent some runs along other branches.
        alike = [each for each in profiles if len(each) == len(profiles[0])]
        return [
            replace(steps[0], milliseconds=statistics.median(each.milliseconds for each in steps))
            for steps in zip(*alike, strict=True)
        ]

    def sample_inputs(self, sizes: Mapping[str, int] | None = None) -> dict[str, Array]:
        """Inputs of `sample_shapes`, filled with ones."""
        shapes = self.sample_shapes(sizes)
        inputs = {}
        for name, shape in shapes.items():
            dtype = DTYPES[scalar_type(self._input_types[name].dtype)]
            inputs[name] = allocate(np.ones, shape, dtype, math.prod(shape) * dtype.itemsize)
        return inputs

    def sample_shapes(self, sizes: Mapping[str, int] | None = None) -> dict[str, tuple[int, ...]]:
        """Shapes for the inputs. A free dimension that `sizes` leaves out gets a small size."""
        shapes = [info.shape for info in self.inputs]
        free = {dim for shape in shapes for dim in shape if isinstance(dim, str)}
        for name, size in (sizes or {}).items():
            if name not in free:
                raise InputError(f"no input has a free dimension {name!r}{suggestion(name, free)}")
            if size < 0:
                raise InputError(f"dimension {name!r}: expected at least 0, got {size}")
        batches = {shape[0]: 1 for shape in shapes if len(shape) > 1 and isinstance(shape[0], str)}
        choices = [
            {**dict.fromkeys(free, size), **batches, **(sizes or {})} for size in _SAMPLE_SIZES
        ]
        constraints = {c: name for each in self._foreseen for c, name in each.constraints.items()}
        chosen = next((c for c in choices if not unmet_constraint(constraints, c)), choices[0])
        return {
            name: tuple(1 if dim == VARIES else dims.evaluate(dim, chosen) for dim in shape)
            for name, (_, shape) in self._input_types.items()
        }

    def memory_needed(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """Checks the inputs' shapes, and returns the bytes that a run on them would allocate.

        Stages whose sizes depend on values are left out, and are charged when they run.
        """
        check_names(shapes, self._input_types)
        sizes = free_sizes(self._input_types, [tuple(shapes[name]) for name in self._input_types])
        plans = [self._plans[each].get(sizes) for each in self._foreseen]
        scratch = max((each.workspace_size + each.per_shape_size for each in plans), default=0)
        return scratch + sum(size for each in plans for *_, size in each.outputs)

    def is_planned(self, shapes: Shapes) -> bool:
        """Whether a run on valid shapes has nothing to plan, and does the same work each time."""
        sizes = free_sizes(self._input_types, shapes)
        return self._is_static and all(sizes in each for each in self._plans.values())

    @property
    def memory(self) -> dict[str, int]:
        """Bytes of packed `weights`, and of idle `workspace` that this model was last to use."""
        return {"weights": self._weight_bytes, "workspace": workspaces.held_for(self._token)}

    def _run(self, inputs: Mapping[str, Any], run: Run) -> dict[str, Array]:
        values = input_values(inputs, self._input_types)
        sizes = free_sizes(self._input_types, [getattr(each, "shape", ()) for each in values])
        results = Frame(run, sizes).execute(self._schedule, values)
        taken = set(map(id, values))
        pairs = zip(self.outputs, results, strict=True)
        return {info.name: _owned(result, taken) for info, result in pairs}


def _owned(value: Any, taken: set[int]) -> Any:
    """A result that the caller may change. It may have been an input, a constant or a result."""
    if isinstance(value, Items):
        return [ledger.array(each.nbytes, each.copy) for each in value]
    if value is not None and (
        id(value) in taken or value.base is not None or not value.flags.writeable
    ):
        value = ledger.array(value.nbytes, value.copy)
    taken.add(id(value))
    return value


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    skip_padding: bool = False,
    fpmath: str = "f32",
) -> Model:
    """Loads a .json or .onnx file, or a folder that holds one.

    `threads` caps the model's share of the process's thread pool. With `skip_padding`, an output
    [batch, tokens, ...] has zeros for the tokens that the attention mask hides, and they cost
    no time. With an `fpmath` of "bf16", weights are rounded to that type, and take half the memory.
    """
    with Snapshot().reading():
        return Model(formats.read(Path(path)), threads, skip_padding=skip_padding, fpmath=fpmath)
