"""Writes each part of a multipart body to its file as it arrives."""

from collections.abc import Callable
from typing import BinaryIO

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from primserve.errors import ModelError

# A model may keep each of its tensors in a file, but none has this many.
_MOST_PARTS = 10_000
_LONGEST_HEAD = 16 * 1024


def _malformed(cause: object) -> ModelError:
    return ModelError(f"the multipart body is malformed: {cause}")


class PartWriter:
    """`create` opens the file for a part, given its field's name and its file name."""

    def __init__(self, content_type: str, create: Callable[[str, str], BinaryIO]) -> None:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise _malformed("its Content-Type names no boundary")
        self._create, self._parts, self._has_ended = create, 0, False
        self._head = bytearray()
        self._file: BinaryIO | None = None
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_begin": lambda: self._add_to_head(b"\n", 0, 1),
                    "on_header_field": self._add_to_head,
                    "on_header_value": self._add_to_head,
                    "on_headers_finished": self._open,
                    "on_part_data": self._write,
                    "on_part_end": self.close,
                    "on_end": self._end,
                },
            )
        except ValueError as error:
            raise _malformed(error) from None

    def write(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except ValueError as error:
            raise _malformed(error) from None

    def check_complete(self) -> None:
        if not self._has_ended:
            raise _malformed("it is cut off")

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _add_to_head(self, data: bytes, start: int, end: int) -> None:
        self._head += data[start:end]
        if len(self._head) > _LONGEST_HEAD:
            raise _malformed(f"a part has more than {_LONGEST_HEAD} bytes of headers")

    def _open(self) -> None:
        if (parts := self._parts + 1) > _MOST_PARTS:
            raise _malformed(f"it has more than {_MOST_PARTS} parts")
        # Each line of the head is a name and its value, with nothing between them.
        lines, name = bytes(self._head).split(b"\n"), b"content-disposition"
        value = next((line[len(name) :] for line in lines if line.lower().startswith(name)), b"")
        options = parse_options_header(value)[1]
        if b"name" not in options:
            raise _malformed("a part has no name")
        field, filename = options[b"name"].decode(), options.get(b"filename", b"").decode()
        self._file, self._parts, self._head = self._create(field, filename), parts, bytearray()

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            self._file.write(data[start:end])

    def _end(self) -> None:
        self._has_ended = True
