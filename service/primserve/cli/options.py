"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from primserve.cli import hub
from primserve.errors import Error
from primserve.ledger import Charge
from primserve.native import Array
from primserve.runtime import Model
from primserve.serving.settings import FPMATH_HELP
from primserve.tensors import inputs as tensors


def model_path(text: str) -> Path:
    return hub.download(text).file if text.startswith(hub.SCHEME) else Path(text)


ModelPath = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        parser=model_path,
        help="A checkpoint's folder, a .json, .onnx or .gguf file, or hf://OWNER/NAME.",
    ),
]
Threads = Annotated[
    int | None, typer.Option(min=1, help="Default: the physical cores that we may use.")
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="The size of a free dimension. Repeatable."),
]
Fpmath = Annotated[Literal["f32", "bf16"], typer.Option(help=FPMATH_HELP)]
OutputFolder = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a network that is there.")]
INPUTS_HELP = (
    'A JSON request ({"inputs": {...}}), an .npz file, or an .npy file for a single input.'
)


def parse_sizes(sizes: list[str] | None) -> dict[str, int]:
    pairs = [size.rpartition("=") for size in sizes or ()]
    for name, _, value in pairs:
        if not name or not value.isdecimal():
            raise typer.BadParameter("expected NAME=SIZE, such as batch=8", param_hint="--dim")
    return {name: int(value) for name, _, value in pairs}


def refuse_to_replace(folder: Path, force: bool) -> None:
    from primserve.formats.saving import SAVED_FILES

    if not force and (taken := [name for name in SAVED_FILES if (folder / name).exists()]):
        raise Error(f"{folder / taken[0]} exists; pass --force to replace it")


def random_inputs(model: Model, sizes: dict[str, int]) -> dict[str, Array]:
    return model.sampler.random(next(model.sampler.trial_sizes(sizes)))


def read_inputs(path: Path, model: Model) -> dict[str, Array]:
    """A file holds what the infer route takes, in any size."""
    expected = {info.name: info for info in (*model.inputs, *model.optional_inputs)}
    return tensors.read_inputs(expected, path.read_bytes(), Charge())
