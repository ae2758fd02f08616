"""Hands a stage's calls to the library once, with their symbolic sizes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from primserve.compiler.sizes import SizeTable
from primserve.graph.checks import ShapeConstraint
from primserve.graph.lowering import Call
from primserve.graph.view import Buffer, Layout
from primserve.native import DTYPES, Attributes, Engine, MemoryDesc, PostOp, Primitive, role
from primserve.native.program import NativeProgram
from primserve.native.recording import Recorder, SymbolicDesc

# The buffers of a run begin with these two. Inputs, outputs and per-shape tensors follow.
_CONSTANTS, _ARENA = 0, 1


class PrimitiveSpec(NamedTuple):
    """Describes a primitive, with symbolic sizes. Identical layers share one spec."""

    operation: Callable[..., Primitive]
    layouts: tuple[tuple[str, Layout | MemoryDesc], ...]
    parameters: tuple[tuple[str, Hashable], ...]
    post_ops: tuple[PostOp, ...]
    stages: tuple["PrimitiveSpec", ...]

    @classmethod
    def of(cls, call: Call) -> "PrimitiveSpec":
        layouts = tuple((name, view.layout) for name, view in call.arguments.items())
        parameters, stages = tuple(call.parameters.items()), tuple(map(cls.of, call.stages))
        return cls(call.operation, layouts, parameters, call.post_ops, stages)

    def make(self, engine: Engine) -> Primitive:
        """Only for a `Recorder`."""
        if self.stages:
            return self.operation(engine, stages=[each.make(engine) for each in self.stages])
        descs = {
            layout: layout if isinstance(layout, MemoryDesc) else SymbolicDesc.strided(*layout)
            for layout in dict.fromkeys(layout for _, layout in self.layouts)
        }
        named: dict[str, Any] = dict(self.parameters)
        named |= {name: descs[layout] for name, layout in self.layouts}
        if parameters := [name for name in named if name.endswith(("_scales", "_zero_points"))]:
            named["attributes"] = Attributes(
                quantization={name: named.pop(name) for name in parameters}
            )
        if self.post_ops:
            named["post_ops"] = [
                (op, named.pop(f"post_op:{i}", None)) for i, op in enumerate(self.post_ops)
            ]
        return self.operation(engine, **named)


def _lifetimes(calls: Sequence[Call]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last step that touch each buffer of the arena, in order of the first."""
    found: dict[Buffer, tuple[int, int]] = {}
    for step, call in enumerate(calls):
        for view in call.arguments.values():
            if view.buffer.kind == "arena":
                found[view.buffer] = found.get(view.buffer, (step,))[0], step
    return found


def native_program(
    calls: Sequence[Call],
    specs: Sequence[PrimitiveSpec],
    constraints: Sequence[ShapeConstraint],
    sizes: SizeTable,
    own_buffers: Sequence[Buffer],
    constant_starts: Mapping[Buffer, int],
    engine: Engine,
) -> NativeProgram:
    """There is a spec for each call. A run supplies `own_buffers`, after the first two."""
    recorder, recipes = Recorder(sizes.index), dict[PrimitiveSpec, int]()
    steps = []
    for step, spec in enumerate(specs):
        steps.append(recipes.setdefault(spec, len(recipes)))
        if len(recipes) > len(recorder.recipes):
            recorder.record(partial(spec.make, engine), step)

    lifetimes = _lifetimes(calls)
    slots = {buffer: slot for slot, buffer in enumerate(lifetimes)}
    numbers = {buffer: number for number, buffer in enumerate(own_buffers, start=_ARENA + 1)}
    bindings = [
        (
            step,
            role(name),
            _CONSTANTS if view.buffer in constant_starts else numbers.get(view.buffer, _ARENA),
            constant_starts.get(view.buffer, 0),
            sizes.index(view.offset * DTYPES[view.dtype].itemsize),
            slots.get(view.buffer, -1),
        )
        for step, call in enumerate(calls)
        for name, view in call.arguments.items()
    ]
    arena = [(sizes.index(buffer.size), *span) for buffer, span in lifetimes.items()]
    conditions = [*map(sizes.condition, constraints)]
    return NativeProgram(recorder, steps, [*sizes.rules], conditions, arena, bindings)
