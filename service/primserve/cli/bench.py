"""The `bench` command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import primserve
from primserve import formats
from primserve.bench.compare import Entry, compare_engines, installed_peers
from primserve.bench.worker import latencies
from primserve.cli.options import (
    INPUTS_HELP,
    Fpmath,
    ModelPath,
    Sizes,
    Threads,
    parse_sizes,
    read_inputs,
)
from primserve.cli.tables import describe_shapes, print_table
from primserve.graph.lowering import result_role
from primserve.native import Engine


def _print_profile(steps: list[primserve.StepProfile], peak: float) -> None:
    """Steps that differ only in their weights share a row."""
    groups: dict[tuple[str, ...], list[primserve.StepProfile]] = {}
    for step in steps:
        shapes = (
            "x".join(map(str, step.shapes.get(role, ())))
            for role in ("weights", result_role(step.shapes))
        )
        post_ops = " ".join(name.partition("_")[2] for name in step.post_ops)
        groups.setdefault((step.primitive, step.implementation, *shapes, post_ops), []).append(step)
    total = sum(step.milliseconds for step in steps)

    def row(labels: tuple[str, ...], members: list[primserve.StepProfile]) -> tuple[object, ...]:
        time, flops = sum(s.milliseconds for s in members), sum(s.flops for s in members)
        rate = flops / time * 1e3 if time else 0
        speed = (f"{rate / 1e9:.0f}", f"{rate / peak:.0%}") if rate else ("", "")
        return (*labels, len(members), f"{time:.3f}", f"{time / (total or 1):.1%}", *speed)

    slowest_first = sorted(groups.items(), key=lambda group: -sum(s.milliseconds for s in group[1]))
    print_table(
        f"Measured peak: {peak / 1e9:.0f} GFLOP/s. Operations that are saved count as done.",
        [
            "Primitive",
            "Implementation",
            "Weights",
            "Result",
            "Post-ops",
            ">Count",
            ">ms",
            ">Share",
            ">GFLOP/s",
            ">Of peak",
        ],
        [*(row(*group) for group in slowest_first), row(("all", "", "", "", ""), steps)],
    )


def _print_comparison(path: Path, inputs: Mapping[str, Any], own: Entry, seconds: float) -> None:
    turns = 7
    entries = [own, *(Entry(engine, own.threads) for engine in installed_peers())]
    ours, *_ = results = compare_engines(path, inputs, entries, turns, seconds / turns)
    print_table(
        f"Each engine in its own process, in {turns} turns",
        ["Engine", ">Median, ms", ">Over ours", ">Load, ms", ">Peak memory, MB", ">Difference"],
        [
            (
                f"{each.engine} {each.version.partition('-')[0]}",
                f"{each.latency * 1e3:.3f}",
                f"{ours.speedup_over(each):.2f}",
                f"{each.load_seconds * 1e3:.0f}",
                f"{each.peak_bytes / 1e6:.0f}",
                f"{ours.difference_from(each):.0e}",
            )
            for each in results
        ],
    )


def bench(
    path: ModelPath,
    sizes: Sizes = None,
    inputs: Annotated[Path | None, typer.Option(help=f"{INPUTS_HELP} Default: ones.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time for.")] = 3.0,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also time ONNX Runtime and OpenVINO.")
    ] = False,
    threads: Threads = None,
    fpmath: Fpmath = "f32",
) -> None:
    """Time a model, and each of its primitives."""
    path = formats.find_model_file(path)
    if compare and path.suffix.lower() != ".onnx":
        raise primserve.Error("--compare needs an ONNX file, since the peers read no other")
    if compare and not installed_peers():
        raise primserve.Error("--compare needs onnxruntime or openvino: install the `bench` extra")
    model, engine = primserve.load(path, threads, fpmath=fpmath), Engine(threads)
    arrays = read_inputs(inputs, model) if inputs else model.sample_inputs(parse_sizes(sizes))
    times = np.array(latencies(lambda: model.run(arrays), seconds)) * 1e3
    print_table(
        f"{describe_shapes(arrays)}; {engine.isa}, {engine.threads} threads",
        [">Runs", ">Fastest, ms", ">Median", ">90%", ">99%", ">Slowest"],
        [(len(times), *(f"{time:.3f}" for time in np.percentile(times, [0, 50, 90, 99, 100])))],
    )
    _print_profile(model.profile(arrays, runs=min(len(times), 25)), engine.measure_peak())
    if compare:
        _print_comparison(path, arrays, Entry("primserve", engine.threads, fpmath=fpmath), seconds)
