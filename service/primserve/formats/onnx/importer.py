"""Builds a graph from an ONNX model."""

import re
from collections import Counter
from pathlib import Path

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    coordinates,
    einsum,
    indexing,
    layers,
    microsoft,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    shapes,
    trigonometry,
    windows,
)
from primserve.formats.onnx.file import OnnxFile, dtype_of
from primserve.formats.onnx.node import CONVERTERS, Node
from primserve.formats.onnx.schema import messages
from primserve.formats.ordering import Wiring, check_op_count, contributing, dependency_order
from primserve.graph import dims
from primserve.graph.graph import Graph, blame, model_input, name_results
from primserve.graph.ops.cast import TypeCast, widened
from primserve.graph.tensor import Tensor, apply, with_constraints
from primserve.native import FLOATS

_STANDARD = ("", "ai.onnx")

# Earlier opsets have other broadcasting rules.
_OLDEST_OPSET = 7
# The converters were checked against ONNX's schemas up to this. A later one may change a meaning.
_NEWEST_OPSET = 29


def _operator(node: messages.NodeProto) -> str:
    return str(node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}")


def _input(info: messages.ValueInfoProto, identifiers: dict[str, str]) -> Tensor:
    """Free dimensions become identifiers, so that expressions of them can be saved."""
    declared = info.type.tensor_type
    with blame(f"input {info.name!r}"):
        if not declared.HasField("shape"):
            raise UnsupportedError("expected a tensor of known rank")
        dtype = dtype_of(declared.elem_type)
    shape: list[int | str] = []
    for axis, dim in enumerate(declared.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
            continue
        given = dim.dim_param if dim.dim_param not in ("", "?", "None") else f"{info.name}_{axis}"
        if given not in identifiers:
            name = re.sub(r"\W+", "_", given, flags=re.ASCII)
            while not dims.is_plain_name(name) or name in identifiers.values():
                name = f"_{name}"
            identifiers[given] = name
        shape.append(identifiers[given])
    return model_input(info.name, dtype, shape)


def _output(info: messages.ValueInfoProto, tensor: Tensor, inferred: str) -> Tensor:
    code = info.type.tensor_type.elem_type
    if tensor.dtype == "f32" and (dtype := dtype_of(code) if code else inferred) in FLOATS:
        tensor = apply(TypeCast(dtype), tensor)
        name_results(info.name, tensor)
    return tensor


def _check_operators(graph: messages.GraphProto) -> None:
    missing = Counter(name for node in graph.node if (name := _operator(node)) not in CONVERTERS)
    if missing:
        listing = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
        raise UnsupportedError(f"unsupported ONNX operators: {listing}")


def _opset(model: messages.ModelProto) -> int:
    """The version of the standard operators. Where a domain is listed twice, the highest counts."""

    def version(*domains: str) -> int:
        return max((int(e.version) for e in model.opset_import if e.domain in domains), default=0)

    opset = version(*_STANDARD)
    if not opset:
        raise ModelError("the file is cut off, or names no opset")
    if not _OLDEST_OPSET <= opset <= _NEWEST_OPSET:
        raise UnsupportedError(f"expected opset {_OLDEST_OPSET} to {_NEWEST_OPSET}, got {opset}")
    # The only other domain that we convert is com.microsoft, which has only ever had version 1.
    for domain in {node.domain for node in model.graph.node}.difference(_STANDARD):
        if version(domain) > 1:
            raise UnsupportedError(f"expected opset 1 of {domain}, got {version(domain)}")
    return opset


def _sources(file: OnnxFile) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Returns the inputs, and a dictionary of all inputs and initializers by name."""
    identifiers: dict[str, str] = {}
    infos = (info for info in file.model.graph.input if info.name not in file.initializers)
    inputs = [_input(info, identifiers) for info in infos]
    tensors = {tensor.name: tensor for tensor in inputs}
    if len(tensors) != len(inputs):
        raise ModelError("two inputs have the same name")
    for name, (proto, raw) in file.initializers.items():
        with blame(f"initializer {name!r}"):
            tensors[name] = file.tensor(proto, raw)
    return inputs, tensors


def _wiring(node: messages.NodeProto) -> Wiring:
    label = f"{node.op_type} {node.name or ', '.join(node.output)!r}"
    return Wiring(label, [*filter(None, node.input)], [*filter(None, node.output)])


def _build(file: OnnxFile) -> Graph:
    graph = file.model.graph
    _check_operators(graph)
    opset = _opset(file.model)
    inputs, sources = _sources(file)
    # Narrow floats are f32 from here on. `types` remembers them, for the outputs and for casts.
    types = {name: tensor.dtype for name, tensor in sources.items()}
    tensors = {name: widened(tensor) for name, tensor in sources.items()}
    for name, tensor in tensors.items():
        tensor.name = name

    protos, names = list(graph.node), [info.name for info in graph.output]
    wiring = [*map(_wiring, protos)]
    needed = {name for each in wiring for name in each.inputs} | set(names)
    order = dependency_order(wiring, tensors, names)
    for index in order:
        proto = protos[index]
        with blame(wiring[index].label):
            if not proto.output:
                raise ModelError("the node has no outputs")
            given = [tensors[name] if name else None for name in proto.input]
            node = Node(proto, given, [name and types[name] for name in proto.input], opset, file)
            converted = CONVERTERS[_operator(proto)](node)
            node.refuse_unread()
            results = [converted] if isinstance(converted, Tensor) else converted
            if extra := needed.intersection(proto.output[len(results) :]):
                raise UnsupportedError(f"output {extra.pop()!r} is not supported")
        for name, result, floats in zip(proto.output, results, node.result_floats, strict=False):
            name_results(name, with_constraints(node.check, result))
            tensors[name], types[name] = result, floats if result.dtype == "f32" else result.dtype
    outputs = {o.name: _output(o, tensors[o.name], types[o.name]) for o in graph.output}
    used = contributing([wiring[index] for index in order], names)
    every_step = Graph(inputs, {name: each for name, each in tensors.items() if name in used})
    return Graph(inputs, outputs, str(graph.name), every_step.all_constraints())


def list_ops(path: Path, document: None) -> list[tuple[str, bool]]:
    names = map(_operator, OnnxFile(path).model.graph.node)
    return [(name, name in CONVERTERS) for name in names]


def read(path: Path, document: None, max_ops: int | None) -> Graph:
    file = OnnxFile(path)
    check_op_count(len(file.model.graph.node), max_ops)
    return _build(file)
