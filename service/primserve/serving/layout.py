"""Where models lie on disk, and what they are called. Links are followed anew at every look."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from primserve import formats
from primserve.errors import ModelError
from primserve.formats.folders import gguf_models, gguf_shards, without_shard
from primserve.formats.snapshot import Snapshot, stamp
from primserve.serving.config import CONFIG_FILE, read_text
from primserve.serving.labels import LABELS_FILE

_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")

# In the folder of a model that came from the hub, this file holds its `OWNER/NAME`.
HUB_ID_FILE = ".hub_id"


def check_name(name: str) -> None:
    """A name must work as a folder, in every URL and as a metric's label."""
    if not _NAME.fullmatch(name):
        raise ModelError(
            f"{name!r} cannot name a model: expected up to 128 ASCII letters, digits, '_', '.' "
            "and '-', beginning with neither '.' nor '-'"
        )
    if name == "stats":
        raise ModelError("'stats' cannot name a model, since /v2/models/stats is another route")


def read_hub_id(folder: Path) -> str | None:
    path = folder / HUB_ID_FILE
    return read_text(path).strip() if path.is_file() else None


def _holds(folder: Path, *names: str) -> bool:
    return any((folder / name).is_file() for name in names)


def _is_checkpoint(folder: Path) -> bool:
    """Weights that we do not read count too, so that loading them says what is wrong."""
    weights = ("*.safetensors", "pytorch_model*.bin", "onnx/model.onnx")
    return _holds(folder, "config.json") and any(any(folder.glob(each)) for each in weights)


def _is_one_model(folder: Path) -> bool:
    return _holds(folder, *formats.MODEL_FILES, HUB_ID_FILE) or _is_checkpoint(folder)


def _is_model_file(path: Path) -> bool:
    return bool(path.suffix.lower() == ".onnx" or gguf_models([path.name])) and not path.is_dir()


def _holds_model(folder: Path) -> bool:
    return _is_one_model(folder) or any(map(_is_model_file, folder.iterdir()))


def _version_folders(folder: Path) -> dict[int, Path]:
    return {int(p.name): p for p in folder.iterdir() if _VERSION.fullmatch(p.name) and p.is_dir()}


@dataclass(frozen=True)
class Source:
    """A model's folder, or its file, or both: a file NAME.* is version 1 of the folder NAME."""

    folder: Path | None = None
    file: Path | None = None
    # None for a model that is itself a PATH.
    repository: Path | None = None

    def __str__(self) -> str:
        return str(self.folder or self.file)

    def versions(self) -> dict[int, Path]:
        """Each version's file or folder, lowest first. A model outside a version folder is 1."""
        found = _version_folders(self.folder) if self.folder else {}
        if self.folder and (_holds_model(self.folder) or not (found or self.file)):
            found.setdefault(1, self.folder)
        if self.file:
            found.setdefault(1, self.file)
        return dict(sorted(found.items()))

    def snapshot(self, also: Iterable[Path] = ()) -> Snapshot:
        """Its files and its versions' files as they are now. Others that it names go in `also`."""
        paths: list[Path] = []
        if self.file:
            paths += map(self.file.with_name, [*gguf_shards(self.file.name), LABELS_FILE])
        if self.folder:
            with suppress(OSError):  # loading it will say what is wrong
                for folder in (self.folder, *_version_folders(self.folder).values()):
                    paths += [path for path in folder.iterdir() if not path.is_dir()]
        return Snapshot({path: stamp(path) for path in (*paths, *also)})


def _is_model(entry: Path) -> bool:
    if entry.name.startswith("."):
        return False
    if not entry.is_dir():
        return _is_model_file(entry)
    try:
        return bool(_holds(entry, CONFIG_FILE) or _holds_model(entry) or _version_folders(entry))
    except PermissionError:
        return entry.name != "lost+found"  # so that loading it says what is wrong


def is_repository(path: Path) -> bool:
    """Whether it is a folder of models, and not one model."""
    if not path.is_dir() or _holds(path, CONFIG_FILE) or _is_one_model(path):
        return False
    numbered = _version_folders(path).values()
    if not any(_is_one_model(each) or _holds(each, "model.gguf") for each in numbered):
        return True
    # A folder such as 2024/ is a version, unless it lies beside other models.
    return any(_is_model(each) for each in path.iterdir() if not _VERSION.fullmatch(each.name))


def _name(path: Path) -> str:
    if path.is_dir():
        return path.resolve().name if path.name == ".." else path.name
    if path.name not in (*formats.MODEL_FILES, "config.json"):
        return Path(without_shard(path.name)).stem
    return _name(path.parent.parent if _VERSION.fullmatch(path.parent.name) else path.parent)


def _models_in(path: Path) -> dict[str, Source]:
    if not path.exists():
        return {}
    if not is_repository(path):
        return {_name(path): Source(path) if path.is_dir() else Source(file=path)}
    found: dict[str, Source] = {}
    for entry in filter(_is_model, sorted(path.iterdir())):
        source = found.get(name := _name(entry), Source(repository=path))
        found[name] = (
            replace(source, folder=entry) if entry.is_dir() else replace(source, file=entry)
        )
    return found


def find_models(paths: Sequence[Path], only_name: str | None = None) -> dict[str, Source]:
    """Each model by its name. With `only_name` there must be one model, which is called that."""
    found: dict[str, Source] = {}
    for path in paths:
        for name, source in _models_in(path).items():
            if found.setdefault(name, source) != source:
                raise ModelError(f"two models are called {name!r}: {found[name]} and {source}")
    if only_name is None:
        return dict(sorted(found.items()))
    if len(found) != 1:
        raise ModelError(f"--name needs exactly one model, but there are {len(found)}")
    return {only_name: replace(*found.values(), repository=None)}
