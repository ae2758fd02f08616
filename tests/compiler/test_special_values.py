"""Passes and expansions keep the results of large means, huge constants, NaN and infinity."""

import numpy as np
import pytest

from tests.support import assert_close, check_onnx, load_network, network, normal, op, run_onnx


@pytest.mark.parametrize(
    "after",
    [
        lambda b, y: b.Mul(b.Mul(y, 1e30), 1e20),  # the weights would overflow
        lambda b, y: b.Sub(b.Add(b.Mul(y, 1e30), 12582912.0), 12582912.0),
        lambda b, y: b.Add(b.Add(y, 12582912.0), -12582912.0),  # rounds to an integer
        lambda b, y: b.Mul(y, np.float32([0, 1, np.inf, np.nan])),
        lambda b, y: b.Mul(b.Add(y, np.float32([-np.inf, 0, 0, 0])), 0.0),
        lambda b, y: b.Mul(y, 0.0),
    ],
)
def test_constants_after_a_matmul(tmp_path, after):
    x = np.float32([[1e-30, 0], [0.3, 0], [np.inf, 0], [np.nan, 1], [0, 0]])
    weights = np.float32([[1, 2, 3, 5], [1, 0, 0, 0]])
    for rows in (x[:1], x[1:]):
        check_onnx(tmp_path, lambda b, x: after(b, b.MatMul(x, weights)), x=rows)


def test_batch_normalization_with_a_large_mean(tmp_path):
    mean, ones = np.float32([1e6, -3e5, 0]), np.ones(3, np.float32)
    x = mean + normal(50, 3)
    found = run_onnx(
        tmp_path, lambda b, x: b.BatchNormalization(x, ones, ones, mean, 3 * ones), x=x
    )
    assert_close(found, (x.astype(float) - mean) / np.sqrt(3 + 1e-5) + 1)


@pytest.mark.parametrize(("mean", "spread"), [(3.3, 0), (1e6 / 3, 0), (1e6 / 3, 1)])
def test_statistics_of_flat_data_and_of_a_large_mean(tmp_path, mean, spread):
    x = np.float32(mean + spread * normal(777, 3))
    exact, zeros = x.astype(float) - x[0], np.zeros(3, np.float32)
    names = ["y", "running_mean", "running_variance", "mean", "variance"]
    training = op("BatchNormForwardTraining", "x zeros zeros", " ".join(names), epsilon=1e-12)
    description = network({"x": list(x.shape)}, training, outputs=names, zeros=zeros)
    found = load_network(tmp_path, description).run({"x": x})
    assert_close(found["y"], (exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-12), least=1)
    assert_close(found["mean"], x[0] + exact.mean(0), 1e-7)

    def inverse_deviation(b, x):
        return b.LayerNormalization(x, np.ones(777, np.float32), epsilon=1e-12, outputs=3)[2]

    found = run_onnx(tmp_path, inverse_deviation, x=x.T)
    assert_close(found.ravel(), (exact.var(0) + 1e-12) ** -0.5)


@pytest.mark.parametrize(
    ("name", "exact"), [("Add", np.add), ("Subtract", np.subtract), ("Multiply", np.multiply)]
)
def test_s32_arithmetic_saturates_whether_or_not_it_is_folded(tmp_path, name, exact):
    a, b = np.int32([2**31 - 1, -(2**31), 2**24 + 1]), np.int32([2, 2, 3])
    ops = op(name, "x b", "run"), op(name, "a b", "folded")
    description = network({"x": ("s32", [3])}, *ops, outputs=["run", "folded"], a=a, b=b)
    for found in load_network(tmp_path, description).run({"x": a}).values():
        assert_close(found, exact(a.astype(int), b).clip(-(2**31), 2**31 - 1))
