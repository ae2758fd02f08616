"""A compiled stage: primitive calls on symbolic shapes."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from primserve import native
from primserve.compiler.chains import join_chains
from primserve.compiler.in_place import add_in_place, concat_in_place
from primserve.compiler.memory import ArenaPlanner
from primserve.graph.dims import Dim
from primserve.graph.graph import Graph, blame, sizes_in
from primserve.graph.lowering import Call, Lowering
from primserve.graph.op import TensorType
from primserve.graph.tensor import Tensor
from primserve.graph.view import Buffer, Layout, View
from primserve.native import DTYPES, Engine, MemoryDesc, PostOp, Primitive

# The buffers of a run begin with these two. Inputs, outputs and per-shape tensors follow.
_CONSTANTS, _ARENA = 0, 1


CALL_PASSES = [join_chains, concat_in_place, add_in_place]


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


class Step(NamedTuple):
    name: str
    op: str
    spec: int
    flops: Dim


def _lower(graph: Graph, engine: Engine) -> tuple[list[Call], list[Buffer]]:
    """Returns the calls, and the buffers of the inputs and outputs."""
    to = Lowering(engine)
    ports = []
    for tensor in graph.inputs:
        view = to.empty(tensor)
        to.views[tensor] = replace(view, buffer=Buffer("input", view.buffer.size))
        ports.append(to.views[tensor].buffer)
    for tensor in graph.tensors():
        if tensor not in to.views and not tensor.is_constant:
            with blame(f"{tensor.op} {tensor.name!r}"):
                to.views[tensor] = tensor.op.lower(to, tensor)
    for tensor in graph.outputs.values():
        ports.append(_output_view(to, tensor).buffer)
        ports[-1].kind = "output"
    return to.calls, ports


def _output_view(to: Lowering, tensor: Tensor) -> View:
    """A result that fills a buffer in row-major order is computed straight into the output."""
    view, fresh = to.view(tensor), to.empty(tensor)
    fills = view.buffer.size == fresh.buffer.size and view.offset == 0 and view.is_dense()
    return view if fills and view.buffer.kind == "arena" else to.copy(tensor, view, fresh)


def _stages(calls: list[Call]) -> list[Call]:
    return [stage for call in calls for stage in call.stages or [call]]


class Program:
    """After `bind` it keeps no reference to the graph, so the model's file can be closed."""

    def __init__(self, graph: Graph, engine: Engine) -> None:
        self.engine = engine
        self.constraints = graph.constraints
        self.outputs = [TensorType(t.dtype, t.shape) for t in graph.outputs.values()]
        given = set(graph.inputs)
        parts = ((t.shape, () if t in given else t.op) for t in graph.tensors())
        # A plan is made for a value of each of these.
        self.free_dimensions = tuple(sorted(sizes_in((*graph.constraints, *parts))))
        calls, ports = _lower(graph, engine)
        for rewrite in CALL_PASSES:
            calls = rewrite(calls)

        # The data types of the weights of the matmuls and convolutions.
        self.weight_types = {
            call.arguments["weights"].dtype
            for call in _stages(calls)
            if "weights" in call.arguments
        }

        specs: dict[PrimitiveSpec, int] = {}
        self.steps = [
            Step(
                c.source.name,
                str(c.source.op),
                specs.setdefault(PrimitiveSpec.of(c), len(specs)),
                c.flops,
            )
            for c in calls
        ]
        self.specs = list(specs)

        used = [[view.buffer for view in call.arguments.values()] for call in calls]
        buffers = list(dict.fromkeys(buffer for each in used for buffer in each))
        self.constant_buffers = [buffer for buffer in buffers if buffer.kind == "constant"]
        self.arena = ArenaPlanner([[b for b in each if b.kind == "arena"] for each in used])
        self.per_shape = [buffer for buffer in buffers if buffer.kind == "per_shape"]
        self._unbound = calls, ports + self.per_shape

    def bind(self, constants: native.Array, starts: dict[Buffer, int]) -> None:
        """Tabulates the arguments, so that a plan has only to add the offsets that vary.

        `starts` says where each of `constant_buffers` lies in `constants`.
        """
        self.constants, (calls, own) = constants, self._unbound
        del self._unbound, self.constant_buffers
        numbers = {buffer: number for number, buffer in enumerate(own, start=_ARENA + 1)}
        offsets: dict[Dim, int] = {}
        rows = []
        for step, call in enumerate(calls):
            for name, view in call.arguments.items():
                buffer = view.buffer
                number = _CONSTANTS if buffer in starts else numbers.get(buffer, _ARENA)
                offset = offsets.setdefault(view.offset * DTYPES[view.dtype].itemsize, len(offsets))
                slot = self.arena.slots.get(buffer, -1)
                rows.append((step, native.role(name), number, starts.get(buffer, 0), offset, slot))
        table = np.array(rows, np.int64).reshape(-1, 6)
        self.view_offsets = list(offsets)
        self._bindings, self._offset_index, self._slot_index = (
            table[:, :4],
            table[:, 4],
            table[:, 5],
        )

    def bindings(self, view_offsets: list[int], arena_offsets: list[int]) -> native.Array:
        """The table for `native.Plan`, from the values of `view_offsets` and the arena's plan."""
        table = self._bindings.copy()
        table[:, 3] += np.array(view_offsets, np.int64)[self._offset_index]
        table[:, 3] += np.array([*arena_offsets, 0], np.int64)[self._slot_index]
        return table
