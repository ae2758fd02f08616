"""What every codec does with the tensors that it has found."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from primserve.errors import InputError
from primserve.formats.values import to_array
from primserve.native import Array
from primserve.runtime import TensorInfo
from primserve.runtime.inputs import check_names

_DOUBLE = np.dtype(np.float64)

# Up to this size, the cost of rounding is in the call and not in the numbers.
_FEW_NUMBERS = 1024


def as_input(value: Any, dtype: str) -> Array:
    """An array of the type, or a few doubles, which the model rounds for a whole batch at once."""
    if dtype != "f32":
        return to_array(value, dtype, InputError)  # from the list, so that integers stay exact
    try:
        array = np.asarray(value)
    except ValueError:
        array = None
    if array is None or array.dtype.kind not in "biuf":
        return to_array(value, dtype, InputError)  # which reads "NaN", or says what is wrong
    if array.dtype is _DOUBLE and array.size <= _FEW_NUMBERS:
        return array
    return to_array(array, dtype, InputError)


def model_inputs(
    expected: Mapping[str, TensorInfo],
    given: Mapping[str, Any],
    convert: Callable[[Any, str], Array] = as_input,
) -> dict[str, Array]:
    """In the model's order."""
    if given.keys() != expected.keys():
        check_names(given, expected)
    arrays = {}
    for name, info in expected.items():
        try:
            arrays[name] = convert(given[name], info.dtype)
        except InputError as error:
            raise InputError(f"input {name!r}: {error}") from None
    return arrays
