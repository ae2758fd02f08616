"""Reading and saving models. The module that reads a format offers `read` and `list_ops`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from primserve.errors import ModelError
from primserve.formats import folders, snapshot
from primserve.formats.folders import CONFIG_FILE, MODEL_FILES
from primserve.formats.json_text import PARSED_PER_JSON_BYTE, parse_json
from primserve.graph.dims import Expr
from primserve.graph.graph import Graph, blame
from primserve.ledger import Charge

__all__ = ["MODEL_FILES", "find_model_file", "list_ops", "read"]

_SURROGATE = re.compile("[\ud800-\udfff]")


def _checkpoint() -> Any:
    return import_module("primserve.formats.checkpoint")


def find_model_file(path: Path) -> Path:
    """The file itself, or the model that a folder holds. A checkpoint's is its config.json."""
    file = folders.model_file(path)
    # A checkpoint of a family that we lack may have an ONNX export with it.
    if file == path / CONFIG_FILE and (export := folders.exported_file(path)):
        return file if _checkpoint().is_of_a_known_family(path) else export
    return file


@contextmanager
def _opening(path: Path) -> Iterator[tuple[Path, Any]]:
    """The model's file, and its JSON document if it is one."""
    try:
        path = find_model_file(path)
        snapshot.note(path)
        with blame(path.name):
            if path.suffix.lower() not in (".json", ".onnx", ".gguf"):
                path.stat()
                raise ModelError("expected a .json, .onnx or .gguf file")
            if path.suffix.lower() != ".json":
                yield path, None
                return
            with Charge(path.stat().st_size * PARSED_PER_JSON_BYTE):
                yield path, parse_json(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _reader(path: Path, document: Any) -> Any:
    """Imports the reader's module on first use, since its libraries take a while to load."""
    if (suffix := path.suffix.lower()) != ".json":
        return import_module(f"primserve.formats{suffix}")
    if isinstance(document, dict) and "ops" not in document:
        if "graph" in document:
            return import_module("primserve.formats.onednn")
        if path.name == CONFIG_FILE:
            return _checkpoint()
    return import_module("primserve.formats.network")


def _check_names(graph: Graph) -> None:
    """Half a surrogate pair in JSON, or invalid UTF-8 in ONNX, could not be sent to any client."""
    free = [dim.text for each in graph.inputs for dim in each.shape if isinstance(dim, Expr)]
    for name in (*free, *graph.outputs, *(each.name for each in graph.inputs + graph.tensors())):
        if not isinstance(name, str) or _SURROGATE.search(name):
            raise ModelError(f"the name {name!r} is not valid Unicode")


def read(path: Path, max_ops: int | None = None) -> Graph:
    """The weights stay in their file until the graph is compiled."""
    with _opening(path) as (file, document):
        graph: Graph = _reader(file, document).read(file, document, max_ops)
        if file.suffix.lower() == ".onnx" and (folder := folders.task_folder(file)):
            _checkpoint().add_task_outputs(graph, folder)
        _check_names(graph)
        return graph


def list_ops(path: Path) -> list[tuple[str, bool]]:
    """The kind of each op in a file, and whether we know it. The model need not be loadable."""
    with _opening(path) as (file, document):
        return list(_reader(file, document).list_ops(file, document))
