"""Converters for the circular and hyperbolic functions, and their inverses.

Most are formulas, arranged so that they neither cancel near 0 and 1 nor overflow early.
"""

import math
from collections.abc import Callable
from functools import partial

from primserve.formats.onnx.maths import add, divide, less, multiply, subtract, where
from primserve.formats.onnx.node import CONVERTERS, Node
from primserve.graph.ops import eltwise
from primserve.graph.tensor import Tensor, apply, check_float

_atan = partial(apply, eltwise.Atan())
_cos = partial(apply, eltwise.Cos())
_expm1 = partial(apply, eltwise.Expm1())
_log1p = partial(apply, eltwise.Log1p())
_sin = partial(apply, eltwise.Sin())
_sqrt = partial(apply, eltwise.Sqrt())

# From here on, x^2 + 1 and x^2 - 1 round to x^2, even in f64.
_LARGE = 2.0**27


def _asin(x: Tensor) -> Tensor:
    return _atan(divide(x, _sqrt(multiply(subtract(1, x), add(1, x)))))


def _acos(x: Tensor) -> Tensor:
    return multiply(_atan(_sqrt(divide(subtract(1, x), add(1, x)))), 2)


def _sinh(x: Tensor) -> Tensor:
    """2 sinh(x / 2) cosh(x / 2)"""
    up, down = _expm1(multiply(x, 0.5)), _expm1(multiply(x, -0.5))
    return multiply(subtract(up, down), add(multiply(add(up, down), 0.5), 1))


def _cosh(x: Tensor) -> Tensor:
    root = apply(eltwise.Exp(), multiply(apply(eltwise.Abs(), x), 0.5))
    return add(multiply(multiply(root, 0.5), root), divide(divide(0.5, root), root))


def _or_log_of_twice(x: Tensor, if_moderate: Tensor) -> Tensor:
    return where(less(_LARGE, x), add(apply(eltwise.Log(), x), math.log(2)), if_moderate)


def _asinh(x: Tensor) -> Tensor:
    size, square = apply(eltwise.Abs(), x), multiply(x, x)
    y = _or_log_of_twice(size, _log1p(add(size, divide(square, add(_sqrt(add(square, 1)), 1)))))
    return where(less(x, 0), multiply(y, -1), y)


def _acosh(x: Tensor) -> Tensor:
    excess = subtract(x, 1)
    return _or_log_of_twice(x, _log1p(add(excess, multiply(_sqrt(excess), _sqrt(add(x, 1))))))


def _atanh(x: Tensor) -> Tensor:
    return multiply(subtract(_log1p(x), _log1p(multiply(x, -1))), 0.5)


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Sin": _sin,
    "Cos": _cos,
    "Tan": lambda x: divide(_sin(x), _cos(x)),
    "Asin": _asin,
    "Acos": _acos,
    "Atan": _atan,
    "Sinh": _sinh,
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": _acosh,
    "Atanh": _atanh,
}


def _convert(function: Callable[[Tensor], Tensor], node: Node) -> Tensor:
    check_float(node[0])
    return function(node[0])


CONVERTERS.update({name: partial(_convert, each) for name, each in _FUNCTIONS.items()})
