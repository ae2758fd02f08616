"""Saves a model as network JSON, with the files that say what its task is."""

from pathlib import Path

from primserve.errors import Error
from primserve.formats.checkpoint.modules import module_files
from primserve.formats.checkpoint.task import read_task
from primserve.formats.folders import TASK_FILES
from primserve.formats.saving import write_network
from primserve.graph.graph import Graph


def _matching(folder: Path) -> set[Path]:
    return {file.relative_to(folder) for pattern in TASK_FILES for file in folder.glob(pattern)}


def save_model(graph: Graph, source: Path, output: Path, force: bool) -> Path:
    """`source` is where the graph was read from. Returns the path of the saved JSON file."""
    task = read_task(source, [each.name for each in graph.inputs], graph.outputs)
    if task is None or task.folder.resolve() == output.resolve():
        return write_network(graph, output)
    if (earlier := sorted(_matching(output))) and not force:
        raise Error(f"{output / earlier[0]} exists; pass --force to replace it")
    names = _matching(task.folder) | {*map(Path, module_files(task.folder))}
    files = {n: (task.folder / n).read_bytes() for n in names if (task.folder / n).is_file()}
    saved = write_network(graph, output)
    # Another model's settings, if they stayed, would be taken for this one's.
    for name in earlier:
        (output / name).unlink()
    for name, content in files.items():
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_bytes(content)
    return saved
