"""Writes a graph as network JSON with safetensors weights."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from primserve.formats.network_schema import constraint_entry, op_attributes
from primserve.graph.checks import Checks
from primserve.graph.graph import Graph
from primserve.graph.op import Op
from primserve.graph.ops.layout import Reorder
from primserve.graph.ops.multi_output import Result
from primserve.graph.tensor import Input, Tensor, check_shape

SAVED_FILES = _NETWORK_FILE, _WEIGHTS_FILE = "model.json", "weights.safetensors"


def _free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += f"~{len(taken)}"
    taken.add(name)
    return name


def _unique_names(graph: Graph, tensors: list[Tensor]) -> dict[Tensor, str]:
    names = {tensor: tensor.name for tensor in graph.inputs}
    for name, tensor in graph.outputs.items():
        names.setdefault(tensor, name)
    taken = {*names.values(), *graph.outputs, "__metadata__"}
    for tensor in tensors:
        if tensor not in names:
            names[tensor] = _free_name(tensor.name or "tensor", taken)
    return names


def _ops(graph: Graph, tensors: list[Tensor], names: dict[Tensor, str]) -> list[dict[str, Any]]:
    ops: list[dict[str, Any]] = []

    def add(op: Op, inputs: Sequence[Tensor], outputs: list[str]) -> None:
        entry = {"op": str(op), "inputs": [names[each] for each in inputs], "outputs": outputs}
        ops.append(entry | ({"attrs": attrs} if (attrs := op_attributes(op)) else {}))

    # The results of each multi-output op, by index. A duplicate of the op starts another set.
    siblings: defaultdict[tuple[Op, tuple[Tensor, ...]], list[dict[int, str]]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(op := tensor.op, Result):
            sets = siblings[op.base, tensor.inputs]
            if not sets or op.index in sets[-1]:
                sets.append({})
            sets[-1][op.index] = names[tensor]
        elif not tensor.is_constant and not isinstance(op, Input):
            add(op, tensor.inputs, [names[tensor]])
    taken = {*names.values(), *graph.outputs}
    for (base, inputs), sets in siblings.items():
        for each in sets:
            add(
                base,
                inputs,
                [each.get(i) or _free_name("unused", taken) for i in range(max(each) + 1)],
            )
    for name, tensor in graph.outputs.items():
        if names[tensor] != name:
            add(Reorder(), [tensor], [name])
    return ops


def _constraints(graph: Graph, tensors: list[Tensor]) -> list[dict[str, Any]]:
    """Returns the constraints that reading the saved ops would not derive again."""
    check = Checks()
    for tensor in tensors:
        if tensor.inputs:
            check_shape(check, tensor.op.infer(check, *tensor.inputs).shape)
    implied = {each.condition for each in check.deferred}
    required = graph.all_constraints().items()
    return [constraint_entry(r, name) for r, name in required if r.condition not in implied]


def write_network(graph: Graph, folder: Path) -> Path:
    """Saves a graph that no pass has touched. Returns the path of its JSON file."""
    tensors = graph.tensors()
    names = _unique_names(graph, tensors)
    ops, required = _ops(graph, tensors, names), _constraints(graph, tensors)
    inputs = [
        {
            "name": t.name,
            "dtype": t.dtype,
            "shape": [d if isinstance(d, int) else d.text for d in t.shape],
        }
        for t in graph.inputs
    ]

    def lines(items: list[Any]) -> str:
        return ",".join(f"\n  {json.dumps(item)}" for item in items)

    optional = f' "requirements": [{lines(required)}],\n' if required else ""
    text = (
        f'{{"format": 1,\n "name": {json.dumps(graph.name)},\n "inputs": [{lines(inputs)}],\n'
        f' "weights": "{_WEIGHTS_FILE}",\n "ops": [{lines(ops)}],\n{optional}'
        f' "outputs": {json.dumps(list(graph.outputs))}}}\n'
    )
    weights = {names[each]: np.array(each.value, order="C") for each in tensors if each.is_constant}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _WEIGHTS_FILE).write_bytes(safetensors.numpy.save(weights))
    (folder / _NETWORK_FILE).write_text(text, encoding="utf-8")
    return folder / _NETWORK_FILE
