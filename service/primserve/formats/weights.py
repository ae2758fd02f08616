"""Reads a safetensors file.

The safetensors library maps the file, so it would crash the process if the file were truncated.
"""

from collections.abc import Set
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from primserve.errors import ModelError
from primserve.formats.files import OpenFile
from primserve.formats.json_text import parse_json
from primserve.formats.network_schema import validate
from primserve.graph.graph import blame
from primserve.graph.tensor import Tensor

_STORED_TYPES = {
    "F32": "f32",
    "BF16": "bf16",
    "F16": "f16",
    "I64": "s64",
    "I32": "s32",
    "I16": "s16",
    "I8": "s8",
    "U8": "u8",
    "F64": "f64",
    "U64": "u64",
    "U32": "u32",
    "U16": "u16",
    "BOOL": "boolean",
}

# The file begins with the length of its header, which the format limits.
_PREFIX, _LONGEST_HEADER = 8, 100_000_000


class _Entry(BaseModel):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


_HEADER, _ENTRY = TypeAdapter(dict[str, Any]), TypeAdapter(_Entry)


class WeightFile:
    """Reads the header. A tensor's values are read only when they are needed."""

    def __init__(self, path: Path) -> None:
        self._file = file = OpenFile(path)
        length = int.from_bytes(file.peek(0, _PREFIX), "little")
        self._data = _PREFIX + length
        if self._data > file.size or length > _LONGEST_HEADER:
            raise ModelError(f"{path.name} is cut off, or is not a safetensors file")
        with blame(f"{path.name} is not a safetensors file"):
            header = validate(_HEADER, parse_json(file.peek(_PREFIX, length)))
            header.pop("__metadata__", None)
            self._entries = {name: validate(_ENTRY, each, name) for name, each in header.items()}
        self.names = list(self._entries)
        for name in self.names:
            file.check_range(*self._span(name))

    def _span(self, name: str) -> tuple[int, int]:
        begin, end = self._entries[name].data_offsets
        return self._data + begin, end - begin

    def tensor(self, name: str) -> Tensor:
        entry = self._entries[name]
        with blame(f"weight {name!r}"):
            dtype = _STORED_TYPES.get(entry.dtype, entry.dtype)
            return self._file.tensor(dtype, entry.shape, *self._span(name))


def read_weights(path: Path, wanted: Set[str]) -> tuple[dict[str, Tensor], list[str]]:
    """The wanted tensors, and the names of all that the file holds."""
    file = WeightFile(path)
    return {name: file.tensor(name) for name in file.names if name in wanted}, file.names
