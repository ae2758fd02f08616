"""The models of a server, and their life cycle."""

import asyncio
import ctypes
import gc
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from primserve.errors import Error, ModelError, suggestion
from primserve.runtime import StepProfile
from primserve.serving import layout, uploads
from primserve.serving.errors import RequestError, message_of
from primserve.serving.logs import log
from primserve.serving.served import ServedModel, Tensors
from primserve.serving.settings import Settings
from primserve.serving.uploads import Upload

State = Literal["loading", "ready", "failed", "unloaded"]
_Result = TypeVar("_Result")


@dataclass
class Entry:
    name: str
    # None for an upload that lives in memory only.
    source: Path | None
    state: State = "unloaded"
    # Why the last load failed. An earlier one may still be serving.
    reason: str = ""
    # Lowest first.
    versions: dict[str, ServedModel] = field(default_factory=dict)
    # The server was started with it, and so is not ready without it.
    required: bool = False

    @property
    def latest(self) -> ServedModel | None:
        return next(reversed(self.versions.values()), None)

    @property
    def note(self) -> str | None:
        if self.source or not self.versions:
            return None
        return "the model lives in memory only, since no writable repository can hold it"

    def fail(self, error: Exception) -> None:
        self.state, self.reason = "ready" if self.versions else "failed", message_of(error)
        log("model failed to load", error, model=self.name)

    def describe_state(self) -> str:
        return f"model {self.name!r} " + (
            f"failed to load: {self.reason}" if self.state == "failed" else f"is {self.state}"
        )


def _return_memory() -> None:
    gc.collect()
    with suppress(AttributeError):  # only glibc keeps freed memory until it is asked for it
        ctypes.CDLL(None).malloc_trim(0)


