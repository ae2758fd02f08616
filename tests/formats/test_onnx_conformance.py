"""The node tests of the `onnx` package. Each case gives the right values, or is refused at load."""

import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import primserve
from primserve.formats.onnx.importer import CONVERTERS
from primserve.native import DTYPES

# The inputs from this one on say what shape the result has, and so must be constants.
FIRST_CONSTANT = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ["CumSum", "Dropout", "Expand", "Pad", "Pow", "Reshape", "Resize", "Slice", "Split"]
    + ["Squeeze", "Tile", "Unsqueeze"]
    + [name for name in CONVERTERS if name.startswith("Reduce")],
    1,
)


def in_scope(case):
    inputs, outputs = case.data_sets[0]
    return (
        "expanded" not in case.name
        and "training" not in case.name
        and all(node.op_type in CONVERTERS for node in case.model.graph.node)
        and all(
            getattr(each, "dtype", None) in list(DTYPES.values())
            for each in [*inputs, *outputs]
            if each is not None
        )
        and all(isinstance(each, np.ndarray | np.generic) for each in [*inputs, *outputs])
    )


with warnings.catch_warnings(action="ignore"):
    CASES = [case for case in collect_testcases(None) if in_scope(case)]


def load(case, folder):
    """Returns the model, and the inputs that are left for it."""
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = dict(zip([each.name for each in proto.graph.input], case.data_sets[0][0], strict=True))
    node = proto.graph.node[0]
    for name in filter(None, node.input[FIRST_CONSTANT.get(node.op_type, len(node.input)) :]):
        proto.graph.initializer.append(
            onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name)
        )
    onnx.save(proto, folder / "model.onnx")
    return primserve.load(folder), inputs


def test_no_case_is_wrong_and_nine_in_ten_run(tmp_path, subtests):
    passed = 0
    for case in CASES:
        with subtests.test(case.name):
            try:
                model, inputs = load(case, tmp_path)
            except primserve.UnsupportedError:
                continue
            for found, expected in zip(
                model.run(inputs).values(), case.data_sets[0][1], strict=True
            ):
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
                np.testing.assert_allclose(found, expected, case.rtol, max(case.atol, 1e-6))
            passed += 1
    assert passed >= 0.9 * len(CASES) > 300
