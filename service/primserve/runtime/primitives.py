"""Makes a program's primitives for given sizes of its free dimensions."""

from collections.abc import Iterator, Mapping
from typing import Any

from primserve.compiler.program import PrimitiveSpec, Program
from primserve.errors import InputError
from primserve.graph import dims
from primserve.graph.dims import Dim, Expr
from primserve.graph.view import Layout
from primserve.native import Attributes, MemoryDesc, Primitive, PrimitiveError


class Sizes(dict[Dim, int]):
    """The value of any size, worked out on first use."""

    def __init__(self, free: Mapping[str, int]) -> None:
        self.free = free

    def __missing__(self, dim: Dim) -> int:
        value = self[dim] = dims.evaluate(dim, self.free)
        return value

    def of(self, shape: tuple[Dim, ...]) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, shape))


def _sizes(spec: PrimitiveSpec) -> Iterator[Any]:
    for _, each in spec.layouts:
        yield from each.shape + each.strides if isinstance(each, Layout) else ()
    for _, value in spec.parameters:
        yield from value if type(value) is tuple else ()
    for stage in spec.stages:
        yield from _sizes(stage)


class PrimitiveFactory:
    """Remembers each spec's last primitive, since a new shape often leaves some as they were."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._varying = [
            tuple({each for each in _sizes(spec) if isinstance(each, Expr)})
            for spec in program.specs
        ]
        self._last: dict[int, tuple[tuple[int, ...], Primitive]] = {}

    def forget(self) -> None:
        self._last = {}

    def primitives(self, sizes: Sizes) -> list[Primitive]:
        """One for each spec."""
        descs: dict[Layout, MemoryDesc] = {}
        primitives = []
        for index, spec in enumerate(self._program.specs):
            key, last = sizes.of(self._varying[index]), self._last.get(index)
            if last is None or last[0] != key:
                try:
                    last = self._last[index] = key, self._make(spec, sizes, descs)
                except PrimitiveError as error:
                    step = next(each for each in self._program.steps if each.spec == index)
                    raise InputError(f"{step.op} {step.name!r}: {error}") from None
            primitives.append(last[1])
        return primitives

    def _make(
        self, spec: PrimitiveSpec, sizes: Sizes, descs: dict[Layout, MemoryDesc]
    ) -> Primitive:
        engine = self._program.engine
        if spec.stages:
            return spec.operation(engine, stages=[self._make(s, sizes, descs) for s in spec.stages])
        named: dict[str, Any] = {}
        for name, value in spec.parameters:
            named[name] = value
            if type(value) is tuple and float not in map(type, value):
                named[name] = sizes.of(value)
        for name, layout in spec.layouts:
            if isinstance(layout, MemoryDesc):
                named[name] = layout
            elif layout in descs:
                named[name] = descs[layout]
            else:
                shape, strides = sizes.of(layout.shape), sizes.of(layout.strides)
                named[name] = descs[layout] = MemoryDesc.strided(layout.dtype, shape, strides)
        if parameters := [name for name in named if name.endswith(("_scales", "_zero_points"))]:
            named["attributes"] = Attributes(
                quantization={name: named.pop(name) for name in parameters}
            )
        if spec.post_ops:
            named["post_ops"] = [
                (op, named.pop(f"post_op:{i}", None)) for i, op in enumerate(spec.post_ops)
            ]
        return spec.operation(engine, **named)
