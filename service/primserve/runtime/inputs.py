"""Checks a caller's inputs against a model's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from primserve.errors import InputError, suggestion
from primserve.formats.values import to_array
from primserve.graph.op import TensorType
from primserve.native import Array


def check_names(given: Collection[str], expected: Collection[str]) -> None:
    for name in given:
        if name not in expected:
            hint = suggestion(str(name), expected) or f"; its inputs are {', '.join(expected)}"
            raise InputError(f"the model has no input {name!r}{hint}")
    if missing := [repr(name) for name in expected if name not in given]:
        raise InputError(f"missing input{'s' * (len(missing) > 1)} {', '.join(missing)}")


def input_arrays(given: Mapping[str, Any], dtypes: Mapping[str, str]) -> dict[str, Array]:
    """In the model's order and types."""
    if not isinstance(given, Mapping):
        raise InputError(
            f"expected a dict of the inputs {list(dtypes)}, got {type(given).__name__}"
        )
    if given.keys() != dtypes.keys():
        check_names(given, dtypes)
    arrays = {}
    for name, dtype in dtypes.items():
        try:
            arrays[name] = to_array(given[name], dtype, InputError)
        except InputError as error:
            raise InputError(f"input {name!r}: {error}") from None
    return arrays


def free_sizes(
    inputs: Mapping[str, TensorType], shapes: Sequence[tuple[int, ...]]
) -> dict[str, int]:
    """The value of each free dimension."""
    sizes: dict[str, int] = {}
    set_by: dict[str, str] = {}
    for (name, (_, expected)), shape in zip(inputs.items(), shapes, strict=True):
        problem = f"input {name!r}: expected shape {list(expected)}, got {list(shape)}"
        if len(shape) != len(expected):
            raise InputError(problem)
        for dim, size in zip(expected, shape, strict=True):
            if isinstance(dim, int):
                if dim != size:
                    raise InputError(problem)
                continue
            source = set_by.setdefault(dim.text, name)
            if sizes.setdefault(dim.text, size) != size:
                raise InputError(f"{problem}, but {source!r} has {dim} = {sizes[dim.text]}")
    return sizes
