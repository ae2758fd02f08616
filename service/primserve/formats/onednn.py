"""Reads oneDNN Graph JSON. Such a file holds no values, so its weights are inputs too."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.builder import Declared, Statement, build
from primserve.formats.network_schema import listed, op_class, parse_op, validate
from primserve.formats.ordering import Wiring, check_op_count
from primserve.graph.graph import Graph, blame, model_input
from primserve.graph.ops.markers import Wildcard
from primserve.graph.tensor import Tensor

# The names that previews before oneDNN 3.0 used.
_OLD_KINDS = {"BackpropFilters": "BackwardWeights", "Backprop": "Backward"}
_OLD_ATTRIBUTES = {
    "filter_format": "weights_format",
    "filter_shape": "weights_shape",
    "input_shape": "src_shape",
    "output_shape": "dst_shape",
}

# oneDNN's marker of an unknown size. A shape of only this value has an unknown rank too.
_UNKNOWN = -(2**63)


class _Record(BaseModel):
    """A tensor. Its strides say only how oneDNN laid it out, so they are not read."""

    id: Annotated[int, Field(ge=0)]
    dtype: str = "undef"
    shape: list[int] = [_UNKNOWN]

    def declared(self) -> Declared:
        shape = [size if size >= 0 else None for size in self.shape]
        dtype = self.dtype.lower()
        return Declared(
            None if dtype == "undef" else dtype, None if self.shape == [_UNKNOWN] else shape
        )


class _Attribute(BaseModel):
    value: Any


class _Op(BaseModel):
    id: int
    kind: str
    name: str = ""
    attrs: dict[str, _Attribute] | None = None
    inputs: list[_Record] = []
    outputs: list[_Record] = []

    @property
    def op(self) -> str:
        kind = self.kind
        for old, new in _OLD_KINDS.items():
            kind = kind.replace(old, new)
        return kind


class _File(BaseModel):
    graph: list[_Op] = Field(min_length=1)
    output_ports: list[int] = []


_FILE = TypeAdapter(_File)


def list_ops(path: Path, document: Any) -> list[tuple[str, bool]]:
    return [listed(each.op) for each in validate(_FILE, document).graph]


def _attributes(spec: _Op) -> dict[str, Any]:
    """Returns the op's attributes, without the surplus list entries that oneDNN writes."""
    found = {_OLD_ATTRIBUTES.get(name, name): a.value for name, a in (spec.attrs or {}).items()}
    shape, axis = spec.inputs[0].shape if spec.inputs else [], found.get("axis", 1)
    lengths = {"output_padding": len(shape) - 2}
    if found.get("qtype") == "per_channel" and axis in range(-len(shape), len(shape)):
        lengths["scales"] = lengths["zps"] = shape[int(axis)]
    for name, length in lengths.items():
        if length > 0 and isinstance(found.get(name), list):
            found[name] = found[name][:length]
    return found


def _statement(spec: _Op) -> Statement:
    label = f"op {spec.id} ({spec.kind}{f' {spec.name!r}' if spec.name else ''})"
    attributes = _attributes(spec)
    inputs, declared = spec.inputs, [each.declared() for each in spec.outputs]
    with blame(label):
        op = op_class(spec.op)
        dtype, shape = declared[0] if declared else Declared()
        if any(each.name == "dtype" for each in fields(op)):
            attributes["dtype"] = dtype
        if op.shape_attribute and shape and None not in shape:
            # The file has no values for a shape input, so use the result's declared shape.
            inputs = inputs[: op.arity[0]]
            attributes[op.shape_attribute] = attributes.get(op.shape_attribute) or shape
        # A Wildcard keeps whatever attributes its framework gave it.
        parsed = parse_op(op, {} if op is Wildcard else attributes, ())
    names = ([str(each.id) for each in records] for records in (inputs, spec.outputs))
    return Statement(Wiring(label, *names), parsed, "", declared)


def _input(name: str, uses: list[Declared]) -> Tensor:
    """Merges the records of an input. Each use repeats the record, with more or less detail."""
    dtypes = {each.dtype for each in uses if each.dtype}
    shapes = [each.shape for each in uses if each.shape is not None]
    if not dtypes or not shapes:
        raise UnsupportedError(f"input {name!r}: the file does not give its type and its rank")
    known = [{size for size in each if size is not None} for each in zip(*shapes, strict=False)]
    if len(dtypes) > 1 or len({*map(len, shapes)}) > 1 or any(len(each) > 1 for each in known):
        raise ModelError(f"input {name!r} is declared with different types or shapes")
    shape = [each.pop() if each else f"t{name}_{axis}" for axis, each in enumerate(known)]
    return model_input(name, dtypes.pop(), shape)


def _outputs(file: _File) -> list[str]:
    """The outputs are the tensors that no op reads, because the file's port lists may be stale."""
    read = {each.id for op in file.graph for each in op.inputs}
    # A graph that marks its outputs with End may leave a Wildcard's results unused.
    has_ends = any(op.op == "End" for op in file.graph)
    return [
        str(each.id)
        for op in file.graph
        for each in op.outputs
        if each.id not in read
        and not (has_ends and op.op == "Wildcard" and each.id not in file.output_ports)
    ]


def read(path: Path, document: Any, max_ops: int | None) -> Graph:
    file = validate(_FILE, document)
    check_op_count(len(file.graph), max_ops)
    produced = {each.id for op in file.graph for each in op.outputs}
    uses: dict[str, list[Declared]] = {}
    for op in file.graph:
        for each in op.inputs:
            if each.id not in produced:
                uses.setdefault(str(each.id), []).append(each.declared())
    statements = [*map(_statement, file.graph)]
    tensors = {name: _input(name, each) for name, each in uses.items()}
    inputs = list(tensors.values())
    return Graph(inputs, build(statements, tensors, _outputs(file)))
