"""Converters for arithmetic, comparisons and logic, element by element."""

import math
from functools import partial, reduce

import ml_dtypes
import numpy as np

from primserve.formats.onnx.casts import cast, wrapping
from primserve.formats.onnx.maths import divide, equal, less, multiply, where
from primserve.formats.onnx.node import CONVERTERS, Node, converts
from primserve.graph.op import Op
from primserve.graph.ops import binary, bitwise, eltwise
from primserve.graph.ops.layout import reshape
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import COMPUTED_FLOATS, DTYPES

_BINARY: dict[str, Op] = {
    "Add": binary.Add(),
    "And": binary.Minimum(),
    "BitwiseAnd": bitwise.BitwiseAnd(),
    "BitwiseOr": bitwise.BitwiseOr(),
    "BitwiseXor": bitwise.BitwiseXor(),
    "Div": binary.Divide(),
    "Equal": binary.Equal(),
    "Greater": binary.Greater(),
    "GreaterOrEqual": binary.GreaterEqual(),
    "Less": binary.Less(),
    "LessOrEqual": binary.LessEqual(),
    "Mul": binary.Multiply(),
    "Or": binary.Maximum(),
    "Sub": binary.Subtract(),
    "Xor": binary.NotEqual(),
}
_VARIADIC: dict[str, Op] = {"Max": binary.Maximum(), "Min": binary.Minimum(), "Sum": binary.Add()}


def _combine(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return wrapping(partial(apply, op), a, b) if isinstance(op, binary.Numeric) else apply(op, a, b)


def _binary(op: Op, node: Node) -> Tensor:
    return _combine(op, node[0], node[1])


def _variadic(op: Op, node: Node) -> Tensor:
    return reduce(partial(_combine, op), node.inputs)


CONVERTERS.update({name: partial(_binary, op) for name, op in _BINARY.items()})
CONVERTERS.update({name: partial(_variadic, op) for name, op in _VARIADIC.items()})


@converts("Neg")
def _negate(node: Node) -> Tensor:
    return wrapping(lambda x: multiply(x, -1), node[0])


@converts("Abs")
def _magnitude(node: Node) -> Tensor:
    x = node[0]
    if x.dtype in COMPUTED_FLOATS:
        return apply(eltwise.Abs(), x)
    return where(less(x, 0), _negate(node), x)


@converts("Not")
def _invert(node: Node) -> Tensor:
    return equal(node[0], False)


@converts("BitwiseNot")
def _invert_bits(node: Node) -> Tensor:
    return apply(bitwise.BitwiseXor(), node[0], constant(-1, node[0].dtype))


@converts("BitShift")
def _shift(node: Node) -> Tensor:
    direction = node.attribute("direction", "")
    node.check.that(direction in ("LEFT", "RIGHT"), f"expected LEFT or RIGHT, got {direction!r}")
    op = bitwise.ShiftLeft() if direction == "LEFT" else bitwise.ShiftRight()
    return apply(op, node[0], node[1])


@converts("Where")
def _where(node: Node) -> Tensor:
    return where(node[0], node[1], node[2])


@converts("IsNaN")
def _is_nan(node: Node) -> Tensor:
    return apply(binary.NotEqual(), node[0], node[0])


@converts("IsInf")
def _is_infinite(node: Node) -> Tensor:
    found = constant(False)
    for name, value in (("detect_negative", -math.inf), ("detect_positive", math.inf)):
        wanted = value if node.flag(name, 1) else math.nan
        found = apply(binary.Maximum(), found, equal(node[0], wanted))
    return found


@converts("Sign")
def _sign(node: Node) -> Tensor:
    x = node[0]
    is_unsigned = DTYPES[x.dtype].kind == "u"
    return where(less(0, x), 1, x if is_unsigned else where(less(x, 0), -1, x))


@converts("Mean")
def _mean(node: Node) -> Tensor:
    return divide(_variadic(binary.Add(), node), len(node.inputs))


@converts("Mod")
def _remainder(node: Node) -> Tensor:
    return apply(binary.Mod(fmod=node.flag("fmod")), node[0], node[1])


def _is_whole(x: Tensor) -> bool:
    """Whether a constant holds only integers that are exact in both f32 and s64."""
    values = x.value.astype(float)
    return bool(((np.abs(values) <= 2**24) & (values == np.rint(values))).all())


@converts("Pow")
def _power(node: Node) -> Tensor:
    """The exponent may have another type than the base and the result."""
    x, exponent = node[0], node[1]
    is_whole = exponent.is_constant and _is_whole(exponent)
    if x.dtype in COMPUTED_FLOATS:
        exponent = cast(exponent, x.dtype) if is_whole or x.dtype == "f64" else exponent
        if exponent.dtype != x.dtype or exponent.scalar is None:
            return apply(binary.Power(), x, exponent)
        x = reshape(x, (1,) * (exponent.rank - x.rank) + x.shape)
        return apply(eltwise.Pow(exponent.scalar), x)
    integer = cast(exponent, "s64")
    exact = cast(apply(binary.Power(), cast(x, "s64"), integer), x.dtype)
    if is_whole or exponent.dtype not in COMPUTED_FLOATS:
        return exact
    # A float exponent is computed in f64, which would round a whole power beyond 2^53.
    is_integer = equal(cast(integer, exponent.dtype), exponent)
    return where(is_integer, exact, apply(binary.Power(), x, exponent))


@converts("Clip")
def _clip(node: Node) -> Tensor:
    """A bound that is not given is the type's largest finite value, so infinity is clipped."""
    x, bounds = node[0], [node.optional(1), node.optional(2)]
    if x.dtype in COMPUTED_FLOATS:
        largest = float(ml_dtypes.finfo(DTYPES[node.input_type(0)]).max)  # type: ignore[no-untyped-call]
        low = bounds[0] or constant(node.attribute("min", -largest), x.dtype)
        high = bounds[1] or constant(node.attribute("max", largest), x.dtype)
        if low.scalar is not None and high.scalar is not None:
            return apply(eltwise.Clamp(low.scalar, high.scalar), x)
        bounds = [low, high]
    for op, bound in zip((binary.Maximum(), binary.Minimum()), bounds, strict=True):
        x = apply(op, x, reshape(bound, ())) if bound else x
    return x
