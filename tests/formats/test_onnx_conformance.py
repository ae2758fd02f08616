"""Each of the `onnx` package's node tests gives the right values, or is refused at load."""

import numpy as np
import onnx

import primserve
from tests.formats.onnx_cases import CASES, with_constants


def test_no_case_is_wrong_and_nine_in_ten_run(tmp_path, subtests):
    passed = 0
    for case in CASES:
        with subtests.test(case.name):
            proto, inputs = with_constants(case)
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
    assert passed >= 0.9 * len(CASES) > 550
