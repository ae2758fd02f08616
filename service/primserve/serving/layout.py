"""Where models lie on disk, and what they are called."""

import re
from collections.abc import Iterable
from pathlib import Path

from primserve import formats
from primserve.errors import ModelError

_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


def check_name(name: str) -> None:
    """A name must work as a folder, in every URL and as a metric's label."""
    if not _NAME.fullmatch(name):
        raise ModelError(
            f"{name!r} cannot name a model: expected up to 128 ASCII letters, digits, '_', '.' "
            "and '-', beginning with neither '.' nor '-'"
        )
    if name == "stats":
        raise ModelError("'stats' cannot name a model, since /v2/models/stats is another route")


def _holds_model_file(folder: Path) -> bool:
    return any((folder / name).is_file() for name in formats.MODEL_FILES)


def _version_folders(folder: Path) -> dict[int, Path]:
    return {int(p.name): p for p in folder.iterdir() if _VERSION.fullmatch(p.name) and p.is_dir()}


def versions(source: Path) -> dict[int, Path]:
    """Each version's file or folder, lowest first. A model outside a version folder is 1."""
    found = _version_folders(source) if source.is_dir() else {}
    if not found or _holds_model_file(source):
        found.setdefault(1, source)
    return dict(sorted(found.items()))


def is_repository(path: Path) -> bool:
    """Whether it is a folder of models, and not one model."""
    return path.is_dir() and not any(map(_holds_model_file, versions(path).values()))


def _is_model(entry: Path) -> bool:
    if entry.name.startswith("."):
        return False
    if not entry.is_dir():
        return entry.suffix.lower() == ".onnx"
    try:
        return bool(_holds_model_file(entry) or _version_folders(entry) or [*entry.glob("*.onnx")])
    except PermissionError:
        return entry.name != "lost+found"  # so that loading it says what is wrong


def _name(source: Path) -> str:
    if source.is_dir():
        return source.name
    if source.name not in formats.MODEL_FILES:
        return source.stem
    return (source.parent.parent if _VERSION.fullmatch(source.parent.name) else source.parent).name


def find_models(paths: Iterable[Path]) -> dict[str, Path]:
    """Each model's file or folder, by name."""
    found: dict[str, Path] = {}
    for path in paths:
        entries = filter(_is_model, path.iterdir()) if is_repository(path) else [path]
        # A folder, such as an upload makes, takes the place of a file of its name.
        for name, source in {_name(e): e for e in sorted(entries, key=Path.is_dir)}.items():
            if found.setdefault(name, source) != source:
                raise ModelError(f"two models are called {name!r}: {found[name]} and {source}")
    return dict(sorted(found.items()))


def fingerprint(source: Path) -> frozenset[tuple[Path, int, int]]:
    """Changes when any of a model's files does."""
    files = filter(Path.is_file, source.rglob("*") if source.is_dir() else [source])
    return frozenset((path, (s := path.stat()).st_size, s.st_mtime_ns) for path in files)
