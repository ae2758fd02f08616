"""Inference in the Open Inference Protocol over gRPC."""

from typing import Any

import numpy as np

from primserve.api.codecs import v2
from primserve.errors import InputError
from primserve.ledger import Charge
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

# A reply's tensors are copied into the message, by its encoder, and into the result.
_COPIES = 3


def parameters(message: Any) -> dict[str, Any]:
    given = message.parameters.items()
    return {key: value for key, choice in given for _, value in choice.ListFields()}


def _typed(values: Any, dtype: Any, charge: Charge) -> Array:
    charge.grow(len(values) * np.dtype(dtype).itemsize)
    array = np.empty(len(values), dtype)
    for start in range(0, len(values), _STEP):
        array[start : start + _STEP] = values[start : start + _STEP]
    return array


def _data(tensor: Any, raw: bytes | None, charge: Charge) -> Any:
    typed = tensor.contents.ListFields()
    if len(typed) + (raw is not None) > 1:
        raise InputError(f"input {tensor.name!r} has more than one kind of contents")
    if not typed:
        return np.empty(0) if raw is None else memoryview(raw)
    ((field, values),) = typed
    if field.name not in _CONTENTS:
        raise InputError(f"input {tensor.name!r}: expected numbers, got {field.name}")
    return _typed(values, _CONTENTS[field.name], charge)


def decode(served: ServedModel, message: Any, charge: Charge) -> v2.V2Request:
    if max(len(message.inputs), len(message.outputs)) > v2.MOST_TENSORS:
        raise InputError(f"the request lists more than {v2.MOST_TENSORS} tensors")
    raw = list(message.raw_input_contents) or [None] * len(message.inputs)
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
) -> dict[str, Any]:
    """Always raw, since tritonclient reads nothing else. Charges for serializing the result."""
    fields, arrays = v2.reply(served, request, outputs, charge)
    contents = [v2.as_bytes(array, charge) for array in arrays]
    charge.grow(_COPIES * sum(map(len, contents)))
    return fields | {"raw_output_contents": map(bytes, contents)}
