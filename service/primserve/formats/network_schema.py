"""The network JSON format, version 1."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, fields
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

import primserve.graph.ops  # noqa: F401  (fills the registry)
from primserve.errors import ModelError, UnsupportedError, suggestion
from primserve.graph import dims
from primserve.graph.checks import ShapeConstraint
from primserve.graph.dims import Dim, Expr
from primserve.graph.graph import Graph
from primserve.graph.host_types import ABSENT, OPTIONAL, SEQUENCE, UNRANKED
from primserve.graph.op import REGISTRY, Op
from primserve.graph.ops.control import ControlOp
from primserve.native import DTYPES

_DTYPE_SPELLINGS = {dtype.name: name for name, dtype in DTYPES.items()} | {n: n for n in DTYPES}


def _dtype(spelling: str) -> str:
    if spelling.lower() not in _DTYPE_SPELLINGS:
        raise ValueError(f"expected one of {', '.join(DTYPES)}")
    return _DTYPE_SPELLINGS[spelling.lower()]


def _value_type(spelling: str) -> str:
    prefix = re.match(f"({OPTIONAL})?({SEQUENCE})?({UNRANKED}|{ABSENT})?", spelling)
    assert prefix
    return prefix[0] + _dtype(spelling[prefix.end() :])


def _size(value: Any) -> Any:
    """Validates one size of an input. A string of digits is a quoted number, not a name."""
    if isinstance(value, bool) or not isinstance(value, int | float | str) or value == "":
        raise ValueError("expected an integer, or the name of a free dimension")
    if isinstance(value, str) and not value.lstrip("-").isdecimal():
        return value
    if not 0 <= float(value) < 2**31 or float(value) % 1:
        raise ValueError("expected a whole number from 0, or the name of a free dimension")
    return int(value)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_not_boolean)]
# In JSON, a size that depends on the free dimensions is a string.
_Dim = _Int64 | str
DType = Annotated[str, AfterValidator(_dtype)]
Name = Annotated[str, Field(min_length=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class InputSpec(_Strict):
    name: Name
    dtype: Annotated[str, AfterValidator(_value_type)]
    shape: list[Annotated[int | str, BeforeValidator(_size)]]


class ModelInputSpec(InputSpec):
    default: Name | None = Field(None, description="A weight or a constant, if a run leaves it out")


class ConstantSpec(_Strict):
    dtype: DType
    shape: list[Annotated[int, Field(ge=0, lt=2**31)]]
    data: Any = Field(description="The values in row-major order, flat or nested")


class OpSpec(_Strict):
    op: str
    name: str = ""
    inputs: list[Name] = []
    outputs: list[Name] = []
    attrs: dict[str, Any] = {}
    bodies: list["BodySpec"] = []


class RequirementSpec(_Strict):
    """`value` is one of `allowed`, or else at least `least`. A run that breaks it is refused."""

    tensor: str = Field(description="What could not be computed, for the message")
    what: str = Field(description="What the value is, for the message")
    value: _Dim
    allowed: list[_Dim] = []
    least: _Dim = 0


class BodySpec(_Strict):
    """A branch, or the body of a loop. It sees the weights and the free dimensions around it."""

    inputs: list[InputSpec] = []
    ops: list[OpSpec] = []
    requirements: list[RequirementSpec] = []
    outputs: list[Name]


class Network(_Strict):
    """A primserve network."""

    format: Literal[1]
    name: str = ""
    inputs: list[ModelInputSpec]
    weights: str | None = Field(None, description="A safetensors file beside this one")
    constants: dict[str, ConstantSpec] = {}
    ops: list[OpSpec]
    requirements: list[RequirementSpec] = []
    outputs: list[Name] = []
    labels: dict[Name, list[str]] = Field({}, description="The names of an output's classes")


_Parsed = TypeVar("_Parsed")


def validate(adapter: TypeAdapter[_Parsed], data: Any, *where: str) -> _Parsed:
    """Turns pydantic's report into one line that gives the path to each fault."""
    try:
        return adapter.validate_python(data)
    except ValidationError as error:
        faults = []
        for each in error.errors()[:5]:
            parts = (f"[{p}]" if isinstance(p, int) else f".{p}" for p in (*where, *each["loc"]))
            message = each["msg"].removeprefix("Value error, ")
            if each["type"] == "extra_forbidden":
                keys = [key for spec in _Strict.__subclasses__() for key in spec.model_fields]
                message = f"unknown key{suggestion(str(each['loc'][-1]), keys)}"
            elif each["type"] != "missing":
                message += f", got {repr(each['input'])[:60]}"
            faults.append(f"{''.join(parts).lstrip('.') or 'the file'}: {message}")
        raise ModelError("; ".join(faults)) from None


