"""Reads network JSON with safetensors weights."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from primserve.errors import ModelError, UnsupportedError, suggestion
from primserve.formats.builder import Declared, Statement, build
from primserve.formats.files import beside
from primserve.formats.network_schema import (
    BodySpec,
    ConstantSpec,
    DType,
    ModelInputSpec,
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
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.graph import Graph, blame, model_input, sizes_in
from primserve.graph.host_types import VARIES
from primserve.graph.ops.control import DEEPEST_NESTING
from primserve.graph.ops.host import binders_among, prefix_of
from primserve.graph.tensor import Input, Tensor, constant

_NETWORK, _DTYPE = TypeAdapter(Network), TypeAdapter[str](DType)


def _constant(spec: ConstantSpec) -> Tensor:
    values = to_array(spec.data, spec.dtype, ModelError)
    if values.size != math.prod(spec.shape) or (
        values.ndim > 1 and list(values.shape) != spec.shape
    ):
        raise ModelError(f"expected data for shape {spec.shape}, got shape {list(values.shape)}")
    return constant(values.reshape(spec.shape), spec.dtype)


class _Sizes(Collection[str]):
    """The free dimensions that a graph may mention: named ones, and those that its ops make."""

    def __init__(self, names: Iterable[str] = (), prefixes: Iterable[str] = ()) -> None:
        self.names, self.prefixes = set(names), set(prefixes)

    def __contains__(self, name: object) -> bool:
        return name in self.names or (
            str(name).isidentifier() and prefix_of(str(name)) in self.prefixes
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _all_ops(ops: Sequence[OpSpec], depth: int = 0) -> Iterator[OpSpec]:
    if depth > DEEPEST_NESTING:
        raise UnsupportedError(f"bodies nest more than {DEEPEST_NESTING} deep")
    for spec in ops:
        yield spec
        for body in spec.bodies:
            yield from _all_ops(body.ops, depth + 1)


@dataclass
class _Reader:
    # The weights and the constants, which every body sees.
    constants: dict[str, Tensor]
    # The names of all weights, of which some may be unused.
    stored: Collection[str]

    def graph(self, spec: Network | BodySpec, inputs: list[Tensor], sizes: _Sizes) -> Graph:
        used = {*spec.outputs, *(name for each in spec.ops for name in each.inputs)}
        tensors = {name: replace(self.constants[name]) for name in used & self.constants.keys()}
        for tensor in inputs:
            if (
                tensor.name in self.constants
                or tensors.setdefault(tensor.name, tensor) is not tensor
            ):
                raise ModelError(f"tensor {tensor.name!r} is defined twice")
        sizes.prefixes |= {str(each.attrs["prefix"]) for each in spec.ops if "prefix" in each.attrs}
        statements = [self._statement(index, each, sizes) for index, each in enumerate(spec.ops)]
        outputs = build(statements, tensors, spec.outputs, self.stored)
        graph = Graph(inputs, outputs, binders=binders_among(tensors.values()))
        for index, required in enumerate(spec.requirements):
            with blame(f"requirements[{index}]"):
                graph.constraints[parse_constraint(required, sizes)] = required.tensor
        return graph

    def _statement(self, index: int, spec: OpSpec, sizes: _Sizes) -> Statement:
        title = spec.name or next(iter(spec.outputs + spec.inputs), "")
        wiring = Wiring(f"ops[{index}] ({spec.op} {title!r})", spec.inputs, spec.outputs)
        with blame(wiring.label):
            op, attributes, declared = op_class(spec.op), dict(spec.attrs), []
            # Any op may name the type of its first result.
            if "dtype" in attributes and all(each.name != "dtype" for each in fields(op)):
                declared = [Declared(validate(_DTYPE, attributes.pop("dtype"), "attrs", "dtype"))]
            bodies = [self._body(each, sizes) for each in spec.bodies]
            return Statement(wiring, parse_op(op, attributes, sizes, bodies), spec.name, declared)

    def _body(self, spec: BodySpec, outer: _Sizes) -> Graph:
        """A new name in the shape of an input is a free dimension of the body's own."""
        if len(set(spec.outputs)) != len(spec.outputs):
            raise ModelError("a body lists an output twice")
        written = (size for each in spec.inputs for size in each.shape if isinstance(size, str))
        sizes = _Sizes([*outer, *filter(dims.is_plain_name, written)], outer.prefixes)

        def size(given: int | str) -> Dim:
            if given == "*":
                return VARIES
            return dims.parse(given, sizes) if isinstance(given, str) else given

        inputs = [
            Tensor(Input(), (), each.dtype, tuple(map(size, each.shape)), each.name)
            for each in spec.inputs
        ]
        return self.graph(spec, inputs, sizes)


def _input(spec: ModelInputSpec, constants: dict[str, Tensor]) -> Tensor:
    if spec.default and spec.default not in constants:
        problem = f"there is no constant {spec.default!r}{suggestion(spec.default, constants)}"
        raise ModelError(f"input {spec.name!r}: {problem}")
    return model_input(spec.name, spec.dtype, spec.shape, constants.get(spec.default or ""))


def list_ops(path: Path, document: Any) -> list[tuple[str, bool]]:
    return [listed(spec.op) for spec in _all_ops(validate(_NETWORK, document).ops)]


def read(path: Path, document: Any, max_ops: int | None) -> Graph:
    network = validate(_NETWORK, document)
    ops = [*_all_ops(network.ops)]
    check_op_count(len(ops), max_ops)
    constants: dict[str, Tensor] = {}
    stored: list[str] = []
    if network.weights:
        wanted = {name for spec in ops for name in spec.inputs} | set(network.outputs)
        wanted |= {name for spec in ops for body in spec.bodies for name in body.outputs}
        wanted |= {spec.default for spec in network.inputs if spec.default}
        constants, stored = read_weights(beside(path, network.weights), wanted)
    for name, values in network.constants.items():
        if name in constants:
            raise ModelError(f"tensor {name!r} is defined twice")
        with blame(f"constant {name!r}"):
            constants[name] = _constant(values)
    for name, tensor in constants.items():
        tensor.name = name
    inputs = [_input(spec, constants) for spec in network.inputs]
    sizes = _Sizes(sizes_in(tuple(each.shape for each in inputs)))
    graph = _Reader(constants, {*stored, *constants}).graph(network, inputs, sizes)
    graph.name, graph.labels = network.name, network.labels
    for name in graph.labels.keys() - graph.outputs.keys():
        raise ModelError(f"labels: there is no output {name!r}{suggestion(name, graph.outputs)}")
    return graph