class Repository:
    """Changes happen one at a time: slow work on a thread, and the swap on the event loop."""

    def __init__(self, paths: Sequence[Path], settings: Settings) -> None:
        self._paths, self._settings = paths, settings
        self._folders = [path for path in paths if layout.is_repository(path)]
        for folder in self._folders:
            uploads.recover(folder)
        self.entries = {
            name: Entry(name, source, "loading", required=True)
            for name, source in layout.find_models(paths).items()
        }
        self._changing = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "loader")
        # For each model, its files as they were when we last read them.
        self._fingerprints: dict[str, Hashable] = {}

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise RequestError(404, f"unknown model {name!r}{suggestion(name, self.entries)}")
        return self.entries[name]

    def find(self, name: str, version: str = "") -> ServedModel:
        entry = self.entry(name)
        if served := entry.versions.get(version) if version else entry.latest:
            return served
        if entry.versions:
            loaded = ", ".join(entry.versions)
            raise RequestError(404, f"model {name!r} has no version {version!r}; it has {loaded}")
        raise RequestError(404 if entry.state == "unloaded" else 503, entry.describe_state())

    def served(self) -> list[ServedModel]:
        return [each for entry in self.entries.values() for each in entry.versions.values()]

    async def refresh(self) -> None:
        """Notices the models that have come to the repository or left it, and loads none."""
        sources = await asyncio.to_thread(layout.find_models, self._paths)
        for name, source in sources.items():
            self.entries.setdefault(name, Entry(name, source))
        for name, entry in list(self.entries.items()):
            if name not in sources and entry.state != "loading" and not entry.versions:
                del self.entries[name]
                self._fingerprints.pop(name, None)

    async def load_all(self) -> None:
        for entry in list(self.entries.values()):
            try:
                if entry.state == "loading":
                    await self.load(entry.name)
            except Exception as error:
                if entry.state == "loading":  # its files were not found, so no load began
                    entry.fail(error)

    async def load(self, name: str) -> Entry:
        """Loads or reloads from the repository. A failure leaves what is loaded serving."""
        async with self._changing:
            source = (await self._aside(layout.find_models, self._paths)).get(name)
            if source is None:
                layout.check_name(name)
                raise RequestError(404, f"the repository has no model {name!r}")
            entry = self.entries.setdefault(name, Entry(name, source))
            entry.state = "ready" if entry.versions else "loading"
            try:
                self._fingerprints[name] = await self._aside(layout.fingerprint, source)
                built = await self._aside(self._build, name, source, source)
            except Exception as error:
                entry.fail(error)
                raise
            return await self._swap(name, source, built)

    @asynccontextmanager
    async def stage(self, name: str) -> AsyncIterator[Upload]:
        """An empty upload, to be filled and then passed to `install`."""
        layout.check_name(name)
        source = (await asyncio.to_thread(layout.find_models, self._paths)).get(name)
        folder = source.parent if source else next(iter(self._folders), None)
        # A model that was named on the command line would clash with its upload after a restart.
        target = folder / name if folder and folder in self._folders else None
        try:
            upload = Upload(name, target)
            try:
                yield upload
            finally:
                await asyncio.to_thread(upload.discard)
        except OSError as error:
            raise RequestError(507, f"cannot store the model: {error.strerror}") from error

    async def install(self, upload: Upload, replace: bool) -> Entry:
        """The upload is the model's next version or, with `replace`, its whole folder."""
        async with self._changing:
            name, target = upload.name, upload.target
            entry = self.entries.get(name) or Entry(name, None)
            folder = upload.folder if replace else entry.source or upload.folder
            if not replace:
                on_disk = [p for p in (entry.source, target) if p and p.exists()]
                taken = [*map(int, entry.versions), *(max(layout.versions(p)) for p in on_disk)]
                upload.become_version(max(taken, default=0) + 1)
            built = await self._aside(self._build, name, upload.folder, folder)
            await self._aside(upload.commit, replace)
            if target:
                self._fingerprints[name] = await self._aside(layout.fingerprint, target)
            if self._settings.all_versions and not replace:
                built = entry.versions | built
            return await self._swap(name, target, built)

    async def unload(self, name: str) -> Entry:
        """Requests that were already accepted still get their answers. The files stay."""
        async with self._changing:
            entry = self.entry(name)
            entry.versions, entry.state, entry.reason, entry.required = {}, "unloaded", "", False
            if entry.source is None:
                del self.entries[name]
            await self._aside(_return_memory)
            log("model unloaded", model=name)
            return entry

    async def profile(self, name: str, sizes: dict[str, int]) -> tuple[Tensors, list[StepProfile]]:
        """On the loader's thread, so that however many are asked for, only one runs."""
        return await self._aside(self.find(name).profile, sizes)

    async def poll(self, seconds: float) -> None:
        """Loads each new or changed model, once its files have been still for one interval."""
        before: dict[str, Hashable] = {}
        while True:
            await asyncio.sleep(seconds)
            try:
                now = await self._aside(self._fingerprint_all)
            except (OSError, Error) as error:
                log("cannot read the repository", ModelError(str(error)))
                continue
            for name, files in now.items():
                if files == before.get(name) and files != self._fingerprints.get(name):
                    with suppress(Exception):  # it is logged, and kept as the entry's reason
                        await self.load(name)
            before = now

    def _fingerprint_all(self) -> dict[str, Hashable]:
        sources = layout.find_models(self._paths)
        return {name: layout.fingerprint(source) for name, source in sources.items()}

    def _build(self, name: str, source: Path, folder: Path) -> dict[str, ServedModel]:
        layout.check_name(name)
        try:
            found = list(layout.versions(source).items())
            return {
                str(version): ServedModel(name, version, path, folder, self._settings)
                for version, path in (found if self._settings.all_versions else found[-1:])
            }
        except OSError as error:
            raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error

    async def _swap(self, name: str, source: Path | None, built: dict[str, ServedModel]) -> Entry:
        entry = self.entries.setdefault(name, Entry(name, source))
        for version in built.keys() & entry.versions.keys():
            built[version].statistics = entry.versions[version].statistics
        entry.source, entry.versions, entry.state, entry.reason = source, built, "ready", ""
        log("model loaded", model=name, versions=list(built), persisted=source is not None)
        await self._aside(_return_memory)
        return entry

    async def _aside(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
