"""The `check` command."""

from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import primserve
from primserve import formats
from primserve.bench.compare import Entry, compare_engines, difference
from primserve.cli.options import (
    INPUTS_HELP,
    ModelPath,
    Sizes,
    parse_sizes,
    random_inputs,
    read_inputs,
)
from primserve.cli.tables import describe_shapes
from primserve.native import Array

_CANNOT_RUN, _DIFFERS = 1, 3


def _difference_from_onnxruntime(
    path: Path, inputs: dict[str, Array], outputs: list[Array]
) -> float | str:
    """Or why there is none to give."""
    if path.suffix.lower() != ".onnx":
        return "it reads only ONNX files"
    if not find_spec("onnxruntime"):
        return "it is not installed"
    try:
        (theirs,) = compare_engines(path, inputs, [Entry("onnxruntime", 1)], turns=0)
    except primserve.Error:
        return "it could not run the model"
    return difference(outputs, theirs.outputs)


def check(
    path: ModelPath,
    sizes: Sizes = None,
    inputs: Annotated[
        Path | None, typer.Option(help=f"{INPUTS_HELP} Default: random floats.")
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(
            min=0, help="The difference to allow, as a share of an output's largest value."
        ),
    ] = 1e-3,
) -> None:
    """Tell whether a model works. The status is 1 if not, and 3 if ONNX Runtime disagrees."""
    path = formats.find_model_file(path)
    ops = formats.list_ops(path)
    unsupported = Counter(kind for kind, is_supported in ops if not is_supported)
    typer.echo(f"ops: {len(ops)}, of which {unsupported.total()} are unsupported")
    for kind, count in unsupported.most_common():
        typer.echo(f"  {kind}: {count}")
    try:
        model = primserve.load(path)
        given = read_inputs(inputs, model) if inputs else random_inputs(model, parse_sizes(sizes))
        outputs = list(model.run(given).values())
    except primserve.Error as error:
        typer.echo(f"runs: no. {error}")
        raise typer.Exit(_CANNOT_RUN) from None
    typer.echo(f"runs: yes, on {describe_shapes(given)}")
    obstacle = model.batching_obstacle
    typer.echo(f"requests can be batched: {f'no, {obstacle}' if obstacle else 'yes'}")
    found = _difference_from_onnxruntime(path, given, outputs)
    if isinstance(found, str):
        typer.echo(f"difference from ONNX Runtime: unknown, since {found}")
        return
    typer.echo(f"difference from ONNX Runtime: {found:.1e} ({tolerance:g} is allowed)")
    if not found <= tolerance:
        raise typer.Exit(_DIFFERS)
