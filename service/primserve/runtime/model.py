"""A loaded model."""

import statistics
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from primserve.compiler import Program, batching_obstacle, compile_graph
from primserve.compiler.precompute import precompute
from primserve.compiler.stages import HostCall, Stage
from primserve.errors import ModelError
from primserve.graph import dims
from primserve.graph.graph import Graph, sizes_in
from primserve.graph.host_types import UNRANKED
from primserve.graph.op import TensorType
from primserve.graph.ops.sequence import Items
from primserve.ledger import ledger
from primserve.native import DTYPES, Array, Engine, PrimitiveError
from primserve.runtime.decoder_inputs import is_decoder
from primserve.runtime.decoder_samples import DecoderSampler
from primserve.runtime.executor import Frame, Run
from primserve.runtime.inputs import Intake
from primserve.runtime.plan import Checkpoint, PlanCache, Sequel, Shapes, StepProfile
from primserve.runtime.samples import Sampler
from primserve.runtime.workspaces import workspaces

FPMATH_MODES = ("f32", "bf16")

# As a whole shape, it stands for any number of axes.
ANY_RANK = "..."


@dataclass(frozen=True)
class TensorInfo:
    """A string in the shape is a free dimension, an expression of those, or `ANY_RANK`."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


class OptionalInfo(TensorInfo):
    """An input that has a default."""


def tensor_infos(types: Mapping[str, TensorType]) -> list[TensorInfo]:
    return [
        TensorInfo(name, dtype.removeprefix(UNRANKED), (ANY_RANK,))
        if dtype.startswith(UNRANKED)
        else TensorInfo(name, dtype, tuple(d if isinstance(d, int) else d.text for d in shape))
        for name, (dtype, shape) in types.items()
    ]


def input_infos(graph: Graph) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """The inputs that a run must give, and those that have defaults."""
    infos = tensor_infos({each.name: TensorType(each.dtype, each.shape) for each in graph.inputs})
    defaults = graph.defaults
    optional: list[TensorInfo] = [OptionalInfo(**vars(i)) for i in infos if i.name in defaults]
    return [each for each in infos if each.name not in defaults], optional


def output_infos(graph: Graph) -> list[TensorInfo]:
    return tensor_infos({name: TensorType(t.dtype, t.shape) for name, t in graph.outputs.items()})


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
        self.inputs, self.optional_inputs = input_infos(graph)
        self._intake, self.defaults = Intake(graph), graph.defaults
        self.outputs = output_infos(graph)
        # The names of the classes, for each output that the file gives some.
        self.labels = graph.labels
        try:
            precompute(graph, lambda part: Model(part, threads).run({}))
            compiled = compile_graph(graph, engine, skip_padding, fpmath == "bf16")
        except (PrimitiveError, MemoryError) as error:
            raise ModelError(f"cannot compile the model: {error}") from error
        self._schedule, self._weight_bytes = compiled
        self._plans = {each: PlanCache(each) for each in self._schedule.programs()}
        decodes = is_decoder([each.name for each in graph.inputs])
        self.sampler = DecoderSampler(graph) if decodes else Sampler(graph)
        free = sizes_in(tuple(each.shape for each in graph.inputs))
        # The stages whose sizes follow from the inputs' shapes, and which every run goes through.
        self._foreseen = [
            stage.work
            for stage in self._schedule.stages
            if isinstance(stage.work, Program) and free.issuperset(stage.work.free_dimensions)
        ]
        # Likewise the host's results, such as a count for each row and each word of a vocabulary.
        self._foreseen_on_host = [
            each
            for stage in self._schedule.stages
            if isinstance(stage.work, HostCall)
            for each in stage.work.results
            if each.dtype in DTYPES and free.issuperset(sizes_in(each.shape))
        ]
        self._is_static = len(self._foreseen) == len(self._plans) and not graph.binders
        # The work on strings depends on their lengths, which no shape tells.
        self._is_static &= all(info.dtype != "string" for info in self.inputs)
        self._output_names = [*graph.outputs]
        # If one native stage is all that there is: its plans, and the inputs that it reads.
        self._only_stage: tuple[PlanCache, list[int]] | None = None
        match self._schedule.stages:
            case [Stage(Program() as work, reads, writes)] if writes == self._schedule.outputs:
                self._only_stage = self._plans[work], reads
        self.threads = engine.threads
        lower = [
            dtype.replace("s", "int")
            for dtype in ("s8", "s6", "s5", "s4", "s2", "bf16", "f16")
            if any(dtype in each.weight_types for each in self._plans)
        ]
        # "f32"; or what some of the matmuls use instead, such as "int4" or "int8+bf16".
        self.precision = "+".join(lower) or "f32"
        # Stands for the model in the pool, which must not keep its weights alive.
        self._token = object()
        weakref.finalize(self, workspaces.drop, self._token)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        checkpoint: Checkpoint | None = None,
        sequel: Sequel | None = None,
    ) -> dict[str, Array]:
        """Computes every output from arrays, or nested lists, of the inputs.

        A long run calls `checkpoint` between primitives, and stops if that raises. `sequel` is a
        shortcut for a decoder's steps, which only a model of one stage calls.
        """
        if self._only_stage is None:
            return self._run(inputs, Run(self._plans, self._token, checkpoint))
        # Walking a schedule would take a third of a small model's time.
        (values, sizes), (plans, reads) = self._intake.take(inputs), self._only_stage
        read = [values[each] for each in reads]
        results = plans.get(sizes).run(read, self._token, checkpoint, None, sequel)
        return dict(zip(self._output_names, results))  # noqa: B905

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
        """Inputs of `sample_shapes`, filled with ones unless the model needs other values."""
        return self.sampler.ones(self.sampler.plain_sizes(sizes or {}))

    def sample_shapes(self, sizes: Mapping[str, int] | None = None) -> dict[str, tuple[int, ...]]:
        """Shapes for the inputs. A free dimension that `sizes` leaves out gets a small size."""
        return self.sampler.shapes(self.sampler.plain_sizes(sizes or {}))

    def memory_needed(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """Checks the inputs' shapes, and returns the bytes that a run on them would allocate.

        Stages whose sizes depend on values are left out, and are charged when they run.
        """
        sizes = self._intake.sizes_by_name(shapes)
        plans = [self._plans[each].get(sizes) for each in self._foreseen]
        scratch = max((each.workspace_size + each.per_shape_size for each in plans), default=0)
        on_host = sum(
            dims.evaluate(dims.product(shape), sizes) * DTYPES[dtype].itemsize
            for dtype, shape in self._foreseen_on_host
        )
        return scratch + on_host + sum(size for each in plans for *_, size in each.outputs)

    def is_planned(self, shapes: Shapes) -> bool:
        """Whether a run on valid shapes has nothing to plan, and does the same work each time."""
        sizes = self._intake.sizes(shapes)
        return self._is_static and all(sizes in each for each in self._plans.values())

    @property
    def memory(self) -> dict[str, int]:
        """Bytes of packed `weights`, and of idle `workspace` that this model was last to use."""
        return {"weights": self._weight_bytes, "workspace": workspaces.held_for(self._token)}

    def _run(self, inputs: Mapping[str, Any], run: Run) -> dict[str, Array]:
        values, sizes = self._intake.take(inputs)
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
