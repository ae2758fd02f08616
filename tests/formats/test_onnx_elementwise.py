"""Functions of floats are good to a few places over their whole range, in f32 and in f64."""

import numpy as np
import pytest

from tests.support import run_onnx

FUNCTIONS = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cosh": np.cosh,
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Sinh": np.sinh,
    "Tan": np.tan,
}
DOUBLES_ONLY = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": np.log,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}


def spread(dtype):
    """Every magnitude, the neighbours of 1, the last values before overflow, and the specials."""
    info, random = np.finfo(dtype), np.random.default_rng(0)
    sizes = [
        2 ** random.uniform(-100, info.maxexp - 3, 2000),
        random.uniform(0, 12, 2000),
        1 + info.eps * np.arange(-20, 20) ** 3,
        np.log(info.max) + np.array([-0.5, 0.25, 0.5, 1]),
        [0, np.inf, np.nan],
    ]
    return (np.concatenate(sizes) * [[1], [-1]]).astype(dtype)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, np.float32) for name in FUNCTIONS]
    + [(name, np.float64) for name in FUNCTIONS | DOUBLES_ONLY],
)
def test_function(tmp_path, name, dtype):
    x, info = spread(dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = (FUNCTIONS | DOUBLES_ONLY)[name](x.astype(float)).astype(dtype)
    found = run_onnx(tmp_path, lambda b, x: getattr(b, name)(x), 29, x=x)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=6 * info.eps, atol=info.tiny)
