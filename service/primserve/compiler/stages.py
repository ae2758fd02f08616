"""Cuts a graph into native stages, and the host ops that run between them.

Each stage is a static program: every size that it needs is known by the time that it starts.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from primserve.compiler.program import Program
from primserve.errors import ModelError, UnsupportedError
from primserve.graph.checks import Checks, ShapeConstraint
from primserve.graph.dims import Expr
from primserve.graph.graph import Graph, blame, read_only, sizes_in
from primserve.graph.host_types import is_plain
from primserve.graph.op import Op, TensorType
from primserve.graph.ops.control import ControlOp
from primserve.graph.ops.host import HostOp, SizingOp, base_op, is_on_host
from primserve.graph.ops.multi_output import Result
from primserve.graph.tensor import Extents, Input, Tensor

# A free dimension that a value binds: the value's position, the axis, and the name.
Binding = tuple[int, int, str]


@dataclass
class HostCall:
    """The op's bodies are schedules."""

    op: Op
    name: str
    results: list[TensorType]
    bindings: list[Binding]


@dataclass
class Stage:
    """Values lie in numbered slots."""

    work: Program | HostCall | dict[ShapeConstraint, str]
    reads: list[int]
    writes: list[int]
    frees: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Schedule:
    """A compiled graph. Its inputs take the first slots."""

    bindings: list[Binding]
    # What each of the other slots holds at the start: a constant, or None.
    initial: list[Any]
    stages: list[Stage]
    outputs: list[int]

    def all_stages(self) -> Iterable[Stage]:
        for stage in self.stages:
            yield stage
            if isinstance(stage.work, HostCall):
                for body in getattr(stage.work.op, "bodies", ()):
                    yield from body.all_stages()

    def programs(self) -> list[Program]:
        return [each.work for each in self.all_stages() if isinstance(each.work, Program)]


def _bindings(values: Iterable[Tensor | TensorType], known: Collection[str]) -> list[Binding]:
    return [
        (index, axis, size.text)
        for index, value in enumerate(values)
        for axis, size in enumerate(value.shape)
        if isinstance(size, Expr) and size.is_name and size.text not in known
        if is_plain(value.dtype)
    ]


class _Cutter:
    """The host ops of phase n run before native stage n."""

    def __init__(self, graph: Graph, known: set[str]) -> None:
        self.graph, self.known = graph, known
        self.binders: dict[str, Tensor] = {}
        for tensor in graph.binders:
            op = base_op(tensor)
            assert isinstance(op, SizingOp)
            for name in op.new_sizes(*tensor.inputs):
                if name in known or self.binders.setdefault(name, tensor) is not tensor:
                    raise ModelError(f"{op} {tensor.name!r}: {name} is defined twice")
        self.order = self._needed()
        self.on_host = {each for each in self.order if is_on_host(each)}
        self.times: dict[Tensor, int] = {}
        self._place_early()
        self.last = max(self.times.values())
        self._place_late()

    def sources(self, value: object, within: bool = False) -> list[Tensor]:
        """The ops that bind the sizes in `value`. Bodies `within` it have sizes of their own."""
        names = sizes_in(value) - self.known
        if not within and (unknown := names - self.binders.keys()):
            raise ModelError(f"no input or op has a free dimension {min(unknown)!r}")
        return [self.binders[name] for name in sorted(names & self.binders.keys())]

    def _needs(self, tensor: Tensor) -> list[Tensor]:
        op = base_op(tensor)
        if isinstance(op, SizingOp):
            return [*tensor.inputs, *self.sources(op, within=True)]
        return [*tensor.inputs, *self.sources((op, tensor.shape))]

    def _needed(self) -> list[Tensor]:
        self.needs: dict[Tensor, list[Tensor]] = {}
        pending = [*self.graph.outputs.values(), *self.sources(tuple(self.graph.constraints))]
        while pending:
            if (tensor := pending.pop()) not in self.needs:
                self.needs[tensor] = self._needs(tensor)
                pending += self.needs[tensor]
        try:
            return list(TopologicalSorter(self.needs).static_order())
        except CycleError as error:
            raise ModelError(f"{error.args[1][0].name!r} needs a size that it makes") from None

    def is_native(self, tensor: Tensor) -> bool:
        return not (tensor in self.on_host or tensor.is_known or isinstance(tensor.op, Input))

    def _place_early(self) -> None:
        for tensor in self.order:
            waits = tensor in self.on_host
            after = (self.times[n] + (waits and self.is_native(n)) for n in self.needs[tensor])
            self.times[tensor] = max(after, default=0)

    def _place_late(self) -> None:
        """A tensor that crosses a cut is copied, so compute each one only when it is needed."""
        latest: defaultdict[Tensor, int] = defaultdict(lambda: self.last)
        outputs = set(self.graph.outputs.values())
        read = {each for tensor in self.order for each in tensor.inputs}
        for tensor in reversed(self.order):
            # An output that nothing reads may need no stage of its own.
            if self.is_native(tensor) and (tensor in read or tensor not in outputs):
                self.times[tensor] = latest[tensor]
            for each in tensor.inputs:
                latest[each] = min(latest[each], self.times[tensor] - (tensor in self.on_host))


