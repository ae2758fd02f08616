"""Each of the `onnx` package's node tests gives the right values, or is a listed refusal."""

import re
import tomllib
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import pytest

import primserve
from tests.formats.onnx_cases import (
    ALL_CASES,
    CASES,
    all_constant,
    as_given,
    rewritten,
    with_constants,
    with_free_sizes,
)

LISTED = tomllib.loads(Path(__file__).with_name("onnx_refusals.toml").read_text())

# These expect the very numbers that NumPy drew. test_onnx_random.py checks the distributions.
RANDOM = re.compile(r"bernoulli.*|training_dropout(_default)?(_mask)?")


def assert_same(found, expected, case):
    if expected is None:
        assert found is None
    elif isinstance(expected, list):
        assert isinstance(found, list)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, case)
    elif expected.dtype.kind in "OU":
        assert (found.dtype, found.tolist()) == (object, expected.tolist())
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if RANDOM.fullmatch(case.name):
            return
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(found, expected)
        else:
            # ONNX's own runner allows bfloat16 this much, which is two of its last places.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            found, expected = found.astype(float), expected.astype(float)
            np.testing.assert_allclose(found, expected, rtol, max(case.atol, 1e-6))


def refusal(folder, case, proto, inputs):
    """Returns the message if the model is refused, and otherwise checks its results."""
    onnx.save(proto, folder / "model.onnx")
    try:
        results = primserve.load(folder, threads=1).run(inputs)
    except primserve.Error as error:
        return str(error)
    assert_same(list(results.values()), case.outputs, case)
    return None


def listed_reason(case, *sections):
    """A part of the message with which the case must be refused, if it is listed."""
    for section in sections:
        for reason, patterns in LISTED[section].items():
            if any(fnmatchcase(case.name, pattern) for pattern in patterns.split()):
                return reason
    return None


def assert_as_listed(message, reason):
    if reason:
        assert reason in (message or "it runs, so take it off the list")
    else:
        assert message is None


def test_each_case_as_it_is(tmp_path, subtests):
    assert sum(not listed_reason(case, "always") for case in ALL_CASES) > 2100
    for case in ALL_CASES:
        with subtests.test(case.name):
            message = refusal(tmp_path, case, *rewritten(case, as_given))
            assert_as_listed(message, listed_reason(case, "always"))


@pytest.mark.parametrize("rewrite", [all_constant, with_free_sizes])
def test_a_sample_of_each_operators_cases_rewritten(tmp_path, subtests, rewrite):
    seen = Counter()
    for case in CASES:
        seen[operator := case.model.graph.node[0].op_type] += 1
        if seen[operator] % 4 != 1:
            continue
        with subtests.test(case.name):
            proto, inputs = with_constants(case)
            rewrite(proto.graph, inputs)
            sections = ["always", *["free_sizes"] * (rewrite is with_free_sizes)]
            assert_as_listed(refusal(tmp_path, case, proto, inputs), listed_reason(case, *sections))
