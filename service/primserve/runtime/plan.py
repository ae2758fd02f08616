"""A program made concrete for one set of input shapes."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from primserve import native
from primserve.compiler.program import Program
from primserve.errors import InputError
from primserve.graph.checks import ShapeConstraint
from primserve.ledger import Charge, Tier, ledger
from primserve.native import DTYPES, Array, PrimitiveError
from primserve.runtime.primitives import PrimitiveFactory, Sizes

Shapes = tuple[tuple[int, ...], ...]

# Called between primitives, every so often. It stops the run by raising.
Checkpoint = Callable[[], None]

# A plan takes about a millisecond to make and under a megabyte to keep. A model of thousands of
# distinct primitives keeps fewer.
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


class Plan:
    def __init__(
        self, program: Program, factory: PrimitiveFactory, sizes: Mapping[str, int]
    ) -> None:
        if failure := unmet_constraint(program.constraints, sizes):
            raise InputError(failure)
        self._program, self.last_used = program, time.monotonic()
        self._factory, self._sizes = factory, Sizes(sizes)
        self._evaluate = self._sizes.__getitem__
        self.per_shape_size = sum(self._evaluate(each.size) for each in program.per_shape)
        self.charge = Charge(
            len(program.steps) * _STEP_BYTES + len(program.specs) * _PRIMITIVE_BYTES
        )
        primitives = factory.primitives(self._sizes)
        arena_offsets, self.arena_size = program.arena.plan(self._evaluate)
        self.outputs = [
            (shape, DTYPES[dtype], math.prod(shape) * DTYPES[dtype].itemsize)
            for dtype, symbolic in program.outputs
            for shape in [self._sizes.of(symbolic)]
        ]
        bindings = program.bindings([*map(self._evaluate, program.view_offsets)], arena_offsets)
        self._native = native.Plan([primitives[step.spec] for step in program.steps], bindings)
        self.workspace_size = self.arena_size + self._native.scratchpad_size
        self._per_shape = None
        if self.per_shape_size <= _MOST_KEPT_BYTES:
            self.charge.grow(self.per_shape_size)
            self._per_shape = self._make_per_shape()

    def _make_per_shape(self) -> list[Array]:
        return [
            ledger.array(self._evaluate(each.size), each.make, *self._sizes.of(each.arguments))
            for each in self._program.per_shape
            if each.make
        ]

    def run(
        self,
        ports: list[Array],
        workspace: Array,
        seconds: Array | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """`ports` are the inputs and then the outputs."""
        try:
            per_shape = self._make_per_shape() if self._per_shape is None else self._per_shape
            buffers = [self._program.constants, workspace, *ports, *per_shape]
            self._native.run(buffers, workspace[self.arena_size :], seconds, checkpoint)
        except MemoryError:
            raise InputError("the inputs need too much memory") from None
        except PrimitiveError as error:
            step = self._program.steps[error.step or 0]
            raise InputError(f"{step.op} {step.name!r}: {error}") from None

    def describe(self, seconds: Array) -> list[StepProfile]:
        primitives, profiles = self._factory.primitives(self._sizes), []
        for step, duration in zip(self._program.steps, seconds.tolist(), strict=True):
            spec, primitive = self._program.specs[step.spec], primitives[step.spec]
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
                    self._evaluate(step.flops),
                    duration * 1e3,
                )
            )
        return profiles


class PlanCache:
    """A program's most recently used plans. Any number of threads may use it at once."""

    def __init__(self, program: Program) -> None:
        self._program, self._factory = program, PrimitiveFactory(program)
        self._plans: dict[tuple[int, ...], Plan] = {}
        self.last_used = 0.0
        ledger.register(Tier.PLANS, self)

    def __contains__(self, sizes: Mapping[str, int]) -> bool:
        return tuple([sizes.get(name) for name in self._program.free_dimensions]) in self._plans

    def get(self, sizes: Mapping[str, int]) -> Plan:
        values = tuple([sizes[name] for name in self._program.free_dimensions])
        plan = self._plans.get(values) or self._make(values)
        plan.last_used = self.last_used = time.monotonic()
        return plan

    def evict(self) -> None:
        self._plans = {}
        self._factory.forget()

    def _make(self, values: tuple[int, ...]) -> Plan:
        sizes = dict(zip(self._program.free_dimensions, values, strict=True))
        try:
            plan = Plan(self._program, self._factory, sizes)
        except (MemoryError, OverflowError) as error:
            raise InputError(f"sizes of {sizes} need too much memory") from error
        # A new dict each time, since other threads may be reading the old one.
        plans, room = {values: plan}, _CACHED_BYTES - plan.charge.size
        recent = sorted(self._plans.items(), key=lambda item: -item[1].last_used)
        for key, other in recent[: _CACHED_PLANS - 1]:
            if (room := room - other.charge.size) >= 0:
                plans[key] = other
        self._plans = plans
        return plan
