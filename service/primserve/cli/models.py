"""The commands that work on one model file."""

from collections import Counter

import typer

import primserve
from primserve import formats
from primserve.cli.options import (
    Force,
    Fpmath,
    ModelPath,
    OutputFolder,
    Sizes,
    Threads,
    parse_sizes,
    refuse_to_replace,
)
from primserve.cli.tables import describe_shapes, print_table
from primserve.graph.lowering import result_role
from primserve.graph.ops.markers import WildcardError


def import_model(path: ModelPath, output: OutputFolder, force: Force = False) -> None:
    """Save an ONNX model or a checkpoint as network JSON with safetensors weights."""
    from primserve.formats.checkpoint import save_model

    refuse_to_replace(output, force)
    typer.echo(save_model(formats.read(path), path, output, force))


def inspect(
    path: ModelPath, sizes: Sizes = None, threads: Threads = None, fpmath: Fpmath = "f32"
) -> None:
    """Show a model's ops, its inputs and outputs, and the primitives that it compiles to."""
    kinds = Counter(kind for kind, _ in formats.list_ops(path))
    typer.echo(f"Ops: {', '.join(f'{kind} ({count})' for kind, count in kinds.most_common())}\n")
    try:
        model = primserve.load(path, threads, fpmath=fpmath)
    except WildcardError as error:
        typer.echo(f"It does not compile. {error}")
        return
    tensors = [*(("input", t) for t in model.inputs), *(("output", t) for t in model.outputs)]
    print_table(
        f"{path}: {model.memory['weights'] / 1e6:.1f} MB of weights, {model.precision}",
        ["Kind", "Name", "Type", "Shape"],
        [(kind, t.name, t.dtype, f"[{', '.join(map(str, t.shape))}]") for kind, t in tensors],
    )
    inputs = model.sample_inputs(parse_sizes(sizes))
    print_table(
        f"Stream for {describe_shapes(inputs)}",
        ["Name", "Primitive", "Implementation", "Result", "Layout", "Post-ops"],
        [
            (
                s.name,
                s.primitive,
                s.implementation,
                s.shapes[result_role(s.shapes)],
                s.layouts[result_role(s.layouts)],
                " ".join(s.post_ops),
            )
            for s in model.profile(inputs, runs=1)
        ],
    )
