"""The `quantize` command."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import typer

import primserve
from primserve import formats
from primserve.bench.worker import latencies
from primserve.cli.options import (
    Force,
    ModelPath,
    OutputFolder,
    Sizes,
    parse_sizes,
    random_inputs,
    read_inputs,
    refuse_to_replace,
)
from primserve.cli.tables import describe_shapes, print_table
from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.ops.indexing import Gather
from primserve.native import Array

_SAMPLES_HELP = "A JSON request, an .npz or an .npy file of typical inputs, or a folder of those."

# A file of many samples runs this many at a time, where that cannot change an answer.
_ROWS = 8


def _read_samples(path: Path, model: primserve.Model) -> Iterator[dict[str, Array]]:
    files = [path]
    if path.is_dir() and not (
        files := sorted(f for f in path.iterdir() if f.suffix.lower() in (".json", ".npy", ".npz"))
    ):
        raise primserve.InputError(f"{path} holds no .json, .npy or .npz file")
    for file in files:
        try:
            inputs = read_inputs(file, model)
            model.memory_needed({name: array.shape for name, array in inputs.items()})
        except primserve.InputError as error:
            raise primserve.InputError(f"{file.name}: {error}") from None
        if not all(array.size for array in inputs.values()):
            raise primserve.InputError(f"{file.name} holds no samples")
        if model.batching_obstacle:
            yield inputs
            continue
        for start in range(0, len(next(iter(inputs.values()))), _ROWS):
            yield {name: array[start : start + _ROWS] for name, array in inputs.items()}


def _made_up_sample(
    model: primserve.Model, graph: Graph, sizes: dict[str, int]
) -> dict[str, Array]:
    """With random tokens too, where the model tells how many there are."""
    inputs, random = random_inputs(model, sizes), np.random.default_rng(0)
    counts: dict[str, int] = {}
    for each in graph.tensors():
        if (
            isinstance(each.op, Gather)
            and each.inputs[0].is_constant
            and each.inputs[1] in graph.inputs
        ):
            name, count = each.inputs[1].name, dims.estimate(each.inputs[0].shape[each.op.axis])
            counts[name] = min(counts.get(name, count), count)
    for name, count in counts.items():
        inputs[name][...] = random.integers(count, size=inputs[name].shape)
    return inputs


def _progress(items: Sequence[Any], description: str) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    return track(items, f"{description:<18}", console=Console(stderr=True))


def _report(before: primserve.Model, after: primserve.Model, sample: dict[str, Array]) -> None:
    # They take turns, since a machine's speed drifts.
    turns = [
        [median(latencies(partial(m.run, sample), 0.1)) for m in (before, after)] for _ in range(5)
    ]
    print_table(
        f"On {describe_shapes(sample)}",
        ["Model", ">Weights, MB", ">Median, ms", ">Speed"],
        [
            (
                model.precision,
                f"{model.memory['weights'] / 1e6:.2f}",
                f"{median(turn[i] for turn in turns) * 1e3:.3f}",
                f"{median(turn[0] / turn[i] for turn in turns):.2f}",
            )
            for i, model in enumerate((before, after))
        ],
    )


def quantize(
    path: ModelPath,
    output: OutputFolder,
    calibration: Annotated[
        Path | None, typer.Option(help=f"{_SAMPLES_HELP} Fixes the scales by them.")
    ] = None,
    samples: Annotated[
        Path | None, typer.Option(help="The same, only to measure on. Default: random inputs.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The error to allow, as a share of an output's length.")
    ] = 0.1,
    sizes: Sizes = None,
    force: Force = False,
) -> None:
    """Save a model with int8 layers. Without --calibration, each row finds its own scale."""
    from primserve import quantization
    from primserve.formats.saving import write_network

    if calibration and samples:
        raise typer.BadParameter(
            "the calibration samples are also measured on", param_hint="--samples"
        )
    refuse_to_replace(output, force)
    model, graph, given = primserve.load(path), formats.read(path), calibration or samples
    inputs = (
        [*_read_samples(given, model)]
        if given
        else [_made_up_sample(model, graph, parse_sizes(sizes))]
    )
    outcome = quantization.quantize(graph, inputs, bool(calibration), tolerance, _progress)
    saved = write_network(outcome.graph, output)

    typer.echo(
        f"{saved}: {len(outcome.quantized)} layers in int8, and {len(outcome.kept)} kept in f32"
    )
    for name, alone in outcome.kept.items():
        typer.echo(f"  {name}: alone it would make a difference of {alone:.3g}")
    measured_on = "the samples" if given else "random inputs"
    typer.echo(f"Error on {measured_on}: {outcome.difference:.3g} ({tolerance:g} is allowed)\n")
    _report(model, primserve.load(saved), inputs[0])
