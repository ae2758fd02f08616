"""The messages of the .proto files, and what it takes to parse one.

Raw tensors go around protobuf, which would copy each several times under the interpreter's lock.
"""

import io
from collections.abc import Sequence
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from primserve.errors import InputError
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

_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise DecodeError


def _survey(data: bytes, descriptor: Any) -> tuple[int, list[tuple[int, int, int]]]:
    """Walks the fields without their contents, since protobuf's parser has no limit of its own.

    Gives the memory that parsing takes, and for each raw tensor where its field and its bytes
    begin, and where they end.
    """
    size, fields, text, tensors = len(data), 0, 0, []
    pending = [(0, len(data), descriptor)]
    while pending:
        at, end, descriptor = pending.pop()
        while at < end:
            if (fields := fields + 1) > _MOST_FIELDS:
                raise InputError(f"the message has more than {_MOST_FIELDS} fields")
            tag, at = _varint(data, start := at)
            if (wire_type := tag & 7) in _FIXED_SIZES:
                at += _FIXED_SIZES[wire_type]
                continue
            if wire_type not in (_VARINT, _DELIMITED):
                raise DecodeError
            length, at = _varint(data, at)
            if wire_type == _VARINT:
                continue
            if at + length > end or tag >= 2**32:
                raise DecodeError
            field = descriptor.fields_by_number.get(tag >> 3)
            if field and field.message_type:
                pending.append((at, at + length, field.message_type))
            elif field and field.name == _RAW_INPUTS:
                tensors.append((start, at, at + length))
                size -= length
            elif field and field.type == field.TYPE_STRING:
                text += length
            elif field and field.type not in _COPIED_AS_THEY_ARE:
                size += length * _VARINT_GROWTH
            at += length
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
        for start, _, end in (*tensors, (len(data), 0, 0)):
            message.MergeFromString(view[done:start])
            done = end
        return message, [view[start:end] for _, start, end in tensors]
    except DecodeError:
        raise InputError("the request is not a valid message for this call") from None


def _field_head(descriptor: Any, name: str, length: int) -> bytes:
    head = bytearray([descriptor.fields_by_name[name].number << 3 | _DELIMITED])
    while length >= 128:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])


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