class _Builder:
    def __init__(self, cut: _Cutter, compile_body: Callable[[Graph, set[str]], Schedule]) -> None:
        self._cut, self._compile_body = cut, compile_body
        self.slots = {tensor: index for index, tensor in enumerate(cut.graph.inputs)}
        self.initial: list[Any] = []
        self.stages: list[Stage] = []
        self._results: dict[Hashable, list[int]] = {}

    def new_slot(self, value: Any = None) -> int:
        self.initial.append(value)
        return len(self._cut.graph.inputs) + len(self.initial) - 1

    def slot(self, tensor: Tensor) -> int:
        if tensor not in self.slots and isinstance(tensor.op, Extents):
            self.add_host(tensor)
        elif tensor not in self.slots:
            self.slots[tensor] = self.new_slot(read_only(tensor.value))
        return self.slots[tensor]

    def add_host(self, tensor: Tensor) -> None:
        op, cut = base_op(tensor), self._cut
        if (op, tensor.inputs) not in self._results:
            results, compiled = [TensorType(tensor.dtype, tensor.shape)], op
            if isinstance(op, HostOp):
                results = list(op.infer_all(Checks(), *tensor.inputs))
            elif not op.fold and not isinstance(op, Extents):
                raise UnsupportedError(f"{op} {tensor.name!r} does not work on strings")
            known = cut.known | cut.binders.keys()
            if isinstance(op, SizingOp):
                known -= op.new_sizes(*tensor.inputs)
            if isinstance(op, ControlOp):
                with blame(f"{op} {tensor.name!r}"):
                    bodies: Any = tuple(self._compile_body(each, known) for each in op.bodies)
                compiled = replace(op, bodies=bodies)
            call = HostCall(compiled, tensor.name, results, _bindings(results, known))
            reads, writes = [*map(self.slot, tensor.inputs)], [self.new_slot() for _ in results]
            self.stages.append(Stage(call, reads, writes))
            self._results[op, tensor.inputs] = writes
        index = tensor.op.index if isinstance(tensor.op, Result) else 0
        self.slots[tensor] = self._results[op, tensor.inputs][index]

    def add_native(self, part: Graph, compile_stage: Callable[[Graph], Program]) -> None:
        reads = [self.slots[each] for each in part.inputs]
        self.slots |= {each: self.new_slot() for each in part.outputs.values()}
        writes = [self.slots[each] for each in part.outputs.values()]
        self.stages.append(Stage(compile_stage(part), reads, writes))


def schedule(
    graph: Graph,
    compile_stage: Callable[[Graph], Program],
    compile_body: Callable[[Graph, set[str]], Schedule],
    outer_sizes: Collection[str] = (),
) -> Schedule:
    """`graph.constraints` must hold all of the graph's constraints."""
    bindings = _bindings(graph.inputs, outer_sizes)
    cut = _Cutter(graph, {*outer_sizes, *(name for *_, name in bindings)})
    phases: list[list[Tensor]] = [[] for _ in range(cut.last + 1)]
    for tensor in cut.order:
        phases[cut.times[tensor]].append(tensor)
    constraints: list[dict[ShapeConstraint, str]] = [{} for _ in phases]
    for constraint, name in graph.constraints.items():
        time = max(map(cut.times.__getitem__, cut.sources(constraint)), default=0)
        constraints[time][constraint] = name
    crossing = dict.fromkeys(graph.outputs.values()) | {
        each: None
        for tensor in cut.order
        for each in tensor.inputs
        if cut.times[each] != cut.times[tensor] or tensor in cut.on_host
    }
    ranks = {tensor: index for index, tensor in enumerate(crossing)}

    builder, waiting = _Builder(cut, compile_body), dict[ShapeConstraint, str]()
    for time, tensors in enumerate(phases):
        for tensor in filter(cut.on_host.__contains__, tensors):
            builder.add_host(tensor)
        waiting |= constraints[time]
        if native := dict.fromkeys(filter(cut.is_native, tensors)):
            read = dict.fromkeys(each for tensor in native for each in tensor.inputs)
            inputs = [each for each in read if each not in native and not each.is_known]
            outputs = sorted(native.keys() & ranks.keys(), key=ranks.__getitem__)
            part = Graph(inputs, {str(i): each for i, each in enumerate(outputs)}, "", waiting)
            builder.add_native(part, compile_stage)
            waiting = {}
    if waiting:
        builder.stages.append(Stage(waiting, [], []))
    results = [*map(builder.slot, graph.outputs.values())]

    last_use = {slot: stage for stage in builder.stages for slot in (*stage.writes, *stage.reads)}
    for slot in last_use.keys() - results:
        last_use[slot].frees.append(slot)
    return Schedule(bindings, builder.initial, builder.stages, results)
