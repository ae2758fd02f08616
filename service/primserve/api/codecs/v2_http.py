"""Inference in the Open Inference Protocol over HTTP: JSON, then any binary tensors."""

import math
from typing import Any

from primserve.api.access import Headers
from primserve.api.codecs import v2
from primserve.api.codecs.replies import Reply, json_text
from primserve.errors import InputError
from primserve.ledger import Charge
from primserve.native import DTYPES, SMALL_TYPES
from primserve.serving.served import ServedModel, Tensors
from primserve.serving.settings import Settings
from primserve.serving.signature import DATATYPES
from primserve.tensors.json_reader import read_object

_JSON_LENGTH = "Inference-Header-Content-Length"


def _json_length(body: bytes, headers: Headers) -> int:
    text = headers.get(_JSON_LENGTH.lower())
    if text is None:
        return len(body)
    if not text.isdecimal() or len(text) > 18 or int(text) > len(body):
        raise InputError(f"expected an {_JSON_LENGTH} from 0 to {len(body)}, got {text!r}")
    return int(text)


def _describe_bare_tensor(served: ServedModel, size: int) -> dict[str, Any]:
    """The JSON that a body without any stands for: the model's one input, as a batch of one."""
    if len(served.inputs) != 1:
        raise InputError(
            f"a body without JSON is one input, but the model has {len(served.inputs)}"
        )
    (info,) = served.inputs.values()
    if info.dtype == "string":
        raise InputError(f"a body without JSON holds numbers, but {info.name!r} takes strings")
    shape = [1, *info.shape[1:]] if served.has_batch_axis else list(info.shape)
    fixed = [dim for dim in shape if isinstance(dim, int)]
    if len(shape) - len(fixed) > 1:
        raise InputError(f"a body without JSON can set only one free dimension of {shape}")
    free = size // max(
        math.prod(fixed) * DTYPES[SMALL_TYPES.get(info.dtype, info.dtype)].itemsize, 1
    )
    tensor = {
        "name": info.name,
        "datatype": DATATYPES[info.dtype],
        "shape": [dim if isinstance(dim, int) else free for dim in shape],
        "parameters": {"binary_data_size": size},
    }
    return {"inputs": [tensor], "parameters": {"binary_data_output": True}}


def decode(
    served: ServedModel, body: bytes, headers: Headers, settings: Settings, charge: Charge
) -> v2.V2Request:
    start = _json_length(body, headers)
    if body and not start:
        message = v2.parse(_describe_bare_tensor(served, len(body)))
    else:
        charge.grow(start if start < len(body) else 0)  # for the slice
        message = v2.parse(read_object(body[:start], settings.max_json_depth, charge))
    end = start
    for tensor in message.inputs:
        if (size := tensor.parameters.binary_data_size) is not None:
            if tensor.data is not None:
                raise InputError(f"input {tensor.name!r} has both `data` and `binary_data_size`")
            tensor.data = memoryview(body)[end : end + size]
            end += size
    if end != len(body):
        raise InputError(
            f"expected {end - start} bytes of tensors after the JSON, got {len(body) - start}"
        )
    return v2.decode(served, message, charge)


def encode(served: ServedModel, request: v2.V2Request, outputs: Tensors, charge: Charge) -> Reply:
    document, arrays = v2.reply(served, request, outputs, charge)
    binary, in_json = [], []
    for output, array in zip(document["outputs"], arrays, strict=True):
        wish = request.outputs[output["name"]].binary_data if request.outputs else None
        if request.binary_outputs if wish is None else wish:
            binary.append(v2.as_bytes(array, charge))
            output["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            output["data"] = array.ravel()
            in_json.append(output["data"])
    text = json_text(document, in_json, served.settings.max_request_memory, charge)
    if not binary:
        return Reply([text], [(b"content-type", b"application/json")])
    length = _JSON_LENGTH.lower().encode(), b"%d" % len(text)
    return Reply([text, *binary], [(b"content-type", b"application/octet-stream"), length])
