"""Builds a graph from an ONNX model."""

from collections import ChainMap, Counter
from functools import partial
from pathlib import Path

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    coordinates,
    determinant,
    einsum,
    fourier,
    indexing,
    layers,
    microsoft,
    ml,
    placement,
    pooling,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    strings,
    trigonometry,
    unpooling,
    windows,
)
from primserve.formats.onnx.body import STANDARD_DOMAINS, all_nodes, body, operator_of
from primserve.formats.onnx.conversion import Conversion
from primserve.formats.onnx.file import OnnxFile, dtype_of
from primserve.formats.onnx.functions import Functions, standard_opset
from primserve.formats.onnx.inputs import Wrap, build_with_inputs, checked_type
from primserve.formats.onnx.node import Converter
from primserve.formats.onnx.schema import messages
from primserve.formats.onnx.scope import Scope, Value, Work
from primserve.formats.onnx.small_types import narrowed, widened
from primserve.formats.onnx.sparse import sparse_initializers
from primserve.formats.ordering import check_op_count
from primserve.graph.graph import Graph, blame, name_results, sizes_in
from primserve.graph.host_types import scalar_type
from primserve.graph.tensor import Tensor
from primserve.native import WIDER_TYPES

# The converters were checked against ONNX's schemas up to this. A later one may change a meaning.
_NEWEST_OPSET = 29
_NEWEST_VERSIONS = {"com.microsoft": 1, "ai.onnx.ml": 5, "ai.onnx.preview": 1}


# For each node of the file, and for any file: how many nodes its cases, its short loops and ONNX's
# own functions may amount to.
_MOST_NODES = 16, 20_000
_AMPLE_NODES = 4, 4_000

# The largest models have some ten thousand nodes.
_MOST_INLINED = 1_000_000


def _output(info: messages.ValueInfoProto, value: Value) -> Tensor:
    code, tensor = info.type.tensor_type.elem_type, value.tensor
    with blame(f"output {info.name!r}"):
        dtype, computed = dtype_of(code) if code else value.dtype, scalar_type(tensor.dtype)
        if WIDER_TYPES.get(dtype) == computed:
            tensor = narrowed(tensor, checked_type(tensor.dtype.removesuffix(computed), dtype))
            name_results(info.name, tensor)
    return tensor


def _nodes(model: messages.ModelProto) -> list[messages.NodeProto]:
    in_functions = (node for each in model.functions for node in each.node)
    return [*all_nodes([*model.graph.node, *in_functions])]


def operators(model: messages.ModelProto) -> list[tuple[str, bool]]:
    """Each node's operator, and whether we have it."""
    functions, opset = Functions(model), standard_opset(model.opset_import) or _NEWEST_OPSET
    return [(operator_of(each), bool(functions.converter(each, opset))) for each in _nodes(model)]


def _check_operators(model: messages.ModelProto) -> None:
    if missing := Counter(name for name, is_known in operators(model) if not is_known):
        listing = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
        raise UnsupportedError(f"unsupported ONNX operators: {listing}")


def _opset(model: messages.ModelProto) -> int:
    """The version of the standard operators."""
    domains = {node.domain for node in model.graph.node}
    opset = standard_opset(model.opset_import)
    if not opset and model.opset_import and domains and domains.isdisjoint(STANDARD_DOMAINS):
        opset = _NEWEST_OPSET
    if not opset:
        raise ModelError("the file is cut off, or names no opset")
    if not 1 <= opset <= _NEWEST_OPSET:
        raise UnsupportedError(f"expected opset 1 to {_NEWEST_OPSET}, got {opset}")
    for each in model.opset_import:
        if each.version > (newest := _NEWEST_VERSIONS.get(each.domain, each.version)):
            raise UnsupportedError(f"expected opset {newest} of {each.domain}, got {each.version}")
    return opset


def initializers(file: OnnxFile) -> dict[str, Tensor]:
    constants = sparse_initializers(file.model.graph, file)
    for name, (proto, raw) in file.initializers.items():
        with blame(f"initializer {name!r}"):
            constants[name] = file.tensor(proto, raw)
    return constants


def convert(
    file: OnnxFile, constants: dict[str, Tensor], inputs: list[Tensor], wrap: Wrap | None
) -> Graph:
    """The model's graph on these inputs. `wrap` may put its own in place of each converter."""
    model, graph = file.model, file.model.graph
    opset, functions = _opset(model), Functions(model)
    names = [each.name for each in inputs], [each.name for each in graph.output]
    main = body(names[0], constants, graph.node, names[1], file)

    def converter(node: messages.NodeProto, opset: int) -> Converter | None:
        found = functions.converter(node, opset)
        return wrap(found) if wrap else found

    if (node_count := functions.inlined_size(model.graph.node)) > _MOST_INLINED:
        raise UnsupportedError(f"the model expands to more than {_MOST_INLINED} nodes")
    most, ample = (node_count * each + least for each, least in (_MOST_NODES, _AMPLE_NODES))
    scope = Scope(Work(most, ample, sizes_in(tuple(each.shape for each in inputs))))
    # Narrow floats are f32 from here on. Each value remembers its type, for outputs and casts.
    arguments = [Value(widened(each), scalar_type(each.dtype), scope) for each in inputs]
    for tensor, argument in zip(inputs, arguments, strict=True):
        argument.tensor.name = tensor.name
    conversion = Conversion(file, converter, opset, scope, ChainMap())
    results = zip(graph.output, conversion.inline(main, arguments), strict=True)
    outputs = {info.name: _output(info, value) for info, value in results}
    built = scope.graph(inputs, outputs, str(graph.name))
    built.labels = ml.labels_of_outputs(graph)
    strings.drop_unused_tokenizers(built)
    return built


def list_ops(path: Path, document: None) -> list[tuple[str, bool]]:
    return operators(OnnxFile(path).model)


def read(path: Path, document: None, max_ops: int | None) -> Graph:
    file = OnnxFile(path)
    check_op_count(Functions(file.model).inlined_size(file.model.graph.node), max_ops)
    _check_operators(file.model)
    constants = initializers(file)
    return build_with_inputs(file.model, constants, partial(convert, file, constants))
