"""Each of the `onnx` package's node tests gives the right values, or is refused at load."""

import numpy as np
import onnx
import pytest

import primserve
from tests.formats.onnx_cases import CASES, with_constants


def as_given(graph, inputs):
    pass


def with_free_extents(graph, inputs):
    for each in graph.input:
        for axis, dim in enumerate(each.type.tensor_type.shape.dim):
            dim.dim_param = f"{each.name}_{axis}"


def all_constant(graph, inputs):
    for name in list(inputs):
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name))


# With free extents fewer load, since the shapes of weights must be fixed.
@pytest.mark.parametrize(
    ("rewrite", "share"), [(as_given, 0.9), (all_constant, 0.9), (with_free_extents, 0.8)]
)
def test_no_case_is_wrong_and_most_run(tmp_path, subtests, rewrite, share):
    passed = 0
    for case in CASES:
        with subtests.test(case.name):
            proto, inputs = with_constants(case)
            rewrite(proto.graph, inputs)
            onnx.save(proto, tmp_path / "model.onnx")
            try:
                model = primserve.load(tmp_path)
            except primserve.UnsupportedError:
                continue
            for found, expected in zip(
                model.run(inputs).values(), case.data_sets[0][1], strict=True
            ):
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
                np.testing.assert_allclose(found, expected, case.rtol, max(case.atol, 1e-6))
            passed += 1
    print(f"{passed} of {len(CASES)} cases pass")
    assert passed >= share * len(CASES) > 550
