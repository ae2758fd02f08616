"""What a converter sees of an ONNX node."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from primserve.errors import ModelError
from primserve.formats.onnx.file import OnnxFile
from primserve.formats.onnx.ratios import as_extents
from primserve.formats.onnx.schema import messages
from primserve.graph.dims import Dim
from primserve.graph.tensor import Tensor
from primserve.native import FLOATS

_VALUE_FIELDS: dict[int, str] = {
    messages.AttributeProto.FLOAT: "f",
    messages.AttributeProto.INT: "i",
    messages.AttributeProto.STRING: "s",
    messages.AttributeProto.TENSOR: "t",
    messages.AttributeProto.FLOATS: "floats",
    messages.AttributeProto.INTS: "ints",
    messages.AttributeProto.STRINGS: "strings",
}


class Node:
    """Its float inputs and results are all f32 tensors.

    The types that they have in ONNX are in `input_types` and `result_floats`. A converter changes
    the latter, unless its results have the type of its first float input.
    """

    def __init__(
        self,
        proto: messages.NodeProto,
        given: list[Tensor | None],
        input_types: list[str],
        opset: int,
        file: OnnxFile,
    ) -> None:
        self.opset = opset
        self.file = file
        self.input_types = input_types
        floats = next((each for each in input_types if each in FLOATS), "f32")
        self.result_floats = [floats] * len(proto.output)
        self.input_count, self.output_count = len(given), len(proto.output)
        self._proto = proto
        self.inputs = [tensor for tensor in given if tensor]
        self._given = given
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}

    def with_inputs(self, given: Sequence[Tensor | None]) -> "Node":
        return Node(self._proto, list(given), self.input_types, self.opset, self.file)

    def __getitem__(self, index: int) -> Tensor:
        if tensor := self.optional(index):
            return tensor
        raise ModelError(f"input {index} is missing")

    def optional(self, index: int) -> Tensor | None:
        return self._given[index] if index < len(self._given) else None

    def attribute(self, name: str, default: Any = ...) -> Any:
        """Lists come as tuples. Without a default, the attribute is required."""
        if name not in self._attributes:
            if default is ...:
                raise ModelError(f"attribute {name!r} is missing")
            return default
        attribute = self._attributes[name]
        field = _VALUE_FIELDS[attribute.type]
        value = getattr(attribute, field)
        value = tuple(value) if field in ("floats", "ints", "strings") else value
        value = value.decode(errors="replace") if isinstance(value, bytes) else value
        if default not in (..., None) and type(value) is not type(default):
            raise ModelError(f"attribute {name!r} has the wrong type: {value!r}")
        return value

    def extents(self, index: int, name: str = "") -> tuple[Dim, ...] | None:
        """A list of integers from an input, or from the attribute that it was in older opsets."""
        if tensor := self.optional(index):
            is_hidden = not tensor.is_known and tensor.dtype != "f32"
            return ((is_hidden and as_extents(tensor)) or tensor).extents
        return self.attribute(name, ()) if name in self._attributes else None

    def required_extents(self, index: int, name: str) -> tuple[Dim, ...]:
        if (values := self.extents(index, name)) is None:
            raise ModelError(f"{name} is missing")
        return values


Converter = Callable[[Node], Tensor | Sequence[Tensor]]
CONVERTERS: dict[str, Converter] = {}

_Converter = TypeVar("_Converter", bound=Converter)


def converts(*operators: str) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register
