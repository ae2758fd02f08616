"""Inlines a model's own functions, and the operators that ONNX defines by a function body."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx.body import STANDARD_DOMAINS, all_nodes, body, operator_of
from primserve.formats.onnx.file import code_of
from primserve.formats.onnx.node import CONVERTERS, Converter, Node
from primserve.formats.onnx.old_opsets import adapted
from primserve.formats.onnx.schema import messages
from primserve.graph.host_types import SEQUENCE, is_plain
from primserve.graph.ops.control import DEEPEST_NESTING
from primserve.graph.tensor import Tensor

# The domain of the operators that ONNX is trying out, which has only had version 1.
_PREVIEW = "ai.onnx.preview"

_Attributes = Mapping[str, messages.AttributeProto]


def standard_opset(imports: Iterable[messages.OperatorSetIdProto]) -> int:
    """Where a domain is listed twice, the highest version counts."""
    return max((int(e.version) for e in imports if e.domain in STANDARD_DOMAINS), default=0)


def _resolve(function: messages.FunctionProto, given: _Attributes) -> list[messages.NodeProto]:
    """A copy of the function's nodes, with the call's attributes in place of references."""
    nodes = messages.GraphProto(node=function.node).node
    for node in [*all_nodes(nodes)]:
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            if (value := given.get(attribute.ref_attr_name)) is None:
                node.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name
    return list(nodes)


def _call(function: messages.FunctionProto, defaults: _Attributes, node: Node) -> list[Tensor]:
    node.ignore(*function.attribute, *defaults)
    node.check.that(node.input_count <= len(function.input), "it has too many inputs")
    given = {**defaults, **{each.name: each for each in node.proto.attribute}}
    outputs = function.output[: node.output_count]
    wanted = [name for name, as_ in zip(outputs, node.proto.output, strict=False) if as_]
    called = body(function.input, {}, _resolve(function, given), wanted, node.file)
    arguments = [node.value(i) if node.optional(i) else None for i in range(node.input_count)]
    opset = standard_opset(function.opset_import) or node.opset
    values = replace(node.conversion, names=ChainMap(), opset=opset).inline(called, arguments)
    by_name = dict(zip(wanted, values, strict=True))
    return node.results([by_name.get(name, values[0]) for name in outputs])


@cache
def _schema(name: str, opset: int, domain: str) -> Any:
    """The operator's schema, if it has a function body."""
    from onnx import defs  # slow, and few models need it

    try:
        schema: Any = defs.get_schema(name, opset, domain)
    except defs.SchemaError:
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _type_of(node: Node, index: int) -> bytes:
    declared = element = messages.TypeProto()
    if tensor := node.optional(index):
        if tensor.dtype.startswith(SEQUENCE):
            element = declared.sequence_type.elem_type
        element.tensor_type.elem_type = code_of(node.value(index).dtype)
        if is_plain(tensor.dtype):
            element.tensor_type.shape.SetInParent()
            for size in tensor.shape:
                element.tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)
    return declared.SerializeToString()


def _call_standard(schema: Any, node: Node) -> list[Tensor]:
    def latest(versions: list[int]) -> int:
        return max((each for each in versions if each <= node.opset), default=min(versions))

    try:
        if versions := schema.context_dependent_function_opset_versions:
            types = [_type_of(node, index) for index in range(node.input_count)]
            data = schema.get_context_dependent_function_with_opset_version(
                latest(versions), node.proto.SerializeToString(), types
            )
        else:
            data = schema.get_function_with_opset_version(latest(schema.function_opset_versions))
    except (RuntimeError, ValueError, IndexError) as error:
        raise ModelError(f"its inputs or attributes do not suit it: {error}") from None
    function = messages.FunctionProto.FromString(data)
    node.check.that(function.node, "its inputs or attributes do not suit it")
    node.ignore(*schema.attributes)
    declared = {name: each.default_value for name, each in schema.attributes.items()}
    defaults = {name: each for name, each in declared.items() if each.type}
    return _call(function, defaults, node)


class Functions:
    def __init__(self, model: messages.ModelProto) -> None:
        self._own = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._sizes: dict[tuple[str, str, str], int] = {}

    def inlined_size(self, nodes: Iterable[messages.NodeProto], depth: int = 0) -> int:
        """How many nodes these amount to, with their subgraphs and the model's own functions."""
        if depth > DEEPEST_NESTING:
            raise UnsupportedError(f"functions nest more than {DEEPEST_NESTING} deep")
        keys = [(each.domain, each.op_type, each.overload) for each in all_nodes(nodes)]
        for key in filter(self._own.__contains__, keys):
            if key not in self._sizes:
                self._sizes[key] = self.inlined_size(self._own[key].node, depth + 1)
        return sum(1 + self._sizes.get(key, 0) for key in keys)

    def converter(self, node: messages.NodeProto, opset: int) -> Converter | None:
        """Our own converter comes first, as an engine's own kernel does."""
        if found := CONVERTERS.get(operator_of(node)):
            return adapted(operator_of(node), opset, found)
        if function := self._own.get((node.domain, node.op_type, node.overload)):
            return partial(_call, function, {each.name: each for each in function.attribute_proto})
        domain = "" if node.domain in STANDARD_DOMAINS else node.domain
        schema = _schema(node.op_type, opset, domain) if domain in ("", _PREVIEW) else None
        return schema and partial(_call_standard, schema)
