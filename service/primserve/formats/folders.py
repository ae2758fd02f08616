"""Which files make up a model, in a folder as Hugging Face's libraries save it."""

from pathlib import Path

from primserve.errors import ModelError
from primserve.formats import snapshot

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


def holds(folder: Path, *names: str) -> bool:
    """Whether any of the files is there. A load then notices if one comes or goes."""
    for name in names:
        snapshot.note(folder / name)
    return any((folder / name).is_file() for name in names)


def model_file(path: Path) -> Path:
    """The file itself, or the first kind of model that a folder holds."""
    if not path.is_dir():
        return path
    found = [path / name for name in MODEL_FILES if (path / name).is_file()][:1]
    found = found or sorted(path.glob("*.onnx"))
    if len(found) != 1 and (path / CONFIG_FILE).is_file():
        has_weights = any((path / name).is_file() for name in (SINGLE_WEIGHTS, SHARD_INDEX))
        if not has_weights and (export := exported_file(path)):
            return export
        if has_weights or not found:
            return path / CONFIG_FILE
    found = found or sorted(path.glob("*.json"))
    if len(found) != 1:
        raise ModelError(
            f"{path}: expected a folder with {' or '.join(MODEL_FILES)}, "
            f"or with {CONFIG_FILE} and {SINGLE_WEIGHTS}"
        )
    return found[0]


def exported_file(folder: Path) -> Path | None:
    """The ONNX export that a hub repository keeps beside its checkpoint."""
    export = folder / _ONNX_FOLDER / "model.onnx"
    return export if export.is_file() else None


def task_folder(file: Path) -> Path | None:
    """The folder with a model file's tokenizer or preprocessor: its own, or the one above onnx/."""
    folder = file.absolute().parent
    # An export may have copies of some of those files, but the pooling's are only above it.
    candidates = [folder.parent, folder] if folder.name == _ONNX_FOLDER else [folder]
    for each in candidates:
        if any((each / name).is_file() for name in TOKENIZER_FILES + PREPROCESSOR_FILES):
            return each
    return None
