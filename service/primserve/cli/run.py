"""The `run` command."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import primserve
from primserve.cli.options import INPUTS_HELP, Fpmath, ModelPath, Threads, read_inputs
from primserve.errors import InputError
from primserve.tensors.numpy_files import write_npz

_TENSOR_SUFFIXES = (".json", ".npz", ".npy")
_FILE_SUFFIXES = (*_TENSOR_SUFFIXES, ".txt", ".jpg", ".jpeg", ".png")
_HELP = f"{INPUTS_HELP} Or texts, .txt files with a text on each line, or image files."


def read_lines(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").rstrip().split("\n")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8: {error}") from None
    for number, line in enumerate(lines, 1):
        # Skipping it would put the results out of step with the lines.
        if not line.strip():
            raise InputError(f"{path}: line {number} is empty")
    return lines


def _is_file(argument: str) -> bool:
    """A mistyped file's name must not pass for a text."""
    if argument.lower().endswith(_FILE_SUFFIXES) and len(argument.split()) == 1:
        return True
    return os.path.exists(argument) and not os.path.isdir(argument)  # noqa: PTH110, PTH112


def _is_tensors(argument: str, task: primserve.TaskInfo | None) -> bool:
    if task and task.takes_images:
        return argument.lower().endswith(_TENSOR_SUFFIXES)
    return _is_file(argument) and not (task and argument.lower().endswith(".txt"))


def _read(argument: str, task: primserve.TaskInfo | None) -> Sequence[object]:
    if task and task.takes_images:
        return [Path(argument)]
    return read_lines(Path(argument)) if _is_file(argument) else [argument]


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _refuse(options: dict[str, Any], why: str) -> None:
    for name in _given(options):
        raise InputError(f"--{name.replace('_', '-')} does not apply: {why}")


def _answer(
    model: primserve.Model, inputs: list[Any], truncate: bool, options: dict[str, Any]
) -> dict[str, Any]:
    kind = model.task.kind if model.task else "embedding"  # which will say why it cannot

    def take(*names: str) -> dict[str, Any]:
        taken = {name: options.pop(name) for name in names}
        _refuse(options, f"the model does {kind}")
        return _given(taken) | {"truncate": truncate}

    if kind.endswith("embedding"):
        return {"embeddings": model.embed(inputs, **take("prompt_name", "dimensions"))}
    if kind == "reranking" and options["query"] is not None:
        return {"scores": model.rerank(documents=inputs, **take("query"))}
    return {"results": model.classify(inputs, **take("top_k"))}


def run(
    path: ModelPath,
    inputs: Annotated[list[str], typer.Argument(help=_HELP)],
    query: Annotated[str | None, typer.Option(help="What a reranker scores the texts for.")] = None,
    prompt_name: Annotated[str | None, typer.Option(help="One of the model's prompts.")] = None,
    dimensions: Annotated[int | None, typer.Option(min=1, help="Shorten the vectors.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Only the best labels.")] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut over-long texts.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="An .npz or .json file. Default: print JSON."),
    ] = None,
    threads: Threads = None,
    fpmath: Fpmath = "f32",
) -> None:
    """Run a model once, on tensors, texts or images."""
    from primserve.tensors.json_writer import write_whole

    model = primserve.load(path, threads, fpmath=fpmath)
    options = {"query": query, "prompt_name": prompt_name, "dimensions": dimensions, "top_k": top_k}
    if tensors := [each for each in inputs if _is_tensors(each, model.task)]:
        if len(inputs) > 1:
            raise InputError(f"{tensors[0]} is read as tensors, so it must be the only input")
        _refuse(options, f"{tensors[0]} is read as tensors")
        arrays = model.run(read_inputs(Path(tensors[0]), model))
        results: dict[str, Any] = {"outputs": arrays}
    else:
        given = [each for argument in inputs for each in _read(argument, model.task)]
        arrays = results = _answer(model, given, truncate, options)
    if output and output.suffix.lower() == ".npz":
        if "results" in results:
            raise InputError("labels are not arrays; write them to a .json file")
        output.write_bytes(write_npz(arrays))
    elif output:
        output.write_bytes(write_whole(results) + b"\n")
    else:
        typer.echo(write_whole(results))
