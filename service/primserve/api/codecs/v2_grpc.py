"""Inference in the Open Inference Protocol over gRPC."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from primserve.api.codecs import v2
from primserve.errors import InputError
from primserve.ledger import Charge, string_bytes
from primserve.native import Array
from primserve.serving.served import ServedModel, Tensors

_CONTENTS = {
    "bool_contents": np.bool_,
    "int_contents": np.int32,
    "int64_contents": np.int64,
    "uint_contents": np.uint32,
    "uint64_contents": np.uint64,
    "fp32_contents": np.float32,
    "fp64_contents": np.float64,
}

# protobuf gives typed contents as Python numbers, of which this many take a few milliseconds.
_STEP = 32 * 1024


def parameters(message: Any) -> dict[str, Any]:
    given = message.parameters.items()
    return {key: value for key, choice in given for _, value in choice.ListFields()}


def _typed(values: Any, dtype: Any, charge: Charge) -> Array:
    charge.grow(len(values) * np.dtype(dtype).itemsize)
    array = np.empty(len(values), dtype)
    for start in range(0, len(values), _STEP):
        array[start : start + _STEP] = values[start : start + _STEP]
    return array


def _data(tensor: Any, raw: memoryview | None, charge: Charge) -> Any:
    typed = tensor.contents.ListFields()
    if len(typed) + (raw is not None) > 1:
        raise InputError(f"input {tensor.name!r} has more than one kind of contents")
    if not typed:
        return np.empty(0) if raw is None else raw
    ((field, values),) = typed
    if field.name in _CONTENTS:
        return _typed(values, _CONTENTS[field.name], charge)
    size = sum(map(len, values))
    charge.grow(size + string_bytes(2 * len(values), size))
    return _typed(values, object, charge)


def decode(
    served: ServedModel, message: Any, tensors: Sequence[memoryview], charge: Charge
) -> v2.V2Request:
    if max(len(message.inputs), len(message.outputs)) > v2.MOST_TENSORS:
        raise InputError(f"the request lists more than {v2.MOST_TENSORS} tensors")
    raw: Sequence[memoryview | None] = tensors or [None] * len(message.inputs)
    if len(raw) != len(message.inputs):
        raise InputError(f"expected {len(message.inputs)} raw_input_contents, got {len(raw)}")
    inputs = [
        {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": tensor.shape[: v2.MOST_AXES + 1],
            "parameters": parameters(tensor),
            "data": _data(tensor, content, charge),
        }
        for tensor, content in zip(message.inputs, raw, strict=True)
    ]
    outputs = [{"name": each.name, "parameters": parameters(each)} for each in message.outputs]
    document = {"id": message.id, "parameters": parameters(message)}
    return v2.decode(served, v2.parse(document | {"inputs": inputs, "outputs": outputs}), charge)


def encode(
    served: ServedModel, request: v2.V2Request, outputs: Tensors, charge: Charge
) -> tuple[dict[str, Any], list[memoryview]]:
    """The reply's fields, and its tensors. They are raw, since tritonclient reads nothing else."""
    fields, arrays = v2.reply(served, request, outputs, charge)
    return fields, [v2.as_bytes(array, charge) for array in arrays]
