"""The node tests of the `onnx` package, and the ways in which we rewrite them."""

import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from primserve.formats.onnx.node import CONVERTERS

# The inputs from this one on say what shape the result has.
FIRST_CONSTANT = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    [
        "AffineGrid",
        "Col2Im",
        "CumSum",
        "Dropout",
        "Expand",
        "Pad",
        "Reshape",
        "Resize",
        "Slice",
        "Split",
    ]
    + ["Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"]
    + [name for name in CONVERTERS if name.startswith("Reduce")],
    1,
)


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: dict
    outputs: list
    rtol: float
    atol: float


def _as_we_take_it(value):
    """A tensor is an array, a sequence a list, and an empty optional None."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [*map(_as_we_take_it, value)]
    return None if value is None else np.asarray(value)


def _case(given):
    inputs, outputs = map(_as_we_take_it, map(list, given.data_sets[0]))
    inputs = dict(zip([each.name for each in given.model.graph.input], inputs, strict=True))
    name = given.name.removeprefix("test_")
    return Case(name, given.model, inputs, outputs, given.rtol, given.atol)


with warnings.catch_warnings(action="ignore"):
    ALL_CASES = [*map(_case, collect_testcases(None))]

# The cases that are one node, for which we have a converter.
CASES = [
    case
    for case in ALL_CASES
    if "expanded" not in case.name
    and [node.op_type in CONVERTERS for node in case.model.graph.node] == [True]
]


def _make_constant(graph, inputs, names):
    """An initializer that stayed among the inputs would only be their default."""
    for each in [each for each in graph.input if each.name in names]:
        graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(each.name), each.name))
        graph.input.remove(each)


def as_given(graph, inputs):
    pass


def with_free_sizes(graph, inputs):
    for each in graph.input:
        for axis, dim in enumerate(each.type.tensor_type.shape.dim):
            dim.dim_param = f"{each.name}_{axis}"


def all_constant(graph, inputs):
    names = [each.name for each in graph.input if each.type.HasField("tensor_type")]
    _make_constant(graph, inputs, names)


REWRITES = [as_given, all_constant, with_free_sizes]


def rewritten(case, rewrite):
    """Returns a copy of the model, and the inputs that are left for it."""
    proto, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), dict(case.inputs)
    rewrite(proto.graph, inputs)
    return proto, inputs


def with_constants(case):
    """The inputs that say what shape the result has become constants, as in most real models."""
    proto, inputs = rewritten(case, as_given)
    node = proto.graph.node[0]
    first = FIRST_CONSTANT.get(node.op_type, len(node.input))
    _make_constant(proto.graph, inputs, node.input[first:])
    return proto, inputs
