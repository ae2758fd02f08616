"""Which files make up a model, in a folder as Hugging Face's libraries save it."""

import re
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from primserve.errors import ModelError
from primserve.formats import snapshot
from primserve.ledger import Charge

MODEL_FILES = ("model.json", "model.onnx")
CONFIG_FILE = "config.json"
SINGLE_WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")
PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

# Patterns for the small files that say what a model's task is. They travel with it.
TASK_FILES = (
    CONFIG_FILE,
    *TOKENIZER_FILES,
    *PREPROCESSOR_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
    "*_LayerNorm/config.json",
    "*_Normalize/config.json",
)
# Patterns for a checkpoint's weights.
WEIGHT_FILES = (
    SINGLE_WEIGHTS,
    SHARD_INDEX,
    "model-*-of-*.safetensors",
    "*_Dense/model.safetensors",
    "*_LayerNorm/model.safetensors",
)

_ONNX_FOLDER = "onnx"
_GGUF_SHARD = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def gguf_shards(name: str) -> list[str]:
    """The names of all the parts of the model that a file belongs to. Most models have one."""
    if not (parts := _GGUF_SHARD.fullmatch(name)):
        return [name]
    stem, _, count, suffix = parts.groups()
    return [f"{stem}-{index + 1:05}-of-{count}{suffix}" for index in range(int(count) or 1)]


def without_shard(name: str) -> str:
    return _GGUF_SHARD.sub(r"\1\4", name)


def gguf_models(names: Iterable[str]) -> list[str]:
    """The GGUF files among these, without the later parts of any."""
    found = (name for name in names if name.lower().endswith(".gguf"))
    return sorted(name for name in found if gguf_shards(name)[0] == name)


def is_whole_model(file: Path) -> bool:
    """Whether it is of no use without its task, where an exported graph still takes tensors."""
    return file.name == CONFIG_FILE or is_gguf(file)


def _gguf() -> Any:
    """A GGUF file stands for a folder: its metadata says what the files there would."""
    return import_module("primserve.formats.gguf")


def holds(folder: Path, *names: str) -> bool:
    """Whether any of the files is there. A load then notices if one comes or goes."""
    if is_gguf(folder):
        return not _gguf().documents(folder).keys().isdisjoint(names)
    for name in names:
        snapshot.note(folder / name)
    return any((folder / name).is_file() for name in names)


def list_documents(folder: Path) -> list[str]:
    """The names of the task's files that are there."""
    if is_gguf(folder):
        return [*_gguf().documents(folder)]
    return [str(file.relative_to(folder)) for each in TASK_FILES for file in folder.glob(each)]


def read_document(
    folder: Path, name: str, charge: Charge | None = None, per_byte: int = 1
) -> bytes:
    """`charge` grows by `per_byte` for each of its bytes, to pay for what is made of them."""
    made: bytes | None = _gguf().read_document(folder, name) if is_gguf(folder) else None
    if charge is not None:
        charge.grow(per_byte * (len(made) if made else (folder / name).stat().st_size))
    return made or (folder / name).read_bytes()


def model_file(path: Path) -> Path:
    """The file itself, or the first kind of model that a folder holds."""
    if not path.is_dir():
        return path
    found = [path / name for name in MODEL_FILES if (path / name).is_file()][:1]
    found = found or sorted(path.glob("*.onnx"))
    has_weights = any((path / name).is_file() for name in (SINGLE_WEIGHTS, SHARD_INDEX))
    if not (found or has_weights):
        found = [path / name for name in gguf_models(each.name for each in path.iterdir())]
    if len(found) != 1 and (path / CONFIG_FILE).is_file():
        if not has_weights and (export := exported_file(path)):
            return export
        if has_weights or not found:
            return path / CONFIG_FILE
    found = found or sorted(path.glob("*.json"))
    if len(found) != 1:
        raise ModelError(
            f"{path}: expected a folder with {' or '.join(MODEL_FILES)}, "
            f"with {CONFIG_FILE} and {SINGLE_WEIGHTS}, or with one .gguf file"
        )
    return found[0]


def exported_file(folder: Path) -> Path | None:
    """The ONNX export that a hub repository keeps beside its checkpoint."""
    export = folder / _ONNX_FOLDER / "model.onnx"
    return export if export.is_file() else None


def task_folder(file: Path) -> Path | None:
    """The folder with a model file's tokenizer or preprocessor: its own, or the one above onnx/."""
    if is_gguf(file):
        return file.absolute()
    folder = file.absolute().parent
    # An export may have copies of some of those files, but the pooling's are only above it.
    candidates = [folder.parent, folder] if folder.name == _ONNX_FOLDER else [folder]
    for each in candidates:
        if any((each / name).is_file() for name in TOKENIZER_FILES + PREPROCESSOR_FILES):
            return each
    return None
