"""What a converter sees of an ONNX node."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from primserve.errors import ModelError, UnsupportedError, suggestion
from primserve.formats.onnx.body import Body, Step
from primserve.formats.onnx.schema import messages
from primserve.formats.onnx.scope import Value
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim, Shape
from primserve.graph.tensor import Tensor
from primserve.native import WIDER_TYPES

if TYPE_CHECKING:
    from primserve.formats.onnx.conversion import Conversion

_TYPE = messages.AttributeProto
_VALUE_FIELDS: dict[int, str] = {
    _TYPE.FLOAT: "f",
    _TYPE.INT: "i",
    _TYPE.STRING: "s",
    _TYPE.TENSOR: "t",
    _TYPE.SPARSE_TENSOR: "sparse_tensor",
    _TYPE.GRAPH: "g",
    _TYPE.TYPE_PROTO: "tp",
    _TYPE.FLOATS: "floats",
    _TYPE.INTS: "ints",
    _TYPE.STRINGS: "strings",
}
_TYPE_OF_DEFAULT = {float: "FLOAT", int: "INT", str: "STRING", tuple: "INTS"}


def _holder(dtype: str) -> str:
    """The type of the tensors that stand for an ONNX type."""
    return WIDER_TYPES.get(dtype, dtype)


class Node:
    """Float inputs and results are f32 tensors, whatever their ONNX type.

    Their ONNX types are in `input_type` and `result_floats`. Results default to the type of the
    first float input, and a converter sets `result_floats` where that is wrong.

    The node records which attributes and inputs its converter reads. One that is left unread might
    have changed the result, so `refuse_unread` refuses the model.
    """

    def __init__(
        self,
        step: Step,
        given: list[Tensor | None],
        input_types: list[str],
        conversion: "Conversion",
        check: Checks,
    ) -> None:
        self.proto = proto = step.proto
        self.conversion, self.scope = conversion, conversion.scope
        self.opset, self.file = conversion.opset, conversion.file
        self._bodies = step.bodies
        self._input_types = input_types
        floats = next((each for each in input_types if _holder(each) == "f32"), "f32")
        self.result_floats = [floats] * len(proto.output)
        self.input_count, self.output_count = len(given), len(proto.output)
        self.has_output_after_first = any(proto.output[1:])
        # Shape constraints, which the importer attaches to the results.
        self.check = check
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
        dtype, declared = self[index].dtype, self._input_types[index]
        return declared if _holder(declared) == dtype else dtype

    def result_type(self, index: int, dtype: str) -> str:
        """The ONNX type of a result. Small integers stay so in an operator that only moves them."""
        candidates = (self.result_floats[index], *self._input_types[:1])
        return next((each for each in candidates if _holder(each) == dtype), dtype)

    def value(self, index: int) -> Value:
        """An input, to pass to a body."""
        return Value(self[index], self._input_types[index], self.scope)

    def results(self, values: Sequence[Value]) -> list[Tensor]:
        """Makes the results of a body the node's own."""
        self.result_floats[: len(values)] = [each.dtype for each in values]
        return [each.tensor for each in values]

    def body(self, name: str) -> Body:
        if self.attribute(name, None, "GRAPH") is None:
            raise ModelError(f"{name} is missing")
        return self._bodies[name]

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

    def drop_attribute(self, name: str) -> None:
        del self._attributes[name]

    def refuse_unread(self) -> None:
        # ONNX's checker lets tools add attributes of their own if they begin with two underscores.
        for name in self._attributes:
            if name not in self._read_attributes and not name.startswith("__"):
                hint = suggestion(name, self._read_attributes)
                raise UnsupportedError(f"attribute {name!r} is not supported{hint}")
        for index, tensor in enumerate(self._given):
            if tensor and index not in self._read_inputs:
                raise UnsupportedError(f"input {index} is not supported")

    def ints(self, index: int, name: str = "") -> Shape | None:
        """A list of integers from an input, or from the attribute that it was in older opsets."""
        if tensor := self.optional(index):
            if tensor.dtype not in ("s32", "s64"):
                raise ModelError(f"expected integers, but {tensor.name!r} is {tensor}")
            return self.integers(tensor)
        return self.attribute(name, None, "INTS") if name else None

    def integers(self, tensor: Tensor) -> Shape:
        """A few integers or booleans. Those that only a run tells may be of either sign."""
        return self.scope.integers(self.check, tensor)

    def size(self, value: Tensor | Dim) -> Dim:
        """One integer as a size. A run in which it is negative is refused."""
        if isinstance(value, Tensor):
            self.check.that(value.size == 1, f"expected one integer, got {value}")
            (value,) = self.integers(value)
        return self.scope.as_size(self.check, value, f"a size in {self.proto.output[0]!r}")

    def decide(self, value: Dim, cases: Sequence[int]) -> int:
        """A value as an integer. If only a run tells, the converter is run for each case."""
        return self.scope.decide(value, cases)

    def new_prefix(self) -> str:
        """For a `SizingOp`."""
        return self.scope.work.new_prefix()

    def axes(self, listed: Iterable[Dim], rank: int) -> list[int]:
        """Distinct axes, counted from the front."""
        given: list[int] = []
        for axis in listed:
            if isinstance(axis, dims.Expr):
                unused = [each for each in range(rank) if {each, each - rank}.isdisjoint(given)]
                self.check.that(unused, f"there are more axes than {rank}")
                axis = self.decide(axis + rank * dims.is_positive(-axis), unused)
            given.append(axis)
        axes = [self.check.axis(axis, rank) for axis in given]
        self.check.that(len(set(axes)) == len(axes), f"axes {list(given)} repeat an axis")
        return axes

    def required_ints(self, index: int, name: str) -> tuple[Dim, ...]:
        if (values := self.ints(index, name)) is None:
            raise ModelError(f"{name} is missing")
        return values


Converter = Callable[[Node], Tensor | Sequence[Tensor]]
CONVERTERS: dict[str, Converter] = {}
# The operators whose inputs may be sequences and optionals.
TAKE_CONTAINERS: set[str] = set()

_Converter = TypeVar("_Converter", bound=Converter)


def converts(*operators: str, containers: bool = False) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        TAKE_CONTAINERS.update(operators if containers else ())
        return converter

    return register
