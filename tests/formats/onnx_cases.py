"""The node tests of the `onnx` package that use our operators."""

import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from primserve.formats.onnx.importer import CONVERTERS

# The inputs from this one on say what shape the result has, and so must be constants.
FIRST_CONSTANT = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ["CumSum", "Dropout", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split"]
    + ["Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"]
    + [name for name in CONVERTERS if name.startswith("Reduce")],
    1,
)


def is_plain(tensor):
    """f32, integers and booleans count, even of a type that we lack."""
    is_array = isinstance(tensor, np.ndarray | np.generic)
    return is_array and (tensor.dtype == np.float32 or tensor.dtype.kind in "iub")


def in_scope(case):
    inputs, outputs = case.data_sets[0]
    return (
        "expanded" not in case.name
        and "training" not in case.name
        and all(node.op_type in CONVERTERS for node in case.model.graph.node)
        and all(map(is_plain, [*inputs, *outputs]))
    )


with warnings.catch_warnings(action="ignore"):
    CASES = [case for case in collect_testcases(None) if in_scope(case)]


def with_constants(case):
    """Returns the model, and the inputs that are left for it."""
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = dict(zip([each.name for each in proto.graph.input], case.data_sets[0][0], strict=True))
    node = proto.graph.node[0]
    for name in filter(None, node.input[FIRST_CONSTANT.get(node.op_type, len(node.input)) :]):
        proto.graph.initializer.append(
            onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name)
        )
    return proto, inputs


def as_given(graph, inputs):
    pass


def with_free_sizes(graph, inputs):
    for each in graph.input:
        for axis, dim in enumerate(each.type.tensor_type.shape.dim):
            dim.dim_param = f"{each.name}_{axis}"


def all_constant(graph, inputs):
    for name in list(inputs):
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name))


REWRITES = [as_given, all_constant, with_free_sizes]
