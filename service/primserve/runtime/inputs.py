"""Checks a caller's inputs against a model's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from primserve.errors import InputError, suggestion
from primserve.formats.values import to_array
from primserve.graph.dims import Shape
from primserve.graph.host_types import (
    OPTIONAL,
    SEQUENCE,
    UNRANKED,
    VARIES,
    element_of,
    is_plain,
    scalar_type,
)
from primserve.graph.op import TensorType
from primserve.graph.ops.sequence import Items


def check_names(given: Collection[str], expected: Collection[str]) -> None:
    for name in given:
        if name not in expected:
            hint = suggestion(str(name), expected) or f"; its inputs are {', '.join(expected)}"
            raise InputError(f"the model has no input {name!r}{hint}")
    if missing := [repr(name) for name in expected if name not in given]:
        raise InputError(f"missing input{'s' * (len(missing) > 1)} {', '.join(missing)}")


def _value(given: Any, expected: TensorType) -> Any:
    """The shape of a plain tensor is checked along with the others'."""
    dtype = expected.dtype
    if is_plain(dtype):
        return to_array(given, dtype, InputError)
    if dtype.startswith(UNRANKED):
        return to_array(given, scalar_type(dtype), InputError)
    if dtype.startswith(OPTIONAL):
        return None if given is None else _element(given, element_of(OPTIONAL, expected))
    if not dtype.startswith(SEQUENCE) or not isinstance(given, list | tuple):
        raise InputError(f"expected a list for {expected}, got {type(given).__name__}")
    return Items(_element(each, element_of(SEQUENCE, expected)) for each in given)


def _element(given: Any, expected: TensorType) -> Any:
    value, sizes = _value(given, expected), expected.shape
    if is_plain(expected.dtype) and (
        len(sizes) != value.ndim
        or any(size not in (found, VARIES) for size, found in zip(sizes, value.shape, strict=True))
    ):
        raise InputError(f"expected shape {list(sizes)}, got {list(value.shape)}")
    return value


def input_values(given: Mapping[str, Any], types: Mapping[str, TensorType]) -> list[Any]:
    """In the model's order and types."""
    if not isinstance(given, Mapping):
        raise InputError(f"expected a dict of the inputs {list(types)}, got {type(given).__name__}")
    if given.keys() != types.keys():
        check_names(given, types)
    values = []
    for name, expected in types.items():
        try:
            values.append(_value(given[name], expected))
        except InputError as error:
            raise InputError(f"input {name!r}: {error}") from None
    return values


def free_sizes(
    inputs: Mapping[str, TensorType], shapes: Sequence[tuple[int, ...]]
) -> dict[str, int]:
    """The value of each free dimension."""
    sizes: dict[str, int] = {}
    for (name, (dtype, expected)), shape in zip(inputs.items(), shapes, strict=True):
        if shape == expected or not is_plain(dtype):
            continue
        if len(shape) != len(expected):
            raise _wrong_shape(name, expected, shape)
        for dim, size in zip(expected, shape, strict=True):
            if isinstance(dim, int):
                if dim != size:
                    raise _wrong_shape(name, expected, shape)
            elif sizes.setdefault(dim.text, size) != size:
                source = next(other for other, each in inputs.items() if dim in each.shape)
                conflict = f", but {source!r} has {dim} = {sizes[dim.text]}"
                raise _wrong_shape(name, expected, shape, conflict)
    return sizes


def _wrong_shape(name: str, expected: Shape, shape: Shape, reason: str = "") -> InputError:
    return InputError(f"input {name!r}: expected shape {list(expected)}, got {list(shape)}{reason}")
