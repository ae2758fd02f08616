"""A program made concrete for one set of input shapes."""

import math
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from primserve.compiler.program import Program
from primserve.errors import InputError
from primserve.graph import dims
from primserve.graph.checks import ShapeConstraint
from primserve.ledger import SMALLEST_TRACKED, Charge, Tier, ledger
from primserve.native import Array, PrimitiveError
from primserve.native.plan import FinishedRun, Pointer, pointer_to
from primserve.native.program import TOO_WIDE, Reshaped
from primserve.runtime.workspaces import workspaces

Shapes = tuple[tuple[int, ...], ...]

# Called between primitives, every so often. It stops the run by raising.
Checkpoint = Callable[[], None]

# Called when a run has ended, while its buffers are still in place. It may change the inputs, and
# run the plan again.
Sequel = Callable[[FinishedRun], None]

# A plan takes a fraction of a millisecond to make and under a megabyte to keep. A model of
# thousands of distinct primitives keeps fewer.
_CACHED_PLANS, _CACHED_BYTES = 64, 32 * 2**20

# What a plan takes for each step and for each distinct primitive, measured and rounded up.
_STEP_BYTES, _PRIMITIVE_BYTES = 256, 8192

# Larger per-shape tensors are made again for each run, so that all cached plans stay small.
_MOST_KEPT_BYTES = 256 * 1024


@dataclass(frozen=True)
class StepProfile:
    """One primitive of a compiled stream."""

    name: str
    op: str
    primitive: str
    implementation: str
    shapes: dict[str, list[int]]
    layouts: dict[str, str]
    post_ops: list[str]
    flops: int
    milliseconds: float


def unmet_constraint(
    constraints: Mapping[ShapeConstraint, str], sizes: Mapping[str, int]
) -> str | None:
    for constraint, name in constraints.items():
        if failure := constraint.failure(sizes):
            given = ", ".join(f"{dim} = {size}" for dim, size in sizes.items())
            return f"with {given}, {name!r} cannot be computed: {failure}"
    return None


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
    """An array of `size` bytes, with no values yet."""
    try:
        return ledger.array(size, np.empty, shape, dtype)
    except (MemoryError, ValueError) as error:
        raise InputError(f"a tensor of shape {list(shape)} needs too much memory") from error


def _refusal(program: Program, sizes: Mapping[str, int], error: Exception) -> InputError:
    if failure := unmet_constraint(program.constraints, sizes):
        return InputError(failure)
    if isinstance(error, PrimitiveError) and error.status != "out_of_memory":
        return InputError(str(error)) if error.step is None else _blamed(program, error)
    given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    return InputError(f"with {given or 'any inputs'}, the tensors need too much memory")


def _blamed(program: Program, error: PrimitiveError) -> InputError:
    step = program.steps[error.step or 0]
    return InputError(f"{step.op} {step.name!r}: {error}")


