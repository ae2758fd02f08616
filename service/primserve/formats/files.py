"""The files that a model refers to."""

import math
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

import numpy as np

from primserve.errors import ModelError
from primserve.formats import snapshot
from primserve.graph.checks import Checks
from primserve.graph.tensor import Tensor, check_shape, deferred_constant, numpy_type
from primserve.ledger import ledger
from primserve.native import Array


def beside(model: Path, name: str) -> Path:
    """A file that a model names. The name cannot leave the model's folder, though a link may."""
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or "\0" in name:
        raise ModelError(f"file {name!r} lies outside the model's folder")
    path = model.parent / relative
    snapshot.note(path)
    if not path.is_file():
        raise ModelError(f"file {name!r} is missing")
    return path


class OpenFile:
    """Gives the bytes that a file had when it was opened, or fails.

    Unlike a mapping, it costs no resident memory, and cannot crash us if the file is cut short.
    A model may have more files than a process may hold open, so `keep_open=False` opens the file
    anew for each read.
    """

    def __init__(self, path: Path, keep_open: bool = True) -> None:
        self.name, self._path = path.name, path.absolute()
        self._kept = None
        if keep_open:
            self._kept = self._open()
            weakref.finalize(self, os.close, self._kept)
        status = path.stat() if self._kept is None else os.fstat(self._kept)
        self.size, self._stamp = status.st_size, snapshot.Stamp.of(status)

    def _open(self) -> int:
        return os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        with ExitStack() as stack:
            try:
                if (descriptor := self._kept) is None:
                    stack.callback(os.close, descriptor := self._open())
                yield descriptor
            except OSError as error:
                raise ModelError(f"cannot read {self.name}: {error.strerror}") from error
            if snapshot.Stamp.of(os.fstat(descriptor)) != self._stamp:
                raise snapshot.ChangedError(self.name)

    def check_range(self, start: int, length: int) -> None:
        if start < 0 or length < 0 or start + length > self.size:
            raise ModelError(
                f"{self.name} is cut off: it has {self.size} bytes, not {start + length}"
            )

    def peek(self, start: int, most: int) -> bytes:
        """For headers, in a file that is kept open. The next `read` notices any change."""
        assert self._kept is not None
        return os.pread(self._kept, most, start)

    def read(self, start: int, length: int) -> Array:
        self.check_range(start, length)
        data, done = ledger.array(length, np.empty, length, np.uint8), 0
        with self._descriptor() as descriptor:
            while done < length:
                count = os.preadv(descriptor, [data[done:].data], start + done)
                if count == 0:
                    raise ModelError(f"{self.name} was cut off while it was being read")
                done += count
        return data

    def tensor(self, dtype: str, shape: tuple[int, ...], start: int, length: int) -> Tensor:
        """A constant that lies here in row-major order, and is read when it is needed."""
        if (stored := numpy_type(dtype)).hasobject:
            raise ModelError("strings cannot be stored as raw bytes")
        check_shape(Checks(), shape)
        if length != (size := math.prod(shape) * stored.itemsize):
            raise ModelError(f"expected {size} bytes for shape {list(shape)}, got {length}")
        self.check_range(start, length)
        return deferred_constant(
            dtype, shape, lambda: np.ndarray(shape, stored, self.read(start, length))
        )
