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
_HELP += " A model that generates text takes a whole .txt file as one prompt."
_TOP_K_HELP = "Only the best labels, or sample from only the best tokens."


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8: {error}") from None


def read_lines(path: Path) -> list[str]:
    lines = read_text(path).rstrip().split("\n")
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
    if not _is_file(argument):
        return [argument]
    is_whole = task and task.kind == "generation"
    return [read_text(Path(argument))] if is_whole else read_lines(Path(argument))


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _refuse(options: dict[str, Any], why: str) -> None:
    for name in _given(options):
        raise InputError(f"--{name.replace('_', '-')} does not apply: {why}")


def _generate(
    model: primserve.Model, texts: list[str], options: dict[str, Any], is_printed: bool
) -> dict[str, Any]:
    """A model with a chat template answers each text, and any other continues it."""
    system, is_raw = options.pop("system", None), options.pop("raw", False)
    is_chat = model.prompter.has_chat_template and not is_raw
    if system is not None and not is_chat:
        raise InputError("--system does not apply: the text is continued, with no chat template")
    opening = [] if system is None else [{"role": "system", "content": system}]
    prompts = [[*opening, {"role": "user", "content": t}] if is_chat else t for t in texts]
    if not is_printed:
        return {"results": [vars(model.generate(each, **options)) for each in prompts]}
    for prompt in prompts:
        for piece in model.stream(prompt, **options):
            typer.echo(piece, nl=False)
        typer.echo()
    return {}


def _answer(
    model: primserve.Model,
    inputs: list[Any],
    truncate: bool,
    options: dict[str, Any],
    is_printed: bool,
) -> dict[str, Any]:
    """Empty if the answer has been printed already."""
    kind = model.task.kind if model.task else "embedding"  # which will say why it cannot

    def take(*names: str) -> dict[str, Any]:
        taken = {name: options.pop(name) for name in names}
        _refuse(options, f"the model does {kind}")
        return _given(taken) | {"truncate": truncate}

    if kind == "generation":
        taken = take("system", "raw", "max_tokens", "temperature", "top_k", "seed")
        _refuse({"truncate": taken.pop("truncate") or None}, "a prompt is never cut")
        return _generate(model, inputs, taken, is_printed)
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
    top_k: Annotated[int | None, typer.Option(min=1, help=_TOP_K_HELP)] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut over-long texts.")] = False,
    system: Annotated[str | None, typer.Option(help="A chat model's system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat.")] = False,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Of a generated answer.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="An .npz or .json file. Default: print JSON, or generated text."
        ),
    ] = None,
    threads: Threads = None,
    fpmath: Fpmath = "f32",
) -> None:
    """Run a model once, on tensors, texts or images."""
    from primserve.tensors.json_writer import write_whole

    model = primserve.load(path, threads, fpmath=fpmath)
    options: dict[str, Any] = {"query": query, "prompt_name": prompt_name, "dimensions": dimensions}
    options |= {"system": system, "raw": raw or None, "max_tokens": max_tokens}
    options |= {"temperature": temperature, "top_k": top_k, "seed": seed}
    if tensors := [each for each in inputs if _is_tensors(each, model.task)]:
        if len(inputs) > 1:
            raise InputError(f"{tensors[0]} is read as tensors, so it must be the only input")
        _refuse(options, f"{tensors[0]} is read as tensors")
        arrays = model.run(read_inputs(Path(tensors[0]), model))
        results: dict[str, Any] = {"outputs": arrays}
    else:
        given = [each for argument in inputs for each in _read(argument, model.task)]
        arrays = results = _answer(model, given, truncate, options, is_printed=not output)
    if output and output.suffix.lower() == ".npz":
        if "results" in results:
            raise InputError("labels and texts are not arrays; write them to a .json file")
        output.write_bytes(write_npz(arrays))
    elif output:
        output.write_bytes(write_whole(results) + b"\n")
    elif results:
        typer.echo(write_whole(results))