class Plan:
    def __init__(self, program: Program, sizes: Mapping[str, int], earlier: "Plan | None") -> None:
        """`earlier` lends the primitives that these sizes leave as they were."""
        self._program, self._sizes, self.last_used = program, sizes, 0.0
        self.charge = Charge(
            len(program.steps) * _STEP_BYTES + program.primitive_count * _PRIMITIVE_BYTES
        )
        self._native: Reshaped = program.native.reshape(
            [*sizes.values()], earlier._native if earlier else None
        )
        self.workspace_size = self._native.arena_size + self._native.scratchpad_size
        self._constants, value = pointer_to(program.constants), self._native.sizes.__getitem__
        self.outputs = []
        for dtype, indices in program.output_sizes:
            if TOO_WIDE in (shape := tuple(map(value, indices))):
                raise OverflowError
            self.outputs.append((shape, dtype, math.prod(shape) * dtype.itemsize))
        # Outputs so small need no charge, and cannot fail to fit.
        self._has_small_outputs = all(0 < each[2] < SMALLEST_TRACKED for each in self.outputs)
        self.per_shape_size = sum([value(each[0]) for each in program.per_shape_sizes])
        self._per_shape = None
        if self.per_shape_size <= _MOST_KEPT_BYTES:
            self.charge.grow(self.per_shape_size)
            self._per_shape = self._make_per_shape()

    def _make_per_shape(self) -> list[Pointer]:
        program, pointers = self._program, []
        for buffer, indices in zip(program.per_shape, program.per_shape_sizes, strict=True):
            assert buffer.make
            size, *arguments = values = [*map(self._native.sizes.__getitem__, indices)]
            if TOO_WIDE in values:
                arguments = [dims.evaluate(each, self._sizes) for each in buffer.arguments]
            pointers.append(pointer_to(ledger.array(size, buffer.make, *arguments)))
        return pointers

    def run(
        self,
        inputs: list[Array],
        user: object,
        checkpoint: Checkpoint | None = None,
        seconds: Array | None = None,
        sequel: Sequel | None = None,
    ) -> list[Array]:
        """`user` stands for the model in the pool of workspaces."""
        try:
            workspace = workspaces.take(self.workspace_size, user)
        except PrimitiveError as error:
            raise InputError(f"the inputs need too much memory: {error}") from None
        try:
            if self._has_small_outputs:
                outputs = [np.empty(shape, dtype) for shape, dtype, _ in self.outputs]
            else:
                outputs = [allocate(*each) for each in self.outputs]
            pointers = [
                self._constants,
                workspace.pointer,
                *map(pointer_to, inputs + outputs),
                *(self._make_per_shape() if self._per_shape is None else self._per_shape),
            ]
            scratch = workspace.pointer + self._native.arena_size
            self._native.run_on_pointers(pointers, scratch, seconds, checkpoint)
            if sequel:
                sequel(FinishedRun(self._native, pointers, scratch, outputs))
        except MemoryError:
            raise InputError("the inputs need too much memory") from None
        except PrimitiveError as error:
            raise _blamed(self._program, error) from None
        finally:
            workspaces.give_back(workspace)
            pointers = []  # or an error's traceback would keep the workspace
            del workspace
        return outputs

    def describe(self, seconds: Array) -> list[StepProfile]:
        profiles = []
        for index, step in enumerate(self._program.steps):
            spec, primitive = step.spec, self._native.primitive(index)
            arguments = {name: primitive.argument(name) for name, _ in spec.layouts}
            profiles.append(
                StepProfile(
                    step.name,
                    step.op,
                    primitive.kind,
                    primitive.implementation,
                    {name: list(desc.shape) for name, desc in arguments.items()},
                    {name: desc.layout for name, desc in arguments.items()},
                    [op.algorithm for each in spec.stages or [spec] for op in each.post_ops],
                    dims.evaluate(step.flops, self._sizes),
                    float(seconds[index]) * 1e3,
                )
            )
        return profiles


class PlanCache:
    """A program's most recently used plans. Any number of threads may use it at once."""

    def __init__(self, program: Program) -> None:
        self._program, names = program, program.free_dimensions
        self._key: Callable[[Mapping[str, int]], Hashable]
        self._key = itemgetter(*names) if names else lambda sizes: ()
        self._plans: dict[Hashable, Plan] = {}
        self._newest: Plan | None = None
        self.last_used = 0.0
        ledger.register(Tier.PLANS, self)

    def __contains__(self, sizes: Mapping[str, int]) -> bool:
        return self._key(sizes) in self._plans

    def get(self, sizes: Mapping[str, int]) -> Plan:
        plan = self._plans.get(self._key(sizes)) or self._make(sizes)
        plan.last_used = self.last_used = time.monotonic()
        return plan

    def evict(self) -> None:
        self._plans, self._newest = {}, None

    def _make(self, given: Mapping[str, int]) -> Plan:
        sizes = {name: given[name] for name in self._program.free_dimensions}
        try:
            plan = self._newest = Plan(self._program, sizes, self._newest)
        except (PrimitiveError, MemoryError, OverflowError) as error:
            raise _refusal(self._program, sizes, error) from None
        # A new dict each time, since other threads may be reading the old one.
        plans = self._plans.copy()
        while plans and len(plans) >= min(_CACHED_PLANS, _CACHED_BYTES // (plan.charge.size or 1)):
            times = [each.last_used for each in plans.values()]
            del plans[[*plans][times.index(min(times))]]
        plans[self._key(sizes)] = plan
        self._plans = plans
        return plan
