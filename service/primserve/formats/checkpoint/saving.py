"""Saves a model as network JSON, with the files that say what its task is."""

from pathlib import Path

from primserve.errors import Error, ModelError
from primserve.formats import find_model_file
from primserve.formats.checkpoint.modules import module_files
from primserve.formats.checkpoint.task import read_task
from primserve.formats.folders import holds, is_whole_model, list_documents, read_document
from primserve.formats.saving import write_network
from primserve.graph.graph import Graph


def _matching(folder: Path) -> set[Path]:
    return {*map(Path, list_documents(folder))}


def check_output(graph: Graph, source: Path, output: Path, force: bool) -> Path | None:
    """Fails if saving would replace another model's settings. Returns the folder to copy from."""
    try:
        task = read_task(source, [each.name for each in graph.inputs], graph.outputs)
    except ModelError:
        # An export whose folder gives it no task that we can do is saved for its tensors.
        if is_whole_model(find_model_file(source)):
            raise
        return None
    if task is None or task.folder.resolve() == output.resolve():
        return None
    if not force and (earlier := _matching(output)):
        raise Error(f"{output / min(earlier)} exists; pass --force to replace it")
    return task.folder


def save_model(graph: Graph, source: Path, output: Path, force: bool) -> Path:
    """`source` is where the graph was read from. Returns the path of the saved JSON file."""
    if (folder := check_output(graph, source, output, force)) is None:
        return write_network(graph, output)
    names = _matching(folder) | {*map(Path, module_files(folder))}
    files = {name: read_document(folder, str(name)) for name in names if holds(folder, str(name))}
    saved = write_network(graph, output)
    # Another model's settings, if they stayed, would be taken for this one's.
    for name in _matching(output):
        (output / name).unlink()
    for name, content in files.items():
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_bytes(content)
    return saved
