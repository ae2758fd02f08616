"""Finds models on disk, builds them and stores uploads. All of it blocks, and so takes a thread."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from primserve.errors import ModelError
from primserve.formats.snapshot import Snapshot
from primserve.serving import layout
from primserve.serving.config import Config
from primserve.serving.errors import RequestError
from primserve.serving.layout import Source
from primserve.serving.served import Residency, ServedModel
from primserve.serving.settings import Settings
from primserve.serving.uploads import NewVersion

Versions = dict[str, ServedModel]


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error


class Loader:
    def __init__(self, paths: Sequence[Path], settings: Settings) -> None:
        self._paths, self._settings = paths, settings

    def find_models(self) -> dict[str, Source]:
        with _reading():
            return layout.find_models(self._paths, self._settings.name)

    def repositories(self) -> list[Path]:
        """With --name, a further model would make the name ambiguous."""
        return [] if self._settings.name else [*filter(layout.is_repository, self._paths)]

    def look(self, known: Mapping[str, Snapshot]) -> dict[str, tuple[Source, Snapshot]]:
        """Each model's files as they are now, with those that its last load came to know of."""
        return {
            name: (source, source.snapshot(known.get(name, ())))
            for name, source in self.find_models().items()
        }

    def build(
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

    def new_version(self, name: str) -> NewVersion:
        if (source := self.find_models().get(name)) is None:
            return NewVersion(name, self.repositories())
        return NewVersion(name, [source.repository] if source.repository else [])

    def build_and_store(
        self, upload: NewVersion, serving: Versions, known: Snapshot
    ) -> tuple[Versions, Snapshot]:
        """Returns the versions to serve from now on, and the model's files."""
        name, settings = upload.name, self._settings
        with _reading():
            source = self.find_models().get(name)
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
        return built | {served.version: served}, self.find_models()[name].snapshot(known)
