"""Reads and writes network JSON with safetensors weights."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import TypeAdapter

from primserve.errors import ModelError
from primserve.formats.builder import Declared, Statement, build
from primserve.formats.files import beside
from primserve.formats.network_schema import (
    ConstantSpec,
    DType,
    Network,
    OpSpec,
    listed,
    op_attributes,
    op_class,
    parse_op,
    validate,
)
from primserve.formats.ordering import Wiring, check_op_count
from primserve.formats.values import to_array
from primserve.graph.graph import Graph, blame, model_input
from primserve.graph.op import Op
from primserve.graph.ops.layout import Reorder
from primserve.graph.ops.several import Result
from primserve.graph.tensor import Input, Tensor, constant, deferred_constant

_NETWORK, _DTYPE = TypeAdapter(Network), TypeAdapter[str](DType)
SAVED_FILES = _NETWORK_FILE, _WEIGHTS_FILE = "model.json", "weights.safetensors"
_STORED_TYPES = {
    "F32": "f32",
    "BF16": "bf16",
    "F16": "f16",
    "I64": "s64",
    "I32": "s32",
    "I16": "s16",
    "I8": "s8",
    "U8": "u8",
    "BOOL": "boolean",
}


def _constant(spec: ConstantSpec) -> Tensor:
    values = to_array(spec.data, spec.dtype, ModelError)
    if values.size != math.prod(spec.shape) or (
        values.ndim > 1 and list(values.shape) != spec.shape
    ):
        raise ModelError(f"expected data for shape {spec.shape}, got shape {list(values.shape)}")
    return constant(values.reshape(spec.shape))


def _weights(path: Path, wanted: set[str]) -> tuple[dict[str, Tensor], list[str]]:
    """The wanted tensors of a file, and the names of all that it holds."""
    try:
        file: Any = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path.name} is cut off, or is not a safetensors file: {error}") from None
    names, tensors = list(file.keys()), {}
    for name in wanted.intersection(names):
        with blame(f"weight {name!r}"):
            stored = file.get_slice(name)
            dtype = _STORED_TYPES.get(stored.get_dtype(), stored.get_dtype())
            tensors[name] = deferred_constant(
                dtype, tuple(stored.get_shape()), partial(file.get_tensor, name)
            )
    return tensors, names


def _statement(index: int, spec: OpSpec, free_dimensions: set[str]) -> Statement:
    title = spec.name or next(iter(spec.outputs + spec.inputs), "")
    wiring = Wiring(f"ops[{index}] ({spec.op} {title!r})", spec.inputs, spec.outputs)
    with blame(wiring.label):
        op, attributes, declared = op_class(spec.op), dict(spec.attrs), []
        # Any op may name the type of its first result.
        if "dtype" in attributes and all(each.name != "dtype" for each in fields(op)):
            declared = [Declared(validate(_DTYPE, attributes.pop("dtype"), "attrs", "dtype"))]
        return Statement(wiring, parse_op(op, attributes, free_dimensions), spec.name, declared)


def list_ops(path: Path, document: Any) -> list[tuple[str, bool]]:
    return [listed(spec.op) for spec in validate(_NETWORK, document).ops]


def read(path: Path, document: Any, max_ops: int | None) -> Graph:
    network = validate(_NETWORK, document)
    check_op_count(len(network.ops), max_ops)
    tensors: dict[str, Tensor] = {}
    stored: list[str] = []
    if network.weights:
        wanted = {name for spec in network.ops for name in spec.inputs} | set(network.outputs)
        tensors, stored = _weights(beside(path, network.weights), wanted)
    inputs = [model_input(spec.name, spec.dtype, spec.shape) for spec in network.inputs]
    declared = [(tensor.name, tensor) for tensor in inputs]
    for name, values in network.constants.items():
        with blame(f"constant {name!r}"):
            declared.append((name, _constant(values)))
    for name, tensor in declared:
        if tensors.setdefault(name, tensor) is not tensor:
            raise ModelError(f"tensor {name!r} is defined twice")
    for name, tensor in tensors.items():
        tensor.name = name

    free = {dim for spec in network.inputs for dim in spec.shape if isinstance(dim, str)}
    statements = [_statement(index, spec, free) for index, spec in enumerate(network.ops)]
    return Graph(inputs, build(statements, tensors, network.outputs, stored), network.name)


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

    # The results of one op, by their index. A repeat of that op starts another set.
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


def write_network(graph: Graph, folder: Path) -> Path:
    """Saves a graph that no pass has touched. Returns the path of its JSON file."""
    tensors = graph.tensors()
    names = _unique_names(graph, tensors)
    ops = _ops(graph, tensors, names)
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

    text = (
        f'{{"format": 1,\n "name": {json.dumps(graph.name)},\n "inputs": [{lines(inputs)}],\n'
        f' "weights": "{_WEIGHTS_FILE}",\n "ops": [{lines(ops)}],\n'
        f' "outputs": {json.dumps(list(graph.outputs))}}}\n'
    )
    weights = {names[each]: np.array(each.value, order="C") for each in tensors if each.is_constant}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _WEIGHTS_FILE).write_bytes(safetensors.numpy.save(weights))
    (folder / _NETWORK_FILE).write_text(text, encoding="utf-8")
    return folder / _NETWORK_FILE
