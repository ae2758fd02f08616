"""The messages of the .proto files, and what it takes to parse one.

Raw tensors go around protobuf, which would copy each several times under the interpreter's lock.
"""

import io
from collections.abc import Sequence
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from primserve.errors import InputError
from primserve.formats import wire
from primserve.ledger import Charge
from primserve.serving.protos import messages

MESSAGES = messages(__package__, "inference") | messages(__package__, "health")

INFERENCE, HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"

# Each method's descriptor, by its service and its name.
METHODS = {
    (service.full_name, method.name): method
    for file in {message.DESCRIPTOR.file for message in MESSAGES.values()}
    for service in file.services_by_name.values()
    for method in service.methods
}

# A shorter message cannot take much, whatever it holds.
_SHORT_MESSAGE = 32 * 1024

# As for JSON outside its tensors. An empty field takes two bytes to send, and this many to hold.
_MOST_FIELDS, _MOST_TEXT, _FIELD_BYTES = 100_000, 4 * 2**20, 512

# What a byte of packed numbers may add: a varint becomes 8 bytes, in an array that doubles as it
# grows and leaves its old copies behind.
_VARINT_GROWTH = 32
# Text is decoded, checked, and perhaps quoted in a message.
_TEXT_GROWTH = 24

_COPIED_AS_THEY_ARE = (
    FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_FLOAT,
    FieldDescriptor.TYPE_DOUBLE,
)
_RAW_INPUTS, _RAW_OUTPUTS, _STREAM_REPLY = (
    "raw_input_contents",
    "raw_output_contents",
    "infer_response",
)

# Copying this much holds the interpreter's lock for under a millisecond.
_PIECE = 2**20


def _survey(data: bytes, descriptor: Any) -> tuple[int, list[wire.Field]]:
    """Gives the memory that parsing takes, which protobuf does not limit, and the raw tensors."""
    size, fields, text, tensors = len(data), 0, 0, []
    pending = [(0, len(data), descriptor)]
    while pending:
        start, end, descriptor = pending.pop()
        for found in wire.fields(lambda at, most: data[at : at + most], start, end):
            if (fields := fields + 1) > _MOST_FIELDS:
                raise InputError(f"the message has more than {_MOST_FIELDS} fields")
            field = descriptor.fields_by_number.get(found.number)
            if not (field and found.is_delimited):
                continue
            length = found.end - found.payload
            if field.message_type:
                pending.append((found.payload, found.end, field.message_type))
            elif field.name == _RAW_INPUTS:
                tensors.append(found)
                size -= length
            elif field.type == field.TYPE_STRING:
                text += length
            elif field.type not in _COPIED_AS_THEY_ARE:
                size += length * _VARINT_GROWTH
    if text > _MOST_TEXT:
        raise InputError(f"the message has more than {_MOST_TEXT} bytes of text")
    return size + fields * _FIELD_BYTES + text * _TEXT_GROWTH, tensors


def parse(descriptor: Any, data: bytes, charge: Charge) -> tuple[Any, list[memoryview]]:
    """The message, and its raw tensors."""
    kind, view = MESSAGES[descriptor.full_name], memoryview(data)
    try:
        if len(data) <= _SHORT_MESSAGE:
            message = kind.FromString(data)
            return message, [memoryview(each) for each in getattr(message, _RAW_INPUTS, ())]
        size, tensors = _survey(data, descriptor)
        charge.grow(size)
        message, done = kind(), 0
        for tensor in tensors:
            message.MergeFromString(view[done : tensor.start])
            done = tensor.end
        message.MergeFromString(view[done:])
        return message, [view[tensor.payload : tensor.end] for tensor in tensors]
    except DecodeError:
        raise InputError("the request is not a valid message for this call") from None


def _field_head(descriptor: Any, name: str, length: int) -> bytes:
    return wire.field_head(descriptor.fields_by_name[name].number, length)


def serialize(descriptor: Any, fields: dict[str, Any]) -> bytes:
    return bytes(MESSAGES[descriptor.full_name](**fields).SerializeToString())


def serialize_outputs(
    fields: dict[str, Any], tensors: Sequence[memoryview], in_stream: bool
) -> bytes:
    """An `InferResponse`, or a `StreamResponse` around one."""
    outer = MESSAGES["inference.StreamResponse"].DESCRIPTOR
    inner = outer.fields_by_name[_STREAM_REPLY].message_type
    parts: list[bytes | memoryview] = [serialize(inner, fields)]
    for tensor in tensors:
        parts.append(_field_head(inner, _RAW_OUTPUTS, len(tensor)))
        parts += (tensor[start : start + _PIECE] for start in range(0, len(tensor), _PIECE))
    if in_stream:
        parts.insert(0, _field_head(outer, _STREAM_REPLY, sum(map(len, parts))))
    result = io.BytesIO()
    for part in parts:
        result.write(part)
    return result.getvalue()
