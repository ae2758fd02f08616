"""What every codec does with the tensors that it has found."""

from collections.abc import Mapping
from typing import Any

from primserve.errors import InputError
from primserve.formats.values import to_array
from primserve.runtime.inputs import check_names
from primserve.server.served import ServedModel, Tensors


def model_inputs(served: ServedModel, given: Mapping[str, Any]) -> Tensors:
    """Arrays of the model's types, in the model's order."""
    if given.keys() != served.inputs.keys():
        check_names(given, served.inputs)
    arrays = {}
    for name, info in served.inputs.items():
        try:
            arrays[name] = to_array(given[name], info.dtype, InputError)
        except InputError as error:
            raise InputError(f"input {name!r}: {error}") from None
    return arrays
