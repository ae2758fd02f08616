"""Reads network JSON with safetensors weights."""

import math
from dataclasses import fields
from pathlib import Path
from typing import Any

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
    op_class,
    parse_constraint,
    parse_op,
    validate,
)
from primserve.formats.ordering import Wiring, check_op_count
from primserve.formats.values import to_array
from primserve.formats.weights import read_weights
from primserve.graph.graph import Graph, blame, model_input
from primserve.graph.tensor import Tensor, constant

_NETWORK, _DTYPE = TypeAdapter(Network), TypeAdapter[str](DType)


def _constant(spec: ConstantSpec) -> Tensor:
    values = to_array(spec.data, spec.dtype, ModelError)
    if values.size != math.prod(spec.shape) or (
        values.ndim > 1 and list(values.shape) != spec.shape
    ):
        raise ModelError(f"expected data for shape {spec.shape}, got shape {list(values.shape)}")
    return constant(values.reshape(spec.shape))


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
        tensors, stored = read_weights(beside(path, network.weights), wanted)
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
    graph = Graph(inputs, build(statements, tensors, network.outputs, stored), network.name)
    for index, required in enumerate(network.requirements):
        with blame(f"requirements[{index}]"):
            graph.constraints[parse_constraint(required, free)] = required.tensor
    return graph
