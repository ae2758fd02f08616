"""Writes a graph as network JSON with safetensors weights."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from primserve.formats.network_schema import constraint_entry, op_attributes
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Expr
from primserve.graph.graph import Graph
from primserve.graph.host_types import VARIES
from primserve.graph.op import Op
from primserve.graph.ops.control import ControlOp
from primserve.graph.ops.host import is_on_host
from primserve.graph.ops.layout import Reorder
from primserve.graph.ops.multi_output import Result
from primserve.graph.tensor import Input, Tensor, check_shape, constant
from primserve.native import Array

SAVED_FILES = _NETWORK_FILE, _WEIGHTS_FILE = "model.json", "weights.safetensors"


class _Writer:
    """Names are unique in the whole file, so that every body can refer to the same weights."""

    def __init__(self, graph: Graph) -> None:
        self._taken = {*(each.name for each in graph.inputs), *graph.outputs, "__metadata__"}
        self._constants: dict[Op, str] = {}
        self.weights: dict[str, Array] = {}

    def _free_name(self, name: str) -> str:
        while name in self._taken:
            name += f"~{len(self._taken)}"
        self._taken.add(name)
        return name

    def _name(self, tensor: Tensor, given: str | None) -> str:
        if tensor.op in self._constants:
            return self._constants[tensor.op]
        name = given or self._free_name(tensor.name or "tensor")
        if tensor.is_constant:
            self._constants[tensor.op], self.weights[name] = name, np.array(tensor.value, order="C")
        return name

    def input(self, tensor: Tensor, default: Array | None) -> dict[str, Any]:
        entry = _input_entry(tensor, tensor.name, str)
        if default is not None:
            entry["default"] = self._name(
                constant(default), self._free_name(f"{tensor.name}.default")
            )
        return entry

    def entries(self, graph: Graph, inputs: list[str], outputs: list[str]) -> dict[str, list[Any]]:
        """The graph's ops and so on, with these names for its inputs and outputs."""
        tensors, results = graph.tensors(), [*zip(outputs, graph.outputs.values(), strict=True)]
        wished = {tensor: name for name, tensor in reversed(results)}
        names = dict(zip(graph.inputs, inputs, strict=True))
        names |= {each: self._name(each, wished.get(each)) for each in tensors if each not in names}
        ops = self._ops(tensors, names)
        ops += [self._op(Reorder(), [names[t]], [name]) for name, t in results if names[t] != name]
        return {
            "ops": ops,
            "requirements": _constraints(graph, tensors),
            "outputs": outputs,
        }

    def _body(self, body: Graph) -> dict[str, list[Any]]:
        inputs = [self._free_name(each.name or "input") for each in body.inputs]
        outputs = [self._free_name(each.name or "output") for each in body.outputs.values()]
        declared = [
            _input_entry(tensor, name, lambda size: str(dims.quoted(size)))
            for tensor, name in zip(body.inputs, inputs, strict=True)
        ]
        entries = {"inputs": declared, **self.entries(body, inputs, outputs)}
        return {key: value for key, value in entries.items() if value}

    def _op(self, op: Op, inputs: list[str], outputs: list[str]) -> dict[str, Any]:
        entry = {"op": str(op), "inputs": inputs, "outputs": outputs}
        bodies = [*map(self._body, op.bodies)] if isinstance(op, ControlOp) else []
        return entry | {k: v for k, v in (("attrs", op_attributes(op)), ("bodies", bodies)) if v}

    def _ops(self, tensors: list[Tensor], names: dict[Tensor, str]) -> list[dict[str, Any]]:
        ops = []
        # The results of each multi-output op, by index. A duplicate of the op starts another set.
        siblings: defaultdict[tuple[Op, tuple[str, ...]], list[dict[int, str]]] = defaultdict(list)
        for tensor in tensors:
            if isinstance(op := tensor.op, Input) or tensor.is_constant:
                continue
            inputs = [names[each] for each in tensor.inputs]
            if isinstance(op, Result):
                sets = siblings[op.base, tuple(inputs)]
                if not sets or op.index in sets[-1]:
                    sets.append({})
                sets[-1][op.index] = names[tensor]
            else:
                ops.append(self._op(op, inputs, [names[tensor]]))
        for (base, given), sets in siblings.items():
            for each in sets:
                outputs = [each.get(i) or self._free_name("unused") for i in range(max(each) + 1)]
                ops.append(self._op(base, [*given], outputs))
        return ops


def _input_entry(tensor: Tensor, name: str, spell: Callable[[Expr], str]) -> dict[str, Any]:
    shape = [spell(s) if isinstance(s, Expr) else "*" if s == VARIES else s for s in tensor.shape]
    return {"name": name, "dtype": tensor.dtype, "shape": shape}


def _constraints(graph: Graph, tensors: list[Tensor]) -> list[dict[str, Any]]:
    """Returns the constraints that reading the saved ops would not derive again."""
    check = Checks()
    for tensor in tensors:
        if tensor.inputs and not is_on_host(tensor):
            check_shape(check, tensor.op.infer(check, *tensor.inputs).shape)
    implied = {each.condition for each in check.deferred}
    required = graph.all_constraints().items()
    return [constraint_entry(r, name) for r, name in required if r.condition not in implied]


def write_network(graph: Graph, folder: Path) -> Path:
    """Saves a graph that no pass has touched. Returns the path of its JSON file."""
    writer = _Writer(graph)
    defaults = graph.defaults
    inputs = [writer.input(each, defaults.get(each.name)) for each in graph.inputs]
    entries = writer.entries(graph, [each.name for each in graph.inputs], list(graph.outputs))
    ops, required = entries["ops"], entries["requirements"]

    def lines(items: list[Any]) -> str:
        return ",".join(f"\n  {json.dumps(item)}" for item in items)

    optional = f' "requirements": [{lines(required)}],\n' if required else ""
    # Safetensors has no strings.
    strings = {
        name: {"dtype": "string", "shape": array.shape, "data": array.ravel().tolist()}
        for name, array in writer.weights.items()
        if array.dtype.hasobject
    }
    for key, entry in (("constants", strings), ("labels", graph.labels)):
        optional += f' "{key}": {json.dumps(entry)},\n' if entry else ""
    weights = {name: array for name, array in writer.weights.items() if name not in strings}
    text = (
        f'{{"format": 1,\n "name": {json.dumps(graph.name)},\n "inputs": [{lines(inputs)}],\n'
        f' "weights": "{_WEIGHTS_FILE}",\n "ops": [{lines(ops)}],\n{optional}'
        f' "outputs": {json.dumps(list(graph.outputs))}}}\n'
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _WEIGHTS_FILE).write_bytes(safetensors.numpy.save(weights))
    (folder / _NETWORK_FILE).write_text(text, encoding="utf-8")
    return folder / _NETWORK_FILE
