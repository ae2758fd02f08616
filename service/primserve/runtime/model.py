"""A loaded model."""

import math
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from primserve import formats
from primserve.compiler import batching_obstacle, compile_graph
from primserve.errors import InputError, ModelError, suggestion
from primserve.formats.snapshot import Snapshot
from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.op import TensorType
from primserve.ledger import ledger
from primserve.native import DTYPES, Array, Engine, PrimitiveError
from primserve.runtime.inputs import check_names, input_arrays
from primserve.runtime.plan import Checkpoint, Plan, PlanCache, StepProfile, unmet_constraint
from primserve.runtime.workspaces import workspaces

FPMATH_MODES = ("f32", "bf16")

# Sizes to try for a sample's free dimensions: one, a sentence, an image, a second of sound.
_SAMPLE_SIZES = (1, 16, 224, 16000)


@dataclass(frozen=True)
class TensorInfo:
    """A string in the shape is a free dimension, or an expression of those."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


def tensor_infos(types: Mapping[str, TensorType]) -> list[TensorInfo]:
    return [
        TensorInfo(name, dtype, tuple(dim if isinstance(dim, int) else dim.text for dim in shape))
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
        try:
            self._program = compile_graph(graph, engine, skip_padding, fpmath == "bf16")
        except (PrimitiveError, MemoryError) as error:
            raise ModelError(f"cannot compile the model: {error}") from error
        self.inputs = tensor_infos(self._program.inputs)
        self.outputs = tensor_infos(self._program.outputs)
        self._dtypes = {info.name: info.dtype for info in self.inputs}
        self.threads = engine.threads
        lower = [
            name
            for dtype, name in (("s8", "int8"), ("bf16", "bf16"))
            if dtype in self._program.weight_types
        ]
        # "f32"; or what some of the matmuls use instead: "int8", "bf16" or "int8+bf16".
        self.precision = "+".join(lower) or "f32"
        self.plans = PlanCache(self._program)
        # Stands for the model in the pool, which must not keep its weights alive.
        self._token = object()
        weakref.finalize(self, workspaces.drop, self._token)

    def run(
        self, inputs: Mapping[str, Any], *, checkpoint: Checkpoint | None = None
    ) -> dict[str, Array]:
        """Computes every output from arrays, or nested lists, of the inputs.

        A long run calls `checkpoint` between primitives, and stops if that raises.
        """
        arrays = [*input_arrays(inputs, self._dtypes).values()]
        plan = self.plans.get(tuple([array.shape for array in arrays]))
        return self._run(plan, arrays, None, checkpoint)

    def profile(
        self,
        inputs: Mapping[str, Any] | None = None,
        runs: int = 3,
        *,
        checkpoint: Checkpoint | None = None,
    ) -> list[StepProfile]:
        """The compiled stream, with each primitive's median time over some runs."""
        given = self.sample_inputs() if inputs is None else inputs
        arrays = [*input_arrays(given, self._dtypes).values()]
        plan = self.plans.get(tuple(array.shape for array in arrays))
        seconds = np.zeros((max(runs, 1), len(self._program.steps)))
        for row in seconds:
            self._run(plan, arrays, row, checkpoint)
        return plan.describe(np.median(seconds, axis=0))

    def sample_inputs(self, sizes: Mapping[str, int] | None = None) -> dict[str, Array]:
        """Inputs of `sample_shapes`, filled with ones."""
        shapes = self.sample_shapes(sizes)
        inputs = {}
        for name, shape in shapes.items():
            dtype = DTYPES[self._dtypes[name]]
            inputs[name] = _allocate(np.ones, shape, dtype, math.prod(shape) * dtype.itemsize)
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
        chosen = next((c for c in choices if not unmet_constraint(self._program, c)), choices[0])
        return {
            name: tuple(dims.evaluate(dim, chosen) for dim in shape)
            for name, (_, shape) in self._program.inputs.items()
        }

    def memory_needed(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """Checks the inputs' shapes, and returns the bytes that a run on them would allocate."""
        check_names(shapes, self._program.inputs)
        plan = self.plans.get(tuple([tuple(shapes[name]) for name in self._program.inputs]))
        return plan.workspace_size + plan.per_shape_size + sum(size for *_, size in plan.outputs)

    @property
    def memory(self) -> dict[str, int]:
        """Bytes of packed `weights`, and of idle `workspace` that this model was last to use."""
        workspace = workspaces.held_for(self._token)
        return {"weights": self._program.constants.nbytes, "workspace": workspace}

    def _run(
        self, plan: Plan, arrays: list[Array], seconds: Array | None, checkpoint: Checkpoint | None
    ) -> dict[str, Array]:
        try:
            workspace = workspaces.take(plan.workspace_size, self._token)
        except PrimitiveError as error:
            raise InputError(f"the inputs need too much memory: {error}") from None
        try:
            outputs = {
                name: _allocate(np.empty, shape, dtype, size)
                for name, shape, dtype, size in plan.outputs
            }
            plan.run([*arrays, *outputs.values()], workspace.memory, seconds, checkpoint)
        finally:
            workspaces.give_back(workspace)
            del workspace  # or an error's traceback would keep it
        return outputs


def _allocate(fill: Any, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
    try:
        return ledger.array(size, fill, shape, dtype)
    except (MemoryError, ValueError) as error:
        raise InputError(f"a tensor of shape {list(shape)} needs too much memory") from error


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
