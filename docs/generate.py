"""Prints docs/ops.md from the registries. `make docs` runs this."""

import inspect
import json
import textwrap
from dataclasses import MISSING, fields

import primserve.formats.onnx  # noqa: F401  (fills both registries)
from primserve.formats.onnx.node import CONVERTERS
from primserve.graph.op import REGISTRY, Op

_INTRODUCTION = """# Ops

`make docs` writes this page from the code.

## Network JSON

Names, attributes and defaults follow the oneDNN Graph specification, with more ops for what real
models need. Windows are channels last (`NXC`) by default; strides and dilations default to 1, and
pads to 0. Two-input ops broadcast as NumPy does. An attribute that is a size may be a string:
an expression of free dimensions, with `+ - * //`, `min`, `max` and `broadcast`. In it, a name that
is no identifier goes in quotes: `2*'batch size'`.

| Op | Inputs | Attributes (required in bold) | Result |
|---|---|---|---|"""


def _row(name: str, op: type[Op]) -> str:
    least, most = op.arity
    attributes = [
        f"**{each.name}**" if each.default is MISSING else f"{each.name}={json.dumps(each.default)}"
        for each in fields(op)
    ]
    meaning = (inspect.getdoc(op) or "").replace("\n\n", ". ").replace("\n", " ")
    meaning = meaning.replace("|", "\\|")
    inputs = least if least == most else f"{least} to {most}"
    return f"| {name} | {inputs} | {', '.join(attributes)} | {meaning} |"


def page() -> str:
    rows = [_row(name, op) for name, op in sorted(REGISTRY.items())]
    operators = textwrap.fill(", ".join(sorted(CONVERTERS)), 100)
    return "\n".join([_INTRODUCTION, *rows, "", "## ONNX operators", "", operators, ""])


if __name__ == "__main__":
    print(page(), end="")
