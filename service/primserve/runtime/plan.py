"""A program made concrete for one set of input shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from primserve import native
from primserve.compiler.program import Program
from primserve.errors import InputError
from primserve.native import DTYPES, Array, PrimitiveError
from primserve.runtime.primitives import PrimitiveFactory, Sizes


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


def unmet_requirement(program: Program, sizes: Mapping[str, int]) -> str | None:
    for requirement, name in program.requirements.items():
        if failure := requirement.failure(sizes):
            given = ", ".join(f"{dim} = {size}" for dim, size in sizes.items())
            return f"with {given}, {name!r} cannot be computed: {failure}"
    return None


class Plan:
    def __init__(
        self, program: Program, factory: PrimitiveFactory, sizes: Mapping[str, int]
    ) -> None:
        if failure := unmet_requirement(program, sizes):
            raise InputError(failure)
        self._program = program
        self._factory, self._sizes = factory, Sizes(sizes)
        self._evaluate = self._sizes.__getitem__
        primitives = factory.primitives(self._sizes)
        arena_offsets, self.arena_size = program.arena.plan(self._evaluate)
        self.outputs = [
            (name, self._sizes.of(shape), DTYPES[dtype])
            for name, (dtype, shape) in program.outputs.items()
        ]
        bindings = program.bindings([*map(self._evaluate, program.view_offsets)], arena_offsets)
        self._native = native.Plan([primitives[step.recipe] for step in program.steps], bindings)
        self.workspace_size = self.arena_size + self._native.scratchpad_size
        self.per_shape_size = sum(self._evaluate(each.size) for each in program.per_shape)

    @cached_property
    def _per_shape(self) -> list[Array]:
        """Made on the first run, so that a plan can be sized up without allocating."""
        buffers = self._program.per_shape
        return [each.make(*self._sizes.of(each.arguments)) for each in buffers if each.make]

    def run(self, ports: list[Array], workspace: Array, seconds: Array | None = None) -> None:
        """`ports` are the inputs and then the outputs."""
        try:
            buffers = [self._program.constants, workspace, *ports, *self._per_shape]
            self._native.run(buffers, workspace[self.arena_size :], seconds)
        except MemoryError:
            raise InputError("the inputs need too much memory") from None
        except PrimitiveError as error:
            step = self._program.steps[error.step or 0]
            raise InputError(f"{step.op} {step.name!r}: {error}") from None

    def describe(self, seconds: Array) -> list[StepProfile]:
        primitives, profiles = self._factory.primitives(self._sizes), []
        for step, time in zip(self._program.steps, seconds.tolist(), strict=True):
            recipe, primitive = self._program.recipes[step.recipe], primitives[step.recipe]
            arguments = {name: primitive.argument(name) for name, _ in recipe.layouts}
            profiles.append(
                StepProfile(
                    step.name,
                    step.op,
                    primitive.kind,
                    primitive.implementation,
                    {name: list(desc.shape) for name, desc in arguments.items()},
                    {name: desc.layout for name, desc in arguments.items()},
                    [op.algorithm for each in recipe.stages or [recipe] for op in each.post_ops],
                    self._evaluate(step.flops),
                    time * 1e3,
                )
            )
        return profiles
