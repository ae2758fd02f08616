"""Reading and writing models."""

from pathlib import Path

from primserve.errors import ModelError
from primserve.graph.graph import Graph, blame

MODEL_FILES = ("model.json", "model.onnx")


def find_model_file(path: Path) -> Path:
    """The file itself, or the model that a folder holds."""
    if not path.is_dir():
        return path
    found = [path / name for name in MODEL_FILES if (path / name).is_file()][:1]
    found = found or sorted(path.glob("*.onnx")) or sorted(path.glob("*.json"))
    if len(found) != 1:
        raise ModelError(f"{path}: expected a folder with {' or '.join(MODEL_FILES)}")
    return found[0]


def read(path: Path, max_ops: int | None = None) -> Graph:
    """The weights stay in their file until the graph is compiled."""
    # Each reader is imported on first use, since its libraries take a while to load.
    try:
        path = find_model_file(path)
        with blame(path.name):
            if path.suffix.lower() == ".json":
                from primserve.formats.network import read_network

                return read_network(path, max_ops)
            if path.suffix.lower() == ".onnx":
                from primserve.formats.onnx import read_onnx

                return read_onnx(path, max_ops)
            path.stat()
            raise ModelError("expected a .json or .onnx file")
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
