"""Notices when a model's files change, so that no load mixes an old model with a new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, Self

from primserve.errors import ModelError


class ChangedError(ModelError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} changed while the model was being loaded")


class Stamp(NamedTuple):
    """Differs once a file is written or replaced. No program can set `changed_ns` back."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamp(path: Path) -> Stamp | None:
    """Follows links. None if there is no such file."""
    try:
        return Stamp.of(path.stat())
    except OSError:
        return None


class Snapshot(dict[Path, Stamp | None]):
    """The files that a load read or looked for, as they were then."""

    def first_changed(self) -> Path | None:
        return next((path for path, then in self.items() if stamp(path) != then), None)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Notes the files that are read within, and fails if any has changed by the end."""
        outer, token = _current.get(), _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            if outer is not None:
                outer |= {path: then for path, then in self.items() if path not in outer}
        if path := self.first_changed():
            raise ChangedError(path.name)


_current = ContextVar[Snapshot | None]("snapshot", default=None)


def note(path: Path) -> None:
    """Call it before reading a file that belongs to a model. A pipe changes as it is read."""
    if (snapshot := _current.get()) is not None and not path.is_fifo():
        snapshot.setdefault(path, stamp(path))
