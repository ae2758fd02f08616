"""The plain infer route: tensors by name, as nested lists or as NumPy files."""

from collections.abc import Mapping
from dataclasses import dataclass

from primserve.errors import InputError
from primserve.formats.json_text import parse_json
from primserve.runtime import TensorInfo
from primserve.serving.access import Headers
from primserve.serving.errors import RequestError, too_large
from primserve.serving.scheduler import Request
from primserve.serving.served import ServedModel, Tensors
from primserve.serving.settings import Settings
from primserve.tensors import json_tensors, numpy_files
from primserve.tensors.inputs import model_inputs

JSON, NPY, NPZ = "application/json", "application/x-npy", "application/x-npz"

# A body, and the headers that describe it.
Reply = tuple[bytes, list[tuple[bytes, bytes]]]


@dataclass(slots=True)
class PlainRequest(Request):
    reply_type: str = JSON


def _json_inputs(expected: Mapping[str, TensorInfo], document: object) -> Tensors:
    given = document.get("inputs") if isinstance(document, dict) else None
    if not isinstance(given, dict):
        names = ", ".join(f'"{name}": [...]' for name in expected)
        raise InputError(f'expected {{"inputs": {{{names}}}}}')
    inputs = model_inputs(expected, given)
    for name, array in inputs.items():
        # Nested lists end at an empty axis, so the axes after it are the model's to give.
        if not array.size and (rest := expected[name].shape[array.ndim :]):
            inputs[name] = array.reshape(*array.shape, *(d if type(d) is int else 0 for d in rest))
    return inputs


def _npz_inputs(expected: Mapping[str, TensorInfo], body: bytes, limit: int | None) -> Tensors:
    def check_size(size: int) -> None:
        if limit is not None and size > limit:
            raise too_large("the unpacked .npz file", size, limit, "max-body-size")

    return model_inputs(expected, numpy_files.read_npz(body, check_size))


def read_inputs(
    expected: Mapping[str, TensorInfo], body: bytes, limits: Settings | None
) -> Tensors:
    """The body says what it is, whatever its Content-Type or its file's name does."""
    if body.startswith(numpy_files.NPY_MAGIC):
        if (count := len(expected)) != 1:
            raise InputError(f"a .npy file holds one array, but the model has {count} inputs")
        return model_inputs(expected, dict.fromkeys(expected, numpy_files.read_npy(body)))
    if body.startswith(numpy_files.NPZ_MAGIC):
        return _npz_inputs(expected, body, limits.max_body_size if limits else None)
    if not limits:
        return _json_inputs(expected, parse_json(body, InputError))
    return _json_inputs(expected, json_tensors.read_object(body, limits.max_json_depth))


def decode(served: ServedModel, body: bytes, headers: Headers, settings: Settings) -> PlainRequest:
    accepted = headers.get("accept", "")
    reply_type = NPZ if NPZ in accepted else NPY if NPY in accepted else JSON
    if reply_type == NPY and (count := len(served.outputs)) != 1:
        raise RequestError(406, f"a .npy file holds one array, not {count}; accept {NPZ}")
    return PlainRequest(read_inputs(served.inputs, body, settings), reply_type=reply_type)


def encode(served: ServedModel, request: PlainRequest, outputs: Tensors) -> Reply:
    if request.reply_type == NPZ:
        body = numpy_files.write_npz(outputs)
    elif request.reply_type == NPY:
        body = numpy_files.write_npy(*outputs.values())
    else:
        body = json_tensors.write({"outputs": outputs})
    return body, [(b"content-type", request.reply_type.encode())]
