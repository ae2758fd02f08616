"""What a converter sees of an ONNX node."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from primserve.errors import ModelError, UnsupportedError, suggestion
from primserve.formats.onnx.file import OnnxFile
from primserve.formats.onnx.schema import messages
from primserve.formats.onnx.shape_arithmetic import as_symbolic
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.tensor import Tensor
from primserve.native import FLOATS

_TYPE = messages.AttributeProto
_VALUE_FIELDS: dict[int, str] = {
    _TYPE.FLOAT: "f",
    _TYPE.INT: "i",
    _TYPE.STRING: "s",
    _TYPE.TENSOR: "t",
    _TYPE.FLOATS: "floats",
    _TYPE.INTS: "ints",
    _TYPE.STRINGS: "strings",
}
_TYPE_OF_DEFAULT = {float: "FLOAT", int: "INT", str: "STRING", tuple: "INTS"}


class Node:
    """Float inputs and results are f32 tensors, whatever their ONNX type.

    Their ONNX types are in `input_type` and `result_floats`. Results default to the type of the
    first float input, and a converter sets `result_floats` where that is wrong.

    The node records which attributes and inputs its converter reads. One that is left unread might
    have changed the result, so `refuse_unread` refuses the model.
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
        self._input_types = input_types
        floats = next((each for each in input_types if each in FLOATS), "f32")
        self.result_floats = [floats] * len(proto.output)
        self.input_count, self.output_count = len(given), len(proto.output)
        self.has_output_after_first = any(proto.output[1:])
        # Shape constraints, which the importer attaches to the results.
        self.check = Checks()
        self._given, self._read_inputs = given, set[int]()
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        if len(self._attributes) != len(proto.attribute):
            raise ModelError("two attributes have the same name")
        # consumed_inputs is a memory hint that the oldest exporters put on any operator.
        self._read_attributes = {"consumed_inputs"}

    def with_inputs(self, given: Sequence[Tensor | None]) -> "Node":
        """The node for another converter to work on. Attributes that it reads count as read."""
        node = copy.copy(self)
        node._given, node._read_inputs = list(given), set()
        return node

    @property
    def inputs(self) -> list[Tensor]:
        """All inputs. Only those at the end may be omitted."""
        count = max((i + 1 for i, tensor in enumerate(self._given) if tensor), default=1)
        return [self[index] for index in range(count)]

    def __getitem__(self, index: int) -> Tensor:
        if tensor := self.optional(index):
            return tensor
        raise ModelError(f"input {index} is missing")

    def ranked(self, index: int, least: int, most: int | None = None) -> Tensor:
        """An input whose rank must lie in a range."""
        tensor = self[index]
        if not least <= tensor.rank <= (tensor.rank if most is None else most):
            expected = least if least == most else f"{least} to {most or 'more'}"
            raise ModelError(f"expected {expected} dimensions in input {index}, got {tensor}")
        return tensor

    def input_type(self, index: int) -> str:
        dtype = self[index].dtype
        return self._input_types[index] if dtype == "f32" else dtype

    def optional(self, index: int) -> Tensor | None:
        self._read_inputs.add(index)
        return self._given[index] if index < len(self._given) else None

    def attribute(self, name: str, default: Any, kind: str = "") -> Any:
        """`kind` is ONNX's name for its type, where `default` does not tell. Lists are tuples."""
        self._read_attributes.add(name)
        if name not in self._attributes:
            return default
        attribute, kind = self._attributes[name], kind or _TYPE_OF_DEFAULT[type(default)]
        if (found := _TYPE.AttributeType.Name(attribute.type)) != kind:
            raise ModelError(f"attribute {name!r} has the wrong type: expected {kind}, got {found}")
        value = getattr(attribute, _VALUE_FIELDS[attribute.type])
        if kind == "STRINGS":
            return tuple(each.decode(errors="replace") for each in value)
        if kind == "STRING":
            return value.decode(errors="replace")
        return tuple(value) if kind in ("FLOATS", "INTS") else value

    def choice(self, name: str, default: Any, *others: Any) -> Any:
        """An attribute that must have one of these values."""
        if (value := self.attribute(name, default)) not in (default, *others):
            raise UnsupportedError(f"{name} {value!r} is not supported")
        return value

    def flag(self, name: str, default: int = 0) -> bool:
        """An attribute of 0 or 1. Engines disagree on what any other value means."""
        return bool(self.choice(name, default, 1 - default))

    def ignore(self, *names: str) -> None:
        """Accepts attributes that cannot change the result."""
        self._read_attributes.update(names)

    def refuse_unread(self) -> None:
        # ONNX's checker lets tools add attributes of their own if they begin with two underscores.
        for name in self._attributes:
            if name not in self._read_attributes and not name.startswith("__"):
                hint = suggestion(name, self._read_attributes)
                raise UnsupportedError(f"attribute {name!r} is not supported{hint}")
        for index, tensor in enumerate(self._given):
            if tensor and index not in self._read_inputs:
                raise UnsupportedError(f"input {index} is not supported")

    def ints(self, index: int, name: str = "") -> tuple[Dim, ...] | None:
        """A list of integers from an input, or from the attribute that it was in older opsets."""
        if tensor := self.optional(index):
            is_hidden = not tensor.is_known and tensor.dtype != "f32"
            return (
                (is_hidden and as_symbolic(self.check, tensor, assume=True)) or tensor
            ).int_values
        return self.attribute(name, None, "INTS") if name else None

    def axes(self, listed: Iterable[Dim], rank: int) -> list[int]:
        """Distinct axes, counted from the front."""
        given = dims.static(listed)
        axes = [self.check.axis(axis, rank) for axis in given]
        self.check.that(len(set(axes)) == len(axes), f"axes {list(given)} repeat an axis")
        return axes

    def required_ints(self, index: int, name: str) -> tuple[Dim, ...]:
        if (values := self.ints(index, name)) is None:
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
