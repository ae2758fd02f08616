"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from primserve.cli import hub
from primserve.errors import InputError
from primserve.formats import numpy_files
from primserve.formats.json_text import parse_json
from primserve.native import Array
from primserve.runtime import Model
from primserve.runtime.inputs import input_arrays


def model_path(text: str) -> Path:
    return hub.download(text).file if text.startswith(hub.SCHEME) else Path(text)


ModelPath = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        parser=model_path,
        help="A .json or .onnx file, a folder that holds one, or hf://OWNER/NAME.",
    ),
]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: all the cores that we may use.")]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="The size of a free dimension. Repeatable."),
]
INPUTS_HELP = (
    'A JSON request ({"inputs": {...}}), an .npz file, or an .npy file for a single input.'
)


def parse_sizes(sizes: list[str] | None) -> dict[str, int]:
    pairs = [size.rpartition("=") for size in sizes or ()]
    for name, _, value in pairs:
        if not name or not value.isdecimal():
            raise typer.BadParameter("expected NAME=SIZE, such as batch=8", param_hint="--dim")
    return {name: int(value) for name, _, value in pairs}


def read_inputs(path: Path, model: Model) -> dict[str, Array]:
    return input_arrays(_read(path, model), {info.name: info.dtype for info in model.inputs})


def _read(path: Path, model: Model) -> dict[str, Any]:
    if path.suffix.lower() not in (".npy", ".npz"):
        request = parse_json(path.read_bytes(), InputError)
        if not isinstance(request, dict) or not isinstance(request.get("inputs"), dict):
            raise InputError(f'{path}: expected {{"inputs": {{NAME: VALUES, ...}}}}')
        return dict(request["inputs"])
    data = path.read_bytes()
    if data.startswith(numpy_files.NPZ_MAGIC):
        return numpy_files.read_npz(data)
    if len(model.inputs) != 1:
        raise InputError(f"{path} holds one array, but the model has {len(model.inputs)} inputs")
    return {model.inputs[0].name: numpy_files.read_npy(data)}