def op_class(name: str) -> type[Op]:
    found = REGISTRY.get(name) or next(
        (op for n, op in REGISTRY.items() if n.lower() == name.lower()), None
    )
    if found is None:
        raise UnsupportedError(f"unknown op {name!r}{suggestion(name, REGISTRY)}")
    return found


def listed(name: str) -> tuple[str, bool]:
    """An op's proper name, and whether it can be computed."""
    try:
        name = op_class(name).__name__
    except UnsupportedError:
        return name, False
    return name, name != "Wildcard"


_JSON_TYPES: dict[Any, Any] = {
    int: _Int64,
    tuple[int, ...]: tuple[_Int64, ...],
    Dim: _Dim,
    Dim | None: _Dim | None,
    tuple[Dim, ...]: tuple[_Dim, ...],
}


@cache
def _attributes(name: str) -> dict[str, tuple[Any, TypeAdapter[Any]]]:
    op = REGISTRY[name]
    hints = get_type_hints(op)
    kinds = {field.name: hints[field.name] for field in fields(op) if field.name != "bodies"}
    return {
        name: (kind, TypeAdapter(DType if name == "dtype" else _JSON_TYPES.get(kind, kind)))
        for name, kind in kinds.items()
    }


def _sizes(value: Any, free_dimensions: Collection[str]) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_sizes(each, free_dimensions) for each in value)
    return dims.parse(value, free_dimensions) if isinstance(value, str) else value


def parse_constraint(spec: RequirementSpec, free_dimensions: Collection[str]) -> ShapeConstraint:
    if spec.allowed and spec.least:
        raise ModelError("expected allowed or least, not both")
    condition = _sizes((spec.value, spec.allowed, spec.least), free_dimensions)
    return ShapeConstraint(spec.what, *condition)


def parse_op(
    op: type[Op],
    given: Mapping[str, Any],
    free_dimensions: Collection[str],
    bodies: Sequence[Graph] = (),
) -> Op:
    if bodies and not issubclass(op, ControlOp):
        raise ModelError("it takes no bodies")
    known = _attributes(op.__name__)
    attributes: dict[str, Any] = {"bodies": tuple(bodies)} if bodies else {}
    for name, value in given.items():
        if name not in known:
            hint = suggestion(name, known) or f"; it has {', '.join(known) or 'none'}"
            raise ModelError(f"unknown attribute {name!r}{hint}")
        kind, adapter = known[name]
        if isinstance(value, str):
            choices = [choice for choice in get_args(kind) if isinstance(choice, str)]
            value = next((choice for choice in choices if choice.lower() == value.lower()), value)
        value = validate(adapter, value, "attrs", name)
        attributes[name] = _sizes(value, free_dimensions) if kind in _JSON_TYPES else value
    if missing := [f.name for f in fields(op) if f.default is MISSING and f.name not in attributes]:
        raise ModelError(f"missing attribute {', '.join(map(repr, missing))}")
    return op(**attributes)


def _to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_to_json, value))
    if isinstance(value, Expr):
        return str(dims.quoted(value))
    # JSON has no number for infinity, and pydantic reads one from a string.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def op_attributes(op: Op) -> dict[str, Any]:
    """The attributes that differ from their defaults, as JSON."""
    given = {field: getattr(op, field.name) for field in fields(op) if field.name != "bodies"}
    return {field.name: _to_json(value) for field, value in given.items() if value != field.default}


def constraint_entry(constraint: ShapeConstraint, tensor: str) -> dict[str, Any]:
    entry = {"tensor": tensor, **constraint._asdict()}
    del entry["least" if constraint.allowed else "allowed"]
    return {key: _to_json(value) for key, value in entry.items()}
