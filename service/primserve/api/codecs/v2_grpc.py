"""Inference in the Open Inference Protocol over gRPC."""

from typing import Any

import numpy as np

from primserve.api.codecs import v2
from primserve.errors import InputError
from primserve.serving.served import ServedModel, Tensors


def parameters(message: Any) -> dict[str, Any]:
    return {pair.key: value for pair in message.parameters for _, value in pair.value.ListFields()}


def _data(tensor: Any, raw: bytes | None) -> Any:
    typed = [values for _, values in tensor.contents.ListFields()]
    if len(typed) + (raw is not None) > 1:
        raise InputError(f"input {tensor.name!r} has more than one kind of contents")
    return np.array(typed[0] if typed else []) if raw is None else memoryview(raw)


def decode(served: ServedModel, message: Any) -> v2.V2Request:
    raw = list(message.raw_input_contents) or [None] * len(message.inputs)
    if len(raw) != len(message.inputs):
        raise InputError(f"expected {len(message.inputs)} raw_input_contents, got {len(raw)}")
    inputs = [
        {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": list(tensor.shape),
            "parameters": parameters(tensor),
            "data": _data(tensor, content),
        }
        for tensor, content in zip(message.inputs, raw, strict=True)
    ]
    outputs = [{"name": each.name, "parameters": parameters(each)} for each in message.outputs]
    document = {"id": message.id, "parameters": parameters(message)}
    return v2.decode(served, v2.parse(document | {"inputs": inputs, "outputs": outputs}))


def encode(served: ServedModel, request: v2.V2Request, outputs: Tensors) -> dict[str, Any]:
    """Always raw, since tritonclient reads nothing else."""
    fields, arrays = v2.reply(served, request, outputs)
    return fields | {"raw_output_contents": list(map(v2.to_bytes, arrays))}
