"""The names of a model's classes."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from primserve.formats.files import beside
from primserve.graph.graph import blame
from primserve.ledger import Charge, string_bytes
from primserve.serving.config import CONFIG_FILE, Config, read_text

LABELS_FILE = "labels.txt"

# Python takes up to four bytes for a character, and about this much more for each string.
_BYTES_PER_LABEL = 64


def _read(path: Path, charge: Charge) -> list[str]:
    charge.grow(4 * path.stat().st_size)
    text = read_text(path)
    charge.grow(_BYTES_PER_LABEL * text.count("\n"))
    return [line.strip() for line in text.rstrip().split("\n")]


def read_labels(
    outputs: Iterable[str],
    own: Mapping[str, list[str]],
    model_file: Path,
    config: Config,
    charge: Charge,
) -> dict[str, list[str]]:
    """An output that the config lists has those of its `label_filename`, if any.

    Other outputs have those of the labels.txt beside the model's file, or in the model's folder.
    Without a file, an output has the model's `own` labels.
    """
    folder = config.folder or model_file.parent
    usual = filter(Path.is_file, (model_file.parent / LABELS_FILE, folder / LABELS_FILE))
    paths: dict[str, Path | None] = dict.fromkeys(outputs, next(usual, None))
    for output in config.message.output if config.message else ():
        with blame(f"{config.origin}: label_filename"):
            name = output.label_filename
            paths[output.name] = beside(folder / CONFIG_FILE, name) if name else None
    labels = {path: _read(path, charge) for path in set(paths.values()) if path}
    charge.grow(sum(string_bytes(len(each), sum(map(len, each))) for each in own.values()))
    return {name: labels[path] if path else own.get(name, []) for name, path in paths.items()}
