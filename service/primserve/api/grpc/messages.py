"""The messages of the .proto files, and what it takes to parse one."""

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
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise DecodeError


def _memory_to_parse(data: bytes, descriptor: Any) -> int:
    """Walks the fields without their contents, since protobuf's parser has no limit of its own."""
    size, fields, text = len(data), 0, 0
    pending = [(0, len(data), descriptor)]
    while pending:
        at, end, descriptor = pending.pop()
        while at < end:
            if (fields := fields + 1) > _MOST_FIELDS:
                raise InputError(f"the message has more than {_MOST_FIELDS} fields")
            tag, at = _varint(data, at)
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
            elif field and field.type == field.TYPE_STRING:
                text += length
            elif field and field.type not in _COPIED_AS_THEY_ARE:
                size += length * _VARINT_GROWTH
            at += length
    if text > _MOST_TEXT:
        raise InputError(f"the message has more than {_MOST_TEXT} bytes of text")
    return size + fields * _FIELD_BYTES + text * _TEXT_GROWTH


def parse(descriptor: Any, data: bytes, charge: Charge) -> Any:
    try:
        if len(data) > _SHORT_MESSAGE:
            charge.grow(_memory_to_parse(data, descriptor))
        return MESSAGES[descriptor.full_name].FromString(data)
    except DecodeError:
        raise InputError("the request is not a valid message for this call") from None


def serialize(descriptor: Any, fields: dict[str, Any]) -> bytes:
    return bytes(MESSAGES[descriptor.full_name](**fields).SerializeToString())
