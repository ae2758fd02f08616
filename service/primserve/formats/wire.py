"""Protobuf's wire format, for the large fields that its own parser and writer would copy."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_LONGEST_VARINT = 10


class Field(NamedTuple):
    """Where a field lies. Only a delimited one holds bytes, text, a message or a packed list."""

    number: int
    is_delimited: bool
    start: int
    payload: int
    end: int


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError


def fields(peek: Callable[[int, int], bytes], start: int, end: int) -> Iterator[Field]:
    """Walks a message without reading its contents. `peek` takes a position and a length."""
    while start < end:
        head = peek(start, 2 * _LONGEST_VARINT)
        tag, used = _varint(head, 0)
        wire_type = tag & 7
        if wire_type == _DELIMITED:
            length, used = _varint(head, used)
        elif wire_type == _VARINT:
            length, used = 0, _varint(head, used)[1]
        elif wire_type in _FIXED_SIZES:
            length = _FIXED_SIZES[wire_type]
        else:
            raise DecodeError
        payload = start + used
        if not 8 <= tag < 2**32 or payload + length > end:
            raise DecodeError
        yield Field(tag >> 3, wire_type == _DELIMITED, start, payload, payload + length)
        start = payload + length


def field_head(number: int, length: int) -> bytes:
    """The bytes that precede the contents of a delimited field."""
    head = bytearray()
    for value in (number << 3 | _DELIMITED, length):
        while value >= 0x80:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return bytes(head)
