"""Reads and writes network JSON with safetensors weights."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import TypeAdapter

from primserve.errors import ModelError
from primserve.formats.files import beside
from primserve.formats.json_text import parse_json
from primserve.formats.network_schema import (
    ConstantSpec,
    Network,
    op_attributes,
    parse_op,
    validate,
)
from primserve.formats.ordering import Wiring, check_op_count, dependency_order
from primserve.formats.values import to_array
from primserve.graph.graph import Graph, blame, model_input, name_results
from primserve.graph.ops.layout import Reorder
from primserve.graph.tensor import Input, Tensor, apply_all, constant, deferred_constant

_NETWORK = TypeAdapter(Network)
SAVED_FILES = _NETWORK_FILE, _WEIGHTS_FILE = "model.json", "weights.safetensors"
_STORED_TYPES = {
    "F32": "f32",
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


def read_network(path: Path, max_ops: int | None = None) -> Graph:
    network = validate(_NETWORK, parse_json(path.read_bytes()))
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
    wiring = [
        Wiring(
            f"ops[{index}] ({spec.op} {spec.name or spec.outputs[0]!r})", spec.inputs, spec.outputs
        )
        for index, spec in enumerate(network.ops)
    ]
    for index in dependency_order(wiring, {*tensors, *stored}, network.outputs):
        spec = network.ops[index]
        with blame(wiring[index].label):
            results = apply_all(parse_op(spec, free), *[tensors[name] for name in spec.inputs])
            if len(spec.outputs) > len(results):
                raise ModelError(f"expected {len(results)} outputs, got {len(spec.outputs)}")
        for name, result in zip(spec.outputs, results, strict=False):
            name_results(spec.name or name, result)
            tensors[name] = result
    return Graph(inputs, {name: tensors[name] for name in network.outputs}, network.name)


def _unique_names(graph: Graph, tensors: list[Tensor]) -> dict[Tensor, str]:
    names = {tensor: tensor.name for tensor in graph.inputs}
    for name, tensor in graph.outputs.items():
        names.setdefault(tensor, name)
    taken = {*names.values(), *graph.outputs, "__metadata__"}
    for tensor in tensors:
        if tensor not in names:
            name = tensor.name or "tensor"
            while name in taken:
                name += f"~{len(taken)}"
            names[tensor] = name
            taken.add(name)
    return names


def write_network(graph: Graph, folder: Path) -> Path:
    """Saves a graph that no pass has touched. Returns the path of its JSON file."""
    tensors = graph.tensors()
    names = _unique_names(graph, tensors)
    nodes = [
        (tensor.op, tensor.inputs, names[tensor])
        for tensor in tensors
        if not tensor.is_constant and not isinstance(tensor.op, Input)
    ]
    nodes += [
        (Reorder(), (each,), name) for name, each in graph.outputs.items() if names[each] != name
    ]
    ops = [
        {"op": str(op), "inputs": [names[each] for each in inputs], "outputs": [output]}
        | ({"attrs": attrs} if (attrs := op_attributes(op)) else {})
        for op, inputs, output in nodes
    ]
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
