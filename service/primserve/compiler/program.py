"""A compiled stage: primitive calls on symbolic shapes."""

from dataclasses import replace
from typing import NamedTuple

from primserve import native
from primserve.compiler.chains import join_chains
from primserve.compiler.in_place import compute_in_place
from primserve.compiler.joins import concat_in_place
from primserve.compiler.recipes import PrimitiveSpec, native_program
from primserve.compiler.sizes import SizeTable
from primserve.graph.dims import Dim
from primserve.graph.graph import Graph, blame, sizes_in
from primserve.graph.lowering import Call, Lowering
from primserve.graph.op import TensorType
from primserve.graph.tensor import Tensor
from primserve.graph.view import Buffer, View
from primserve.native import DTYPES, Engine

CALL_PASSES = [concat_in_place, join_chains, compute_in_place]


class Step(NamedTuple):
    name: str
    op: str
    spec: PrimitiveSpec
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


def _weight_type(call: Call) -> str:
    if ggml_type := call.parameters.get("ggml_type"):
        return f"s{str(ggml_type)[1]}"
    bits = call.parameters.get("bits")
    return f"s{bits}" if bits else call.arguments["weights"].dtype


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

        # The data types of the weights of the matmuls and convolutions, such as s4 for blocks.
        self.weight_types = {
            _weight_type(call) for call in _stages(calls) if "weights" in call.arguments
        }

        specs: dict[PrimitiveSpec, PrimitiveSpec] = {}
        self.steps = [
            Step(call.source.name, str(call.source.op), specs.setdefault(spec, spec), call.flops)
            for call, spec in zip(calls, map(PrimitiveSpec.of, calls), strict=True)
        ]
        self.primitive_count = len(specs)

        buffers = dict.fromkeys(view.buffer for call in calls for view in call.arguments.values())
        self.constant_buffers = [buffer for buffer in buffers if buffer.kind == "constant"]
        self.per_shape = [buffer for buffer in buffers if buffer.kind == "per_shape"]
        self._unbound = calls, ports + self.per_shape

    def bind(self, constants: native.Array, starts: dict[Buffer, int]) -> None:
        """Hands the calls to the library, which then makes a plan for any sizes in one call.

        `starts` says where each of `constant_buffers` lies in `constants`.
        """
        self.constants, (calls, own) = constants, self._unbound
        del self._unbound, self.constant_buffers
        sizes = SizeTable(self.free_dimensions)
        # Where a plan finds the shape of each output, and what each per-shape tensor needs.
        self.output_sizes = [(DTYPES[t.dtype], [*map(sizes.index, t.shape)]) for t in self.outputs]
        self.per_shape_sizes = [
            [*map(sizes.index, (each.size, *each.arguments))] for each in self.per_shape
        ]
        specs = [step.spec for step in self.steps]
        self.native = native_program(
            calls, specs, [*self.constraints], sizes, own, starts, self.engine
        )
