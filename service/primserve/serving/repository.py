"""The models of a server, and their life cycle."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from primserve.errors import Error, ModelError, suggestion
from primserve.formats.snapshot import ChangedError, Snapshot
from primserve.ledger import OverBudgetError
from primserve.serving import layout, memory, uploads
from primserve.serving.errors import RequestError, message_of
from primserve.serving.layout import Source
from primserve.serving.loader import Loader, Versions
from primserve.serving.logs import log
from primserve.serving.served import Residency, ServedModel
from primserve.serving.settings import Settings
from primserve.serving.uploads import NewVersion, Override, Upload
from primserve.tasks import Model

State = Literal["loading", "ready", "failed", "unloaded"]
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


class Repository:
    """Changes happen one at a time: slow work on a thread, and the swap on the event loop."""

    def __init__(self, paths: Sequence[Path], settings: Settings) -> None:
        self._loader = Loader(paths, settings)
        if settings.name is not None:
            layout.check_name(settings.name)
        for folder in self._loader.repositories():
            uploads.clear_abandoned(folder)
        self._first_found = self._loader.find_models()
        self.entries = {name: Entry(name, "loading", required=True) for name in self._first_found}
        self._changing = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "loader")
        self._reloads: dict[ServedModel, asyncio.Task[Model | None]] = {}

    def entry(self, name: str) -> Entry:
        if entry := self.entries.get(name) or self._entry_from_hub(name):
            return entry
        raise RequestError(404, f"unknown model {name!r}{suggestion(name, self.entries)}")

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
        try:
            sources = await asyncio.to_thread(self._loader.find_models)
        except ModelError:
            return  # what is serving can still be listed, and a load will say what is wrong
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
        return self._staged(name, self._loader.new_version)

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
            known = {name: entry.files for name, entry in self.entries.items()}
            try:
                now = await self._on_thread(self._loader.look, known)
            except Error as error:
                log("cannot read the repository", error)
                continue
            for name, (source, files) in now.items():
                if now[name] == before.get(name) and files != known.get(name):
                    with suppress(Exception):  # it is logged, and kept as the entry's reason
                        await self._change(self._load_if_changed, name, source)
            before = now

    def close(self) -> None:
        for task in self._reloads.values():
            task.cancel()
        self.entries = {}
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _entry_from_hub(self, hub_id: str) -> Entry | None:
        """`OWNER/NAME` is the model NAME, unless we know that to be another owner's."""
        owner, _, name = hub_id.partition("/")
        origins = {e.name: e.latest and e.latest.hub_id for e in self.entries.values()}
        if owner and name in origins and origins[name] in (None, hub_id):
            return self.entries[name]
        renamed = [name for name, origin in origins.items() if origin == hub_id]
        return self.entries[renamed[0]] if len(renamed) == 1 else None

    async def _find_and_load(self, name: str, config: str | None) -> Entry:
        if (source := (await self._on_thread(self._loader.find_models)).get(name)) is None:
            layout.check_name(name)
            raise RequestError(404, f"the repository has no model {name!r}")
        return await self._load(name, source, config)

    async def _load_if_changed(self, name: str, source: Source) -> None:
        entry = self.entries.get(name) or Entry(name)
        # A load since the look may have caught up with the files, so look again.
        if (
            not entry.is_overridden
            and await self._on_thread(source.snapshot, entry.files) != entry.files
        ):
            await self._load(name, source, None)

    async def _load(
        self, name: str, source: Source, config: str | None, residency: Residency = "at once"
    ) -> Entry:
        entry = self.entries.setdefault(name, Entry(name))
        entry.state, files = "ready" if entry.versions else "loading", Snapshot()
        try:
            built = await self._on_thread(
                self._loader.build, name, source, config, files, residency
            )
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
                return await self._on_thread(served.make_resident)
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
        built, files = await self._on_thread(
            self._loader.build_and_store, upload, serving, entry.files
        )
        entry = self._swap(upload.name, built, None)
        entry.files = files
        return entry

    async def _override(self, upload: Override, config: str | None) -> Entry:
        source = Source(upload.folder)
        built = await self._on_thread(
            self._loader.build, upload.name, source, config, Snapshot(), "for good"
        )
        return self._swap(upload.name, built, None, persisted=False)

    async def _unload(self, name: str) -> Entry:
        entry = self.entry(name)
        if not entry.persisted and not entry.files:
            del self.entries[entry.name]
        entry.versions, entry.state, entry.reason, entry.required = {}, "unloaded", "", False
        entry.persisted, entry.config = True, None
        await self._on_thread(memory.give_back)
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
        if served := entry.latest:
            if served.task_obstacle:
                log("model takes only tensors", model=name, reason=served.task_obstacle)
            elif served.task_info and served.task_info.assumptions:
                log("settings were assumed", model=name, assumed=served.task_info.assumptions)
        return entry

    async def _on_thread(self, work: Callable[..., _Result], *arguments: object) -> _Result:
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
