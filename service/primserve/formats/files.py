"""The files that a model refers to."""

import math
import os
import weakref
from pathlib import Path, PurePosixPath

import numpy as np

from primserve.errors import ModelError
from primserve.graph.checks import Checks
from primserve.graph.tensor import Tensor, check_shape, deferred_constant, numpy_type
from primserve.native import Array


def beside(model: Path, name: str) -> Path:
    """A file that a model names. The name cannot leave the model's folder, though a link may."""
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or "\0" in name:
        raise ModelError(f"file {name!r} lies outside the model's folder")
    path = model.parent / relative
    if not path.is_file():
        raise ModelError(f"file {name!r} is missing")
    return path


class OpenFile:
    """Stays open until its last reader is gone.

    Unlike a mapping, it costs no resident memory, and cannot crash us if the file is cut short.
    """

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def check_range(self, start: int, length: int) -> None:
        if start < 0 or length < 0 or start + length > self.size:
            raise ModelError(
                f"{self.name} is cut off: it has {self.size} bytes, not {start + length}"
            )

    def peek(self, start: int, most: int) -> bytes:
        return os.pread(self._descriptor, most, start)

    def read(self, start: int, length: int) -> Array:
        self.check_range(start, length)
        data, done = np.empty(length, np.uint8), 0
        while done < length:
            count = os.preadv(self._descriptor, [data[done:].data], start + done)
            if count == 0:
                raise ModelError(f"{self.name} was cut off while it was being read")
            done += count
        return data

    def tensor(self, dtype: str, shape: tuple[int, ...], start: int, length: int) -> Tensor:
        """A constant that lies here in row-major order, and is read when it is needed."""
        stored = numpy_type(dtype)
        check_shape(Checks(), shape)
        if length != (size := math.prod(shape) * stored.itemsize):
            raise ModelError(f"expected {size} bytes for shape {list(shape)}, got {length}")
        self.check_range(start, length)
        return deferred_constant(
            dtype, shape, lambda: np.ndarray(shape, stored, self.read(start, length))
        )
