"""The plain infer route: tensors by name, as nested lists or as NumPy files."""

from dataclasses import dataclass

from primserve.api.access import Headers
from primserve.api.codecs.replies import Reply, json_text
from primserve.ledger import Charge
from primserve.serving.errors import RequestError
from primserve.serving.scheduler import Request
from primserve.serving.served import ServedModel, Tensors
from primserve.serving.settings import Settings
from primserve.tensors import numpy_files
from primserve.tensors.inputs import read_inputs

JSON, NPY, NPZ = "application/json", "application/x-npy", "application/x-npz"


@dataclass(slots=True)
class PlainRequest(Request):
    reply_type: str = JSON


def decode(
    served: ServedModel, body: bytes, headers: Headers, settings: Settings, charge: Charge
) -> PlainRequest:
    accepted = headers.get("accept", "")
    reply_type = NPZ if NPZ in accepted else NPY if NPY in accepted else JSON
    if reply_type == NPY and (count := len(served.outputs)) != 1:
        raise RequestError(406, f"a .npy file holds one array, not {count}; accept {NPZ}")
    inputs = read_inputs(
        served.all_inputs, body, charge, settings.max_json_depth, settings.max_body_size
    )
    return PlainRequest(inputs, reply_type=reply_type)


def encode(served: ServedModel, request: PlainRequest, outputs: Tensors, charge: Charge) -> Reply:
    if request.reply_type == JSON:
        limit = served.settings.max_request_memory
        body = json_text({"outputs": outputs}, outputs.values(), limit, charge)
    else:
        charge.resize(sum(map(numpy_files.memory_to_write, outputs.values())))
        is_npz = request.reply_type == NPZ
        body = (
            numpy_files.write_npz(outputs) if is_npz else numpy_files.write_npy(*outputs.values())
        )
        charge.resize(len(body))
    return Reply([body], [(b"content-type", request.reply_type.encode())])
