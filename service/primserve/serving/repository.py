"""The models of a server, and their life cycle."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from primserve.errors import Error, ModelError, suggestion
from primserve.formats.snapshot import ChangedError, Snapshot
from primserve.ledger import OverBudgetError
from primserve.runtime import Model
from primserve.serving import layout, memory, uploads
from primserve.serving.config import Config
from primserve.serving.errors import RequestError, message_of
from primserve.serving.layout import Source
from primserve.serving.logs import log
from primserve.serving.served import Residency, ServedModel
from primserve.serving.settings import Settings
from primserve.serving.uploads import NewVersion, Override, Upload

State = Literal["loading", "ready", "failed", "unloaded"]
Versions = dict[str, ServedModel]
_Result = TypeVar("_Result")
_Upload = TypeVar("_Upload", bound=Upload)


@dataclass
class Entry:
    name: str
    state: State = "unloaded"
    # Why the last load failed. An earlier one may still be serving.
    reason: str = ""
    # Lowest first.
    versions: Versions = field(default_factory=dict)
    # The server was started with it, and so is not ready without it.
    required: bool = False
    # False while a load's own files stand in for the repository's.
    persisted: bool = True
    # A load's own config, while it stands in for config.pbtxt.
    config: str | None = None
    # Its files in the repository, as the last load found them.
    files: Snapshot = field(default_factory=Snapshot)

    @property
    def latest(self) -> ServedModel | None:
        return next(reversed(self.versions.values()), None)

    @property
    def is_overridden(self) -> bool:
        return not self.persisted or self.config is not None

    @property
    def note(self) -> str | None:
        if self.persisted:
            return None
        return "the model lives in memory only, until it is loaded again or unloaded"

    def fail(self, error: Exception) -> None:
        self.state, self.reason = "ready" if self.versions else "failed", message_of(error)
        log("model failed to load", error, model=self.name)

    def describe_state(self) -> str:
        return f"model {self.name!r} " + (
            f"failed to load: {self.reason}" if self.state == "failed" else f"is {self.state}"
        )


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error


class Repository:
    """Changes happen one at a time: slow work on a thread, and the swap on the event loop."""

    def __init__(self, paths: Sequence[Path], settings: Settings) -> None:
        self._paths, self._settings = paths, settings
        if settings.name is not None:
            layout.check_name(settings.name)
        for folder in self._repositories():
            uploads.clear_abandoned(folder)
        self._first_found = self._find_models()
        self.entries = {name: Entry(name, "loading", required=True) for name in self._first_found}
        self._changing = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "loader")
        self._reloads: dict[ServedModel, asyncio.Task[Model | None]] = {}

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
        sources = await asyncio.to_thread(self._find_models)
        for name in sources:
            self.entries.setdefault(name, Entry(name))
        for name, entry in list(self.entries.items()):
            if name not in sources and entry.state != "loading" and not entry.versions:
                del self.entries[name]

    async def load_all(self) -> None:
        """The models that the server started with. Those that do not fit are only described."""
        for name, source in self._first_found.items():
            with suppress(Exception):  # it is logged, and kept as the entry's reason
                async with self._changing:
                    if name in self.entries and self.entries[name].state == "loading":
                        await self._load(name, source, None, "if room")

    async def load(self, name: str, config: str | None = None) -> Entry:
        """Loads or reloads from the repository. A failure leaves what is loaded serving."""
        return await self._change(self._find_and_load, name, config)

    async def make_resident(self, served: ServedModel) -> Model | None:
        """For the holder of a lease. None means that another has taken the place of `served`."""
        if served not in self._reloads:
            task = self._reloads[served] = asyncio.create_task(self._reload(served))
            # Its error is logged, even if no request is left to be told of it.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(self._reloads[served])

    def stage(self, name: str) -> AbstractAsyncContextManager[NewVersion]:
        """An empty version, to be filled and then passed to `install`."""
        return self._staged(name, self._new_version)

    def stage_override(self, name: str) -> AbstractAsyncContextManager[Override]:
        """An empty model folder, to be filled and then passed to `override`."""
        return self._staged(name, Override)

    async def install(self, upload: NewVersion) -> Entry:
        """Stores the upload as its model's next version, if it loads."""
        return await self._change(self._install, upload)

    async def override(self, upload: Override, config: str | None = None) -> Entry:
        """Serves the upload in place of the repository's model, which stays as it is."""
        return await self._change(self._override, upload, config)

    async def unload(self, name: str) -> Entry:
        """Requests that hold the model still get their answers. The files stay."""
        return await self._change(self._unload, name)

    async def poll(self, seconds: float) -> None:
        """Loads each new or changed model, once its files have been still for one interval."""
        before: dict[str, tuple[Source, Snapshot]] = {}
        while True:
            await asyncio.sleep(seconds)
            try:
                now = await self._aside(self._look, dict(self.entries))
            except Error as error:
                log("cannot read the repository", error)
                continue
            for name, (source, files) in now.items():
                known = self.entries[name].files if name in self.entries else None
                if now[name] == before.get(name) and files != known:
                    with suppress(Exception):  # it is logged, and kept as the entry's reason
                        await self._change(self._load_if_changed, name, source)
            before = now

    def close(self) -> None:
        for task in self._reloads.values():
            task.cancel()
        self.entries = {}
        self._thread.shutdown(wait=False, cancel_futures=True)

    # These run on the event loop, as the one change that is under way.

    async def _find_and_load(self, name: str, config: str | None) -> Entry:
        if (source := (await self._aside(self._find_models)).get(name)) is None:
            layout.check_name(name)
            raise RequestError(404, f"the repository has no model {name!r}")
        return await self._load(name, source, config)

    async def _load_if_changed(self, name: str, source: Source) -> None:
        entry = self.entries.get(name) or Entry(name)
        # A load since the look may have caught up with the files, so look again.
        if (
            not entry.is_overridden
            and await self._aside(source.snapshot, entry.files) != entry.files
        ):
            await self._load(name, source, None)

    async def _load(
        self, name: str, source: Source, config: str | None, residency: Residency = "at once"
    ) -> Entry:
        entry = self.entries.setdefault(name, Entry(name))
        entry.state, files = "ready" if entry.versions else "loading", Snapshot()
        try:
            built = await self._aside(self._build, name, source, config, files, residency)
        except Exception as error:
            entry.fail(error)
            if isinstance(error, OverBudgetError) and not error.permanent:
                files.clear()  # so that polling tries again
            raise
        finally:
            entry.files = files
        return self._swap(name, built, config)

    async def _reload(self, served: ServedModel) -> Model | None:
        try:
            async with self._changing:
                entry = self.entries.get(served.name)
                if not served.leases or not entry or served not in entry.versions.values():
                    return None
                return await self._reload_or_replace(entry, served)
        finally:
            del self._reloads[served]

    async def _reload_or_replace(self, entry: Entry, served: ServedModel) -> Model | None:
        try:
            with suppress(ChangedError):
                return await self._aside(served.make_resident)
            await self._find_and_load(entry.name, entry.config)
        except OverBudgetError:
            raise
        except Error as error:
            if entry.reason != message_of(error):
                entry.fail(error)
            raise RequestError(503, f"model {entry.name!r} failed to load: {error}") from None
        return None

    async def _install(self, upload: NewVersion) -> Entry:
        entry = self.entries.get(upload.name) or Entry(upload.name)
        serving = {} if entry.is_overridden else entry.versions
        built, files = await self._aside(self._build_and_store, upload, serving, entry.files)
        entry = self._swap(upload.name, built, None)
        entry.files = files
        return entry

    async def _override(self, upload: Override, config: str | None) -> Entry:
        source = Source(upload.folder)
        built = await self._aside(self._build, upload.name, source, config, Snapshot(), "for good")
        return self._swap(upload.name, built, config, persisted=False)

    async def _unload(self, name: str) -> Entry:
        entry = self.entry(name)
        if not entry.persisted and not entry.files:
            del self.entries[name]
        entry.versions, entry.state, entry.reason, entry.required = {}, "unloaded", "", False
        entry.persisted, entry.config = True, None
        await self._aside(memory.give_back)
        log("model unloaded", model=name)
        return entry

    def _swap(
        self, name: str, built: Versions, config: str | None, persisted: bool = True
    ) -> Entry:
        entry = self.entries.setdefault(name, Entry(name))
        for version in built.keys() & entry.versions.keys():
            built[version].statistics = entry.versions[version].statistics
        entry.versions, entry.state, entry.reason = built, "ready", ""
        entry.config, entry.persisted = config, persisted
        resident = any(served.resident for served in built.values())
        log(
            "model loaded", model=name, versions=list(built), persisted=persisted, resident=resident
        )
        return entry

    # These run on a thread.

    def _find_models(self) -> dict[str, Source]:
        with _reading():
            return layout.find_models(self._paths, self._settings.name)

    def _repositories(self) -> list[Path]:
        """With --name, a further model would make the name ambiguous."""
        return [] if self._settings.name else [*filter(layout.is_repository, self._paths)]

    def _look(self, entries: dict[str, Entry]) -> dict[str, tuple[Source, Snapshot]]:
        return {
            name: (source, source.snapshot(entries[name].files if name in entries else ()))
            for name, source in self._find_models().items()
        }

    def _build(
        self,
        name: str,
        source: Source,
        override: str | None,
        files: Snapshot,
        residency: Residency,
    ) -> Versions:
        """`files` receives the files that it looked at, even if it fails."""
        files |= source.snapshot()
        layout.check_name(name)
        built, read = {}, Snapshot()
        try:
            with _reading(), read.reading():
                config = Config(source.folder, override, name if source.repository else None)
                found = source.versions()
                for version in config.choose_versions(found, self._settings.all_versions):
                    file = config.model_file(found[version])
                    served = ServedModel(name, version, file, config, self._settings, residency)
                    built[served.version] = served
        finally:
            files |= read
        return built

    def _new_version(self, name: str) -> NewVersion:
        if (source := self._find_models().get(name)) is None:
            return NewVersion(name, self._repositories())
        return NewVersion(name, [source.repository] if source.repository else [])

    def _build_and_store(
        self, upload: NewVersion, serving: Versions, known: Snapshot
    ) -> tuple[Versions, Snapshot]:
        """Returns the versions to serve from now on, and the model's files."""
        name, settings = upload.name, self._settings
        with _reading():
            source = self._find_models().get(name)
            found = [*source.versions()] if source else []
            version = max([*found, *map(int, serving)], default=0) + 1
            config = Config(upload.target if upload.target.is_dir() else None, None, name)
            chosen = config.choose_versions([*found, version], settings.all_versions)
            if version not in chosen:
                raise RequestError(409, f"{config.origin} would not serve version {version}")
            upload.follow(config)
            served = ServedModel(name, version, config.model_file(upload.folder), config, settings)
        served.moved(upload.folder, upload.commit(version))
        built = {number: each for number, each in serving.items() if int(number) in chosen}
        return built | {served.version: served}, self._find_models()[name].snapshot(known)

    # How work gets there.

    async def _aside(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def _change(
        self, change: Callable[..., Awaitable[_Result]], *arguments: object
    ) -> _Result:
        """Once it has begun, it ends even if its caller is cancelled."""
        async with self._changing:
            task = asyncio.ensure_future(change(*arguments))
            try:
                return await asyncio.shield(task)
            finally:
                await asyncio.gather(task, return_exceptions=True)

    @asynccontextmanager
    async def _staged(self, name: str, make: Callable[[str], _Upload]) -> AsyncIterator[_Upload]:
        layout.check_name(name)
        with uploads.storing():
            upload = await asyncio.to_thread(make, name)
            try:
                yield upload
            finally:
                await asyncio.to_thread(upload.discard)
