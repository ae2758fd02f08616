"""A model's inputs, from JSON or a NumPy file. Each is converted once, to the model's type."""

import math
import struct
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from primserve.errors import InputError
from primserve.formats.json_text import parse_json
from primserve.formats.values import to_array
from primserve.ledger import Charge, string_bytes
from primserve.native import DTYPES, Array
from primserve.runtime import OptionalInfo, TensorInfo
from primserve.runtime.inputs import check_names
from primserve.runtime.model import ANY_RANK
from primserve.tensors import numpy_files
from primserve.tensors.json_reader import read_object
from primserve.tensors.json_spans import ArraySpan

# Checking that a conversion lost nothing takes up to three masks, of a byte for each value.
_MASKS = 3

_STRUCT_CODES = {"f32": "f", "s64": "q", "s32": "i"}


def _packed(values: list[Any], dtype: str) -> Array:
    """On a short list, `struct` checks types and ranges several times as fast as NumPy."""
    shape = [len(values)]
    while values and type(values[0]) is list:
        shape.append(size := len(values[0]))
        if len(values) == 1:
            values = values[0]
        elif set(map(list.__len__, values)) == {size}:
            values = [*chain.from_iterable(values)]
        else:
            raise TypeError
    data = struct.pack(f"<{len(values)}{_STRUCT_CODES[dtype]}", *values)
    return np.ndarray(shape, DTYPES[dtype], data)


def as_input(value: Any, dtype: str, charge: Charge) -> Array:
    """`charge` grows by any large array that has to be made."""
    if type(value) is list and dtype in _STRUCT_CODES:
        try:
            return _packed(value, dtype)
        except (struct.error, TypeError, ValueError, OverflowError):
            pass  # `to_array` reads "NaN" and 1.0 for 1, or says what is wrong
    elif isinstance(value, ArraySpan):
        return value.to_array(dtype)
    elif type(value) is np.ndarray:
        if value.size and (value.dtype.kind in "USO") != (dtype == "string"):
            found = "numbers" if dtype == "string" else "text"
            raise InputError(f"expected {dtype} values, got {found}")
        if value.dtype.kind in "US":  # bytes become objects first, and then strings
            charge.grow(value.nbytes + string_bytes(2 * value.size, value.nbytes))
        elif value.dtype != DTYPES[dtype]:
            charge.grow(value.size * (DTYPES[dtype].itemsize + _MASKS))
        elif not (value.flags.c_contiguous and value.flags.aligned):
            charge.grow(value.nbytes)
    return to_array(value, dtype, InputError)


def _required(expected: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    return {name: info for name, info in expected.items() if not isinstance(info, OptionalInfo)}


def model_inputs(
    expected: Mapping[str, TensorInfo],
    given: Mapping[str, Any],
    charge: Charge,
    convert: Callable[[Any, str, Charge], Array] = as_input,
) -> dict[str, Array]:
    """In the model's order."""
    if given.keys() != expected.keys():
        check_names(given, _required(expected), expected)
        expected = {name: info for name, info in expected.items() if name in given}
    arrays = {}
    for name, info in expected.items():
        try:
            arrays[name] = convert(given[name], info.dtype, charge)
        except InputError as error:
            raise InputError(f"input {name!r}: {error}") from None
    return arrays


def _json_inputs(
    expected: Mapping[str, TensorInfo], document: object, charge: Charge
) -> dict[str, Array]:
    given = document.get("inputs") if isinstance(document, dict) else None
    if not isinstance(given, dict):
        names = ", ".join(f'"{name}": [...]' for name in _required(expected))
        raise InputError(f'expected {{"inputs": {{{names}}}}}')
    inputs = model_inputs(expected, given, charge)
    for name, array in inputs.items():
        # Nested lists end at an empty axis, so the axes after it are the model's to give.
        if not array.size and (rest := expected[name].shape[array.ndim :]) and ANY_RANK not in rest:
            inputs[name] = array.reshape(*array.shape, *(d if type(d) is int else 0 for d in rest))
    return inputs


def read_inputs(
    expected: Mapping[str, TensorInfo],
    data: bytes,
    charge: Charge,
    max_depth: int | None = None,
    max_unpacked_size: float = math.inf,
) -> dict[str, Array]:
    """The data says what it is, whatever its Content-Type or its file's name does.

    With no `max_depth` it is the user's own file, and none of a request's limits apply.
    """
    if data.startswith(numpy_files.NPY_MAGIC):
        if (count := len(expected := _required(expected))) != 1:
            raise InputError(f"a .npy file holds one array, but the model has {count} inputs")
        return model_inputs(expected, dict.fromkeys(expected, numpy_files.read_npy(data)), charge)
    if data.startswith(numpy_files.NPZ_MAGIC):
        arrays = numpy_files.read_npz(data, charge, max_unpacked_size)
        return model_inputs(expected, arrays, charge)
    document = read_object(data, max_depth, charge) if max_depth else parse_json(data, InputError)
    return _json_inputs(expected, document, charge)
