"""Stages an upload until it has loaded. One rename then adds it to its repository."""

import errno
import io
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from primserve import formats
from primserve.errors import ModelError
from primserve.ledger import Charge
from primserve.serving.config import CONFIG_FILE, Config
from primserve.serving.errors import RequestError

# The hidden folder of a repository that holds its uploads under way.
_STAGED = ".staged"

# Another server may share the repository, and be in the middle of an upload.
_ABANDONED_AFTER_SECONDS = 24 * 3600

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def storing() -> Iterator[None]:
    """Turns the file system's refusals into the server's."""
    try:
        yield
    except OSError as error:
        status = 507 if error.errno in _FULL else 409
        raise RequestError(status, f"cannot store the model: {error.strerror}") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def clear_abandoned(repository: Path) -> None:
    """Deletes what a killed server had staged."""
    for staged in repository.glob(f"{_STAGED}/*"):
        with suppress(OSError):
            if time.time() - staged.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(staged)


class Upload:
    """The files of an upload, in a folder that `discard` deletes."""

    def __init__(self, name: str, parent: Path | None) -> None:
        self.name = name
        self._staging = tempfile.TemporaryDirectory(prefix="primserve-", dir=parent)
        self.folder = Path(self._staging.name) / name
        self.folder.mkdir()

    def create(self, filename: str) -> BinaryIO:
        relative = PurePosixPath(filename)
        if relative.is_absolute() or ".." in relative.parts:
            raise ModelError(f"file {filename!r} lies outside the model's folder")
        path = self.folder / relative
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return self._open(path)
        except (OSError, ValueError, RecursionError) as error:
            if getattr(error, "errno", None) in _FULL:
                raise
            cause = getattr(error, "strerror", error)
            raise ModelError(f"cannot create file {filename!r}: {cause}") from None

    def discard(self) -> None:
        self._staging.cleanup()

    def _open(self, path: Path) -> BinaryIO:
        return path.open("xb")


class _ChargedFile(io.BufferedWriter):
    def __init__(self, path: Path, charge: Charge) -> None:
        super().__init__(io.FileIO(path, "x"))
        self._charge = charge

    def write(self, data: Any, /) -> int:
        self._charge.grow(len(data))
        return super().write(data)


class Override(Upload):
    """A model's whole folder, which stands in for the repository's and is never stored.

    It is charged to the ledger, since a container's temporary folder often lies in memory.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, None)
        self._charge = Charge()

    def discard(self) -> None:
        super().discard()
        self._charge.release()

    def _open(self, path: Path) -> BinaryIO:
        return _ChargedFile(path, self._charge)


class NewVersion(Upload):
    """One version's folder, on its way into the first of some repositories that can be written."""

    def __init__(self, name: str, repositories: Iterable[Path]) -> None:
        for repository in repositories:
            self.target = repository / name
            try:
                (repository / _STAGED).mkdir(exist_ok=True)
                super().__init__(name, repository / _STAGED)
                return
            except OSError as error:
                if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                    raise
        raise RequestError(409, f"cannot store the model: {name!r} has no writable repository")

    def follow(self, config: Config) -> None:
        """Gives the model's file the name that the config of its other versions asks for."""
        if (self.folder / CONFIG_FILE).exists():
            raise ModelError(f"an upload is one version, so it cannot bring a {CONFIG_FILE}")
        if wanted := config.model_filename:
            file = formats.find_model_file(self.folder)
            if Path(wanted).name != wanted or Path(wanted).suffix != file.suffix:
                raise RequestError(409, f"{config.origin} asks for a model called {wanted!r}")
            file.rename(self.folder / wanted)

    def commit(self, version: int) -> Path:
        """Returns the version's folder. A kill at any moment leaves all of it there, or none."""
        for path in (self.folder, *self.folder.rglob("*")):
            _sync(path)
        self.target.mkdir(exist_ok=True)  # while it is empty, it is not taken for a model
        stored = self.folder.rename(self.target / str(version))
        _sync(self.target)
        _sync(self.target.parent)
        return stored
