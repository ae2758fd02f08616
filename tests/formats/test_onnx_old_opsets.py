"""Before opset 7, operators broadcast along a given axis and have a test mode."""

import numpy as np
import pytest

import primserve
from tests.support import assert_close, normal, run_onnx

X, V, M = normal(2, 3, 4, 3), normal(3), normal(3, 4)
CHANNELS, ONES = V[:, None, None], np.ones(3, np.float32)

MEANINGS = {
    "same shapes": (lambda b, x: b.Sub(x, X[::-1]), X - X[::-1]),
    "last axes": (lambda b, x: b.Add(x, V, broadcast=1), X + V),
    "channels": (lambda b, x: b.Mul(x, V, broadcast=1, axis=1), X * CHANNELS),
    "middle axes": (lambda b, x: b.Less(x, M, broadcast=1, axis=1), M[..., None] > X),
    "scalar": (lambda b, x: b.Div(x, np.float32([[2]]), broadcast=1, axis=3), X / 2),
    "prelu": (lambda b, x: b.PRelu(x, V), np.where(X < 0, X * CHANNELS, X)),
    "concat": (lambda b, x: b.Concat(x, x), np.concatenate([X, X], 1)),
    "gemm": (
        lambda b, x: b.Gemm(b.Reshape(x, shape=[-1, 3]), M, M[0], broadcast=1),
        X.reshape(-1, 3) @ M + M[0],
    ),
    "dropout": (lambda b, x: b.Dropout(x, is_test=1, ratio=0.5), X),
    "batch norm": (
        lambda b, x: b.BatchNormalization(x, V, V, V, 3 * ONES, is_test=1, epsilon=1.0),
        (X - CHANNELS) / 2 * CHANNELS + CHANNELS,
    ),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_old_meaning(tmp_path, name):
    compute, expected = MEANINGS[name]
    assert_close(run_onnx(tmp_path, compute, 3, x=X), expected)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda b, x: b.Add(x, V), "which must be"),
        (lambda b, x: b.Add(x, M, broadcast=1, axis=3), "from axis 3"),
        (lambda b, x: b.Dropout(x), "training mode"),
        (lambda b, x: b.BatchNormalization(x, V, V, V, ONES), "training mode"),
    ],
)
def test_old_refusal(tmp_path, compute, message):
    with pytest.raises(primserve.ModelError, match=message):
        run_onnx(tmp_path, compute, 6, x=X)
