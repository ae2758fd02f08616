"""Checks a caller's inputs against a model's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from primserve.errors import InputError, suggestion
from primserve.formats.values import to_array
from primserve.graph.dims import Shape
from primserve.graph.graph import Graph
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
from primserve.native import DTYPES, Array
from primserve.runtime.plan import Shapes

# The shapes whose sizes are remembered. This covers the lengths that a text model is likely to see.
_REMEMBERED_SHAPES = 256


def check_names(
    given: Collection[str], expected: Collection[str], optional: Collection[str] = ()
) -> None:
    for name in given:
        if name not in expected and name not in optional:
            known = dict.fromkeys([*expected, *optional])
            hint = suggestion(str(name), known) or f"; its inputs are {', '.join(known)}"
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


def _free_sizes(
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


def written_inputs(graph: Graph) -> list[str]:
    """The inputs that a run changes in place, such as a KV cache."""
    written = {
        tensor.inputs[index]
        for tensor in graph.tensors()
        for index in getattr(tensor.op, "written_inputs", ())
    }
    return [each.name for each in graph.inputs if each in written]


def _check_writable(name: str, given: Any, taken: Array) -> None:
    """A converted copy would receive what the caller expects to find in its own array."""
    if not (taken.flags.writeable and (taken is given or np.may_share_memory(given, taken))):
        expected = f"a writable, contiguous array of {taken.dtype}"
        raise InputError(f"input {name!r} is written in place, so it must be {expected}")


class Intake:
    """Turns what a caller gives into the values of a graph's inputs and of its free dimensions."""

    def __init__(self, graph: Graph) -> None:
        self._types = {each.name: TensorType(each.dtype, each.shape) for each in graph.inputs}
        self._defaults = graph.defaults
        self.required = {n: each for n, each in self._types.items() if n not in self._defaults}
        self.optional = {name: self._types[name] for name in self._defaults}
        # The NumPy type in which an array needs no look at its values, if there is one.
        self._ready = [
            (name, DTYPES.get(each.dtype) if each.dtype != "string" else None)
            for name, each in self._types.items()
        ]
        self._sizes: dict[Shapes, dict[str, int]] = {}
        self._written = [(name, [*self._types].index(name)) for name in written_inputs(graph)]

    def take(self, given: Mapping[str, Any]) -> tuple[list[Any], dict[str, int]]:
        """The values in the graph's order and types, and a new dict of the sizes."""
        if type(given) is not dict and not isinstance(given, Mapping):
            expected = f"a dict of the inputs {list(self.required)}"
            raise InputError(f"expected {expected}, got {type(given).__name__}")
        if given.keys() != self._types.keys():
            check_names(given, self.required, self.optional)
            given = {**self._defaults, **given}
        values, shapes = [], []
        for name, dtype in self._ready:
            value = given[name]
            # A small model's whole run takes microseconds, so the usual case comes first.
            is_array = type(value) is np.ndarray and value.dtype is dtype
            if not (is_array and (flags := value.flags).c_contiguous and flags.aligned):
                try:
                    value = _value(value, self._types[name])
                except InputError as error:
                    raise InputError(f"input {name!r}: {error}") from None
            values.append(value)
            shapes.append(getattr(value, "shape", ()))
        for name, index in self._written:
            _check_writable(name, given[name], values[index])
        key = tuple(shapes)
        if (sizes := self._sizes.get(key)) is None:
            if len(self._sizes) >= _REMEMBERED_SHAPES:
                self._sizes = {}
            sizes = self._sizes[key] = _free_sizes(self._types, key)
        return values, sizes.copy()

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        """Of the required inputs' shapes in order, and then perhaps of all the optional ones'."""
        if (sizes := self._sizes.get(shapes)) is not None and not self.optional:
            return sizes
        return self.sizes_by_name(dict(zip([*self.required, *self.optional], shapes, strict=False)))

    def sizes_by_name(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        check_names(shapes, self.required, self.optional)
        shapes = {name: each.shape for name, each in self._defaults.items()} | dict(shapes)
        return _free_sizes(self._types, [tuple(shapes[name]) for name in self._types])
