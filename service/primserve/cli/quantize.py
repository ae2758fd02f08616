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
from primserve.cli.run import read_lines, read_text
from primserve.cli.tables import describe_shapes, print_table
from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.ops.indexing import Gather
from primserve.native import Array
from primserve.tasks.generation.requests import Generate

_SAMPLES_HELP = (
    "Typical inputs: a JSON request, an .npz or .npy file, a .txt file with a text on each line, "
    "an image, or a folder of those."
)
_TENSOR_SUFFIXES = (".json", ".npy", ".npz")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")

# A file of many samples runs this many at a time, where that cannot change an answer.
_ROWS = 8


def _read_samples(path: Path, model: primserve.Model) -> Iterator[dict[str, Array]]:
    from primserve.quantization.samples import prepared, prepared_texts

    own: tuple[str, ...] = ()
    if model.task:
        own = _IMAGE_SUFFIXES if model.task.takes_images else (".txt",)
    files, (*others, last) = [path], (*own, *_TENSOR_SUFFIXES)
    if path.is_dir() and not (
        files := sorted(f for f in path.iterdir() if f.suffix.lower() in (*others, last))
    ):
        raise primserve.InputError(f"{path} holds no {', '.join(others)} or {last} file")
    for file in files:
        lines = read_lines(file) if file.suffix.lower() == ".txt" in own else []
        try:
            if file.suffix.lower() in own:
                yield from prepared_texts(model, lines) if lines else prepared(model, [file])
                continue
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


def _report_cosines(
    before: primserve.Model, after: primserve.Model, samples: list[dict[str, Array]], output: str
) -> None:
    a, b = (np.vstack([m.run(each)[output] for each in samples]) for m in (before, after))
    cosines = np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)).clip(1e-30)
    typer.echo(f"Cosine to f32: {cosines.mean():.4f} on average, {cosines.min():.4f} at the least")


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


def _quantize_decoder(
    before: primserve.Model, path: Path, output: Path, bits: int, samples: Path | None, force: bool
) -> None:
    from primserve.formats.checkpoint import save_model
    from primserve.quantization.blocks import quantize_blocks
    from primserve.quantization.perplexity import perplexity
    from primserve.quantization.samples import prepared_texts, usual_texts

    graph = quantize_blocks(path, bits)
    spec, measured_on = before.description.spec, "the samples" if samples else "built-in texts"
    # The samples are read first, so that a fault in them leaves nothing behind.
    if spec and spec.kind == "embed":
        texts = (
            [*_read_samples(samples, before)] if samples else prepared_texts(before, usual_texts())
        )
    else:
        before.description.check(Generate)
        text = read_text(samples) if samples else "\n".join(usual_texts())
        was, tokens = perplexity(before, text)
    after = primserve.load(saved := save_model(graph, path, output, force))
    sizes = (f"{each.memory['weights'] / 1e6:.1f} MB" for each in (before, after))
    typer.echo(f"{saved}: {after.precision}, from {' of weights to '.join(sizes)}")
    if spec and spec.kind == "embed":
        _report_cosines(before, after, texts, spec.output)
        return
    now, _ = perplexity(after, text)
    typer.echo(
        f"Perplexity on {tokens} tokens of {measured_on}: "
        f"{was:.3f} before, {now:.3f} after ({now / was - 1:+.1%})"
    )


def quantize(
    path: ModelPath,
    output: OutputFolder,
    calibration: Annotated[
        Path | None,
        typer.Option(
            help=f"{_SAMPLES_HELP} Fixes the scales, which each row otherwise finds itself."
        ),
    ] = None,
    samples: Annotated[
        Path | None,
        typer.Option(
            help="The same, only to measure on. Default: built-in texts, or random inputs."
        ),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The error to allow, as a share of an output's length.")
    ] = 0.1,
    bits: Annotated[
        int | None,
        typer.Option(help="Give a decoder's weights 4 or 8 bits, in blocks. Default for one: 8."),
    ] = None,
    sizes: Sizes = None,
    force: Force = False,
) -> None:
    """Save a model with int8 layers, or a decoder with weights of 4 or 8 bits."""
    from primserve import quantization
    from primserve.formats.checkpoint import check_output, save_model
    from primserve.quantization.samples import prepared_texts, usual_texts

    if calibration and samples:
        raise typer.BadParameter(
            "the calibration samples are also measured on", param_hint="--samples"
        )
    if bits not in (None, 4, 8):
        raise typer.BadParameter("expected 4 or 8", param_hint="--bits")
    refuse_to_replace(output, force)
    model, graph, given = primserve.load(path), formats.read(path), calibration or samples
    check_output(graph, path, output, force)
    if bits or (model.task and model.task.kind == "generation"):
        if calibration:
            raise typer.BadParameter("weights in blocks need none", param_hint="--calibration")
        _quantize_decoder(model, path, output, bits or 8, samples, force)
        return
    if given:
        measured_on, inputs = "the samples", [*_read_samples(given, model)]
    elif model.task and not model.task.takes_images and not sizes:
        measured_on, inputs = "built-in texts", prepared_texts(model, usual_texts())
    else:
        measured_on, inputs = "random inputs", [_made_up_sample(model, graph, parse_sizes(sizes))]
    outcome = quantization.quantize(graph, inputs, bool(calibration), tolerance, _progress)
    saved = save_model(outcome.graph, path, output, force)

    typer.echo(
        f"{saved}: {len(outcome.quantized)} layers in int8, and {len(outcome.kept)} kept in f32"
    )
    for name, alone in outcome.kept.items():
        typer.echo(f"  {name}: alone it would make a difference of {alone:.3g}")
    typer.echo(f"Error on {measured_on}: {outcome.difference:.3g} ({tolerance:g} is allowed)")
    after = primserve.load(saved)
    if (spec := model.description.spec) and spec.kind == "embed":
        _report_cosines(model, after, inputs, spec.output)
    typer.echo()
    _report(model, after, inputs[0])
