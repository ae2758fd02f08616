"""Reads the header of a GGUF file: its metadata, and where each tensor lies."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from primserve.errors import ModelError, UnsupportedError
from primserve.formats import snapshot
from primserve.formats.files import OpenFile
from primserve.graph.graph import blame

# The `struct` code of each type of value that has a fixed size.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9

# The largest vocabularies and their merges make headers of about 12 MB, with 800,000 strings.
_LONGEST_HEADER, _MOST_STRINGS, _MOST_ENTRIES = 2**27, 2**22, 2**16
_MOST_AXES = 4


@dataclass(frozen=True)
class StoredList:
    """A list in the metadata. It may be as long as a vocabulary, so it stays in its file."""

    kind: int
    count: int
    start: int
    length: int

    def __repr__(self) -> str:
        return f"a list of {self.count}"

    def read(self, path: Path) -> list[Any]:
        data = OpenFile(path).read(self.start, self.length)
        if self.kind != _STRING:
            return list(data.view(np.dtype(f"<{_NUMBERS[self.kind]}")).tolist())
        return [*_strings(data.tobytes())]


def _strings(data: bytes) -> Iterator[str]:
    end = 0
    while end < len(data):
        start = end + 8
        end = start + int.from_bytes(data[end:start], "little")
        yield data[start:end].decode()


class TensorEntry(NamedTuple):
    shape: tuple[int, ...]  # outermost first, which is the reverse of the file's order
    type_id: int
    offset: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    data_start: int


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self._strings, self.position = file, size, 0, 0

    def take(self, length: int) -> bytes:
        self.position += length
        if self.position > self._size:
            raise ModelError("the file is cut off within its header")
        if self.position > _LONGEST_HEADER:
            raise ModelError(f"expected a header of at most {_LONGEST_HEADER} bytes")
        return self._file.read(length).ljust(length, b"\0")

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := int(self.number(code))) > most:
            raise ModelError(f"expected at most {most} {what}, got {count}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode()

    def value(self) -> Any:
        if (kind := self.number("I")) in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind not in (_STRING, _ARRAY):
            raise ModelError(f"there is no type of value numbered {kind}")
        return self.string() if kind == _STRING else self._list()

    def _list(self) -> StoredList:
        kind, start = self.number("I"), self.position + 8
        if kind in _NUMBERS:
            count = self.count("numbers", _MOST_STRINGS)
            self.take(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        elif kind == _STRING:
            self._strings += (count := self.count("more strings", _MOST_STRINGS - self._strings))
            for _ in range(count):
                self.take(int.from_bytes(self.take(8), "little"))
        else:
            raise UnsupportedError(f"a list of values of type {kind} is not supported")
        return StoredList(kind, count, start, self.position - start)

    def tensor(self) -> TensorEntry:
        shape = [self.number("Q") for _ in range(self.count("axes", _MOST_AXES, "I"))]
        return TensorEntry(tuple(reversed(shape)), self.number("I"), self.number("Q"))

    def table(self, count: int, read: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in range(count):
            name = self.string()
            with blame(f"{name!r:.200}"):
                if name in found:
                    raise ModelError("it appears twice")
                found[name] = read()
        return found


def _parse(reader: _Reader) -> Header:
    if (magic := reader.take(4)) != b"GGUF":
        hint = "; it is a Git LFS pointer, so run `git lfs pull`" * (magic == b"vers")
        raise ModelError(f"it is not a GGUF file{hint}")
    if (version := reader.number("I")) not in (2, 3):
        what = "big-endian GGUF" if version and version % 2**16 == 0 else f"GGUF version {version}"
        raise UnsupportedError(f"{what} is not supported")
    counts = reader.count("tensors", _MOST_ENTRIES), reader.count("keys", _MOST_ENTRIES)
    metadata = reader.table(counts[1], reader.value)
    tensors = reader.table(counts[0], reader.tensor)
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0 or alignment & (alignment - 1):
        raise ModelError(f"general.alignment must be a power of two, not {alignment!r:.200}")
    return Header(metadata, tensors, reader.position + -reader.position % alignment)


# One load asks a dozen times, and walking a vocabulary takes a tenth of a second.
@lru_cache(maxsize=1)
def _read(path: Path, stamp: snapshot.Stamp) -> Header:
    try:
        with path.open("rb") as file:
            return _parse(_Reader(file, stamp.size))
    except UnicodeDecodeError:
        raise ModelError("a string in the header is not valid UTF-8") from None


def read_header(path: Path) -> Header:
    snapshot.note(path)
    stamp = snapshot.Stamp.of(path.stat())
    if not path.is_file():
        raise ModelError("expected a regular file")
    return _read(path.absolute(), stamp)
