"""Puts uploads into a repository, so that a kill at any moment leaves the old model or the new."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from primserve.errors import ModelError
from primserve.serving import layout

# Hidden folders of a repository: uploads under way, uploads that are decided but not yet in place,
# and the folders that those took the place of.
_STAGED, _COMMITTED, _REPLACED = ".staged", ".committed", ".replaced"

# Another server may share the repository, and be in the middle of an upload.
_ABANDONED_AFTER_SECONDS = 24 * 3600


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    source.rename(target)
    _sync(target.parent)


def _put_in_place(committed: Path) -> None:
    repository = committed.parents[1]
    target = repository / committed.name
    if target.exists():
        _move(target, repository / _REPLACED / f"{target.name}.{time.time_ns()}")
    _move(committed, target)


def recover(repository: Path) -> None:
    """Finishes, or clears away, what a killed server left."""
    for committed in repository.glob(f"{_COMMITTED}/*"):
        with suppress(OSError):  # the repository is read-only, or another server was quicker
            _put_in_place(committed)
    for staged in repository.glob(f"{_STAGED}/*"):
        with suppress(OSError):
            if time.time() - staged.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(staged)


class Upload:
    """A model's folder, built aside. `target` is where it will lie, or None if only in memory."""

    def __init__(self, name: str, target: Path | None) -> None:
        self.name, self.target, staging = name, None, None
        if target:
            with suppress(OSError):  # the repository is read-only
                (target.parent / _STAGED).mkdir(exist_ok=True)
                staging = tempfile.TemporaryDirectory(dir=target.parent / _STAGED)
                self.target = target if not target.exists() or os.access(target, os.W_OK) else None
        self._staging = staging or tempfile.TemporaryDirectory(prefix="primserve-")
        self.folder = Path(self._staging.name) / name
        self.folder.mkdir()

    def create(self, filename: str) -> BinaryIO:
        relative = PurePosixPath(filename)
        if relative.is_absolute() or ".." in relative.parts:
            raise ModelError(f"file {filename!r} lies outside the model's folder")
        path = self.folder / relative
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return path.open("xb")
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ModelError(f"cannot create file {filename!r}: {cause}") from None

    def become_version(self, version: int) -> None:
        """Moves the files down into a version folder."""
        files = self.folder.rename(self.folder.with_name(".files"))
        _move(files, self.folder / str(version))

    def commit(self, replace: bool) -> None:
        """Adds its version to the target's, or replaces the target. Deletes nothing."""
        if self.target is None:
            return
        for path in (self.folder, *self.folder.rglob("*")):
            _sync(path)
        if self.target.exists() and not replace:
            (version,) = layout.versions(self.folder).values()
            _move(version, self.target / version.name)
            return
        committed = self.target.parent / _COMMITTED / self.name
        _move(self.folder, committed)
        _put_in_place(committed)

    def discard(self) -> None:
        self._staging.cleanup()
