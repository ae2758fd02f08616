"""Each of the `onnx` package's node tests gives the right values, or is a listed refusal."""

import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import primserve
from tests.formats.onnx_cases import CASES, REWRITES, with_constants, with_free_sizes

LISTED = tomllib.loads(Path(__file__).with_name("onnx_refusals.toml").read_text())


def expected_refusals(*sections):
    """For each case, a part of its message."""
    return {
        f"test_{name}": reason
        for section in sections
        for reason, names in LISTED[section].items()
        for name in names.split()
    }


@pytest.mark.parametrize("rewrite", REWRITES)
def test_each_case_is_right_or_an_expected_refusal(tmp_path, subtests, rewrite):
    refusals = expected_refusals("always", *["free_sizes"] * (rewrite is with_free_sizes))
    assert len(CASES) - len(refusals) > 550
    for case in CASES:
        with subtests.test(case.name):
            proto, inputs = with_constants(case)
            rewrite(proto.graph, inputs)
            onnx.save(proto, tmp_path / "model.onnx")
            if case.name in refusals:
                with pytest.raises(primserve.UnsupportedError, match=refusals[case.name]):
                    primserve.load(tmp_path)
                continue
            results = primserve.load(tmp_path).run(inputs).values()
            for found, expected in zip(results, case.data_sets[0][1], strict=True):
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
                np.testing.assert_allclose(found, expected, case.rtol, max(case.atol, 1e-6))
