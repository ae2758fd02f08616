"""A loaded model."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from primserve import formats, native
from primserve.compiler import Program, batching_obstacle, compile_graph
from primserve.errors import InputError, ModelError, suggestion
from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.op import TensorType
from primserve.native import DTYPES, Array, Engine, PrimitiveError
from primserve.runtime.inputs import check_names, free_sizes, input_arrays
from primserve.runtime.plan import Plan, StepProfile, unmet_requirement
from primserve.runtime.primitives import PrimitiveFactory

FPMATH_MODES = ("f32", "bf16")

# A plan takes about a millisecond to make and under a megabyte to keep.
_CACHED_PLANS = 64

# Further callers at the same moment get a workspace that is freed after their run.
_KEPT_WORKSPACES = 4

# Sizes to try for a sample's free dimensions: one, a sentence, an image, a second of sound.
_SAMPLE_SIZES = (1, 16, 224, 16000)


@dataclass(frozen=True)
class TensorInfo:
    """A string in the shape is a free dimension, or an expression of those."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


def _infos(types: Mapping[str, TensorType]) -> list[TensorInfo]:
    return [
        TensorInfo(name, dtype, tuple(dim if isinstance(dim, int) else dim.text for dim in shape))
        for name, (dtype, shape) in types.items()
    ]


def _make_plan(
    program: Program, factory: PrimitiveFactory, shapes: tuple[tuple[int, ...], ...]
) -> Plan:
    try:
        return Plan(program, factory, free_sizes(program.inputs, shapes))
    except (MemoryError, OverflowError) as error:
        raise InputError(
            f"inputs of shapes {list(map(list, shapes))} need too much memory"
        ) from error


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
        try:
            self._program = compile_graph(graph, engine, skip_padding, fpmath == "bf16")
        except (PrimitiveError, MemoryError) as error:
            raise ModelError(f"cannot compile the model: {error}") from error
        self.inputs = _infos(self._program.inputs)
        self.outputs = _infos(self._program.outputs)
        self._dtypes = {info.name: info.dtype for info in self.inputs}
        self.threads = engine.threads
        lower = [
            name
            for dtype, name in (("s8", "int8"), ("bf16", "bf16"))
            if dtype in self._program.weight_types
        ]
        # "f32"; or what some of the products use instead: "int8", "bf16" or "int8+bf16".
        self.precision = "+".join(lower) or "f32"
        # Not a bound method, so that no cycle delays the release of the weights.
        make_plan = partial(_make_plan, self._program, PrimitiveFactory(self._program))
        self._plan = lru_cache(_CACHED_PLANS)(make_plan)
        self._workspaces: list[Array] = []

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Computes every output from arrays, or nested lists, of the inputs."""
        arrays = [*input_arrays(inputs, self._dtypes).values()]
        return self._run(self._plan(tuple([array.shape for array in arrays])), arrays)

    def profile(self, inputs: Mapping[str, Any] | None = None, runs: int = 3) -> list[StepProfile]:
        """The compiled stream, with each primitive's median time over some runs."""
        given = self.sample_inputs() if inputs is None else inputs
        arrays = [*input_arrays(given, self._dtypes).values()]
        plan = self._plan(tuple(array.shape for array in arrays))
        seconds = np.zeros((max(runs, 1), len(self._program.steps)))
        for row in seconds:
            self._run(plan, arrays, row)
        return plan.describe(np.median(seconds, axis=0))

    def sample_inputs(self, sizes: Mapping[str, int] | None = None) -> dict[str, Array]:
        """Inputs of `sample_shapes`, filled with ones."""
        shapes = self.sample_shapes(sizes)
        return {t.name: _allocate(np.ones, shapes[t.name], DTYPES[t.dtype]) for t in self.inputs}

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
        chosen = next((c for c in choices if not unmet_requirement(self._program, c)), choices[0])
        return {
            name: tuple(dims.evaluate(dim, chosen) for dim in shape)
            for name, (_, shape) in self._program.inputs.items()
        }

    def memory_needed(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """Checks the inputs' shapes, and returns the bytes that a run on them would allocate."""
        check_names(shapes, self._program.inputs)
        plan = self._plan(tuple([tuple(shapes[name]) for name in self._program.inputs]))
        outputs = sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in plan.outputs)
        return plan.workspace_size + plan.per_shape_size + outputs

    @property
    def memory(self) -> dict[str, int]:
        """Bytes held for the packed `weights`, and as `workspace` between runs."""
        workspace = sum(each.nbytes for each in self._workspaces.copy())
        return {"weights": self._program.constants.nbytes, "workspace": workspace}

    def _run(
        self, plan: Plan, arrays: list[Array], seconds: Array | None = None
    ) -> dict[str, Array]:
        outputs = {name: _allocate(np.empty, shape, dtype) for name, shape, dtype in plan.outputs}
        workspace = self._take_workspace(plan.workspace_size)
        try:
            plan.run([*arrays, *outputs.values()], workspace, seconds)
        finally:
            if len(self._workspaces) < _KEPT_WORKSPACES:
                self._workspaces.append(workspace)
        return outputs

    def _take_workspace(self, size: int) -> Array:
        try:
            if (workspace := self._workspaces.pop()).nbytes >= size:
                return workspace
        except IndexError:
            pass
        try:
            return native.allocate(size)
        except PrimitiveError as error:
            raise InputError(f"the inputs need too much memory: {error}") from None


def _allocate(fill: Any, shape: Any, dtype: np.dtype[Any]) -> Array:
    try:
        array: Array = fill(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise InputError(f"a tensor of shape {list(shape)} needs too much memory") from error
    return array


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
    return Model(formats.read(Path(path)), threads, skip_padding=skip_padding, fpmath=fpmath)
