"""Converters for the operators that work element by element, and for reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce

from primserve.formats.onnx.casts import NARROW_INTEGERS, cast
from primserve.formats.onnx.maths import divide, equal, less, multiply, where
from primserve.formats.onnx.node import CONVERTERS, Node, converts
from primserve.graph import dims
from primserve.graph.op import Op
from primserve.graph.ops import binary, eltwise, reduction
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.prelu import PReLU
from primserve.graph.tensor import Tensor, apply, check_dtype, constant

# Operators that are one op of ours, on the same inputs.
_DIRECT: dict[str, Callable[[Node], Op]] = {
    "Ceil": lambda node: eltwise.Ceil(),
    "Cos": lambda node: eltwise.Cos(),
    "Floor": lambda node: eltwise.Floor(),
    "Sin": lambda node: eltwise.Sin(),
    "Elu": lambda node: eltwise.Elu(node.attribute("alpha", 1.0)),
    "Erf": lambda node: eltwise.Erf(),
    "Exp": lambda node: eltwise.Exp(),
    "Gelu": lambda node: eltwise.GELU(
        "gelu_tanh" if node.attribute("approximate", "") == "tanh" else "gelu_erf"
    ),
    "HardSigmoid": lambda node: eltwise.HardSigmoid(
        node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    ),
    "HardSwish": lambda node: eltwise.HardSwish(),
    "LeakyRelu": lambda node: eltwise.LeakyReLU(node.attribute("alpha", 0.01)),
    "Log": lambda node: eltwise.Log(),
    "Mish": lambda node: eltwise.Mish(),
    "Reciprocal": lambda node: eltwise.Reciprocal(),
    "Relu": lambda node: eltwise.ReLU(),
    "Round": lambda node: eltwise.Round(),
    "Sigmoid": lambda node: eltwise.Sigmoid(),
    "Softplus": lambda node: eltwise.SoftPlus(),
    "Sqrt": lambda node: eltwise.Sqrt(),
    "Tanh": lambda node: eltwise.Tanh(),
    "Where": lambda node: binary.Select(),
}

# Operators that combine their inputs two at a time.
_PAIRWISE: dict[str, Op] = {
    "Add": binary.Add(),
    "And": binary.Minimum(),
    "Div": binary.Divide(),
    "Equal": binary.Equal(),
    "Greater": binary.Greater(),
    "GreaterOrEqual": binary.GreaterEqual(),
    "Less": binary.Less(),
    "LessOrEqual": binary.LessEqual(),
    "Max": binary.Maximum(),
    "Min": binary.Minimum(),
    "Mul": binary.Multiply(),
    "Or": binary.Maximum(),
    "Sub": binary.Subtract(),
    "Sum": binary.Add(),
    "Xor": binary.NotEqual(),
}


def _wrapping(op: Op, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in NARROW_INTEGERS or not isinstance(op, binary.Numeric):
        return apply(op, a, b)
    check_dtype(a.dtype, b)
    return cast(apply(op, cast(a, "s64"), cast(b, "s64")), a.dtype)


def _direct(make: Callable[[Node], Op], node: Node) -> Tensor:
    return apply(make(node), *node.inputs)


def _pairwise(op: Op, node: Node) -> Tensor:
    return reduce(partial(_wrapping, op), node.inputs[1:], node[0])


def _reduce(op: type[reduction.Reduce], node: Node) -> Tensor:
    axes = dims.static(node.extents(1, "axes") or ())
    if not axes and not node.attribute("noop_with_empty_axes", 0):
        axes = tuple(range(node[0].rank))
    return apply(op(axes, bool(node.attribute("keepdims", 1))), node[0])


CONVERTERS.update({name: partial(_direct, make) for name, make in _DIRECT.items()})
CONVERTERS.update({name: partial(_pairwise, op) for name, op in _PAIRWISE.items()})
CONVERTERS.update({op.__name__: partial(_reduce, op) for op in reduction.Reduce.__subclasses__()})


@converts("Neg")
def _negate(node: Node) -> Tensor:
    return cast(
        multiply(cast(node[0], "f32" if node[0].dtype == "f32" else "s64"), -1), node[0].dtype
    )


@converts("Abs")
def _magnitude(node: Node) -> Tensor:
    x = node[0]
    return apply(eltwise.Abs(), x) if x.dtype == "f32" else where(less(x, 0), _negate(node), x)


@converts("Not")
def _invert(node: Node) -> Tensor:
    return equal(node[0], False)


@converts("IsNaN")
def _is_nan(node: Node) -> Tensor:
    return apply(binary.NotEqual(), node[0], node[0])


@converts("IsInf")
def _is_infinite(node: Node) -> Tensor:
    found = constant(False)
    for name, value in (("detect_negative", -math.inf), ("detect_positive", math.inf)):
        wanted = constant(value if node.attribute(name, 1) else math.nan, "f32")
        found = apply(binary.Maximum(), found, apply(binary.Equal(), node[0], wanted))
    return found


@converts("Sign")
def _sign(node: Node) -> Tensor:
    x = node[0]
    return where(less(0, x), 1, x if x.dtype == "u8" else where(less(x, 0), -1, x))


@converts("Selu")
def _selu(node: Node) -> Tensor:
    y = apply(eltwise.Elu(node.attribute("alpha", 1.6732632)), node[0])
    return multiply(y, node.attribute("gamma", 1.050701))


@converts("Mean")
def _mean(node: Node) -> Tensor:
    return divide(_pairwise(binary.Add(), node), len(node.inputs))


@converts("Mod")
def _remainder(node: Node) -> Tensor:
    return apply(binary.Mod(fmod=bool(node.attribute("fmod", 0))), node[0], node[1])


@converts("Pow")
def _power(node: Node) -> Tensor:
    """The exponent may have another type than the base and the result."""
    x, exponent = node[0], node[1]
    if x.dtype == "f32" and exponent.scalar is not None:
        return apply(
            eltwise.Pow(exponent.scalar), reshape(x, (1,) * (exponent.rank - x.rank) + x.shape)
        )
    dtype = "f32" if "f32" in (x.dtype, exponent.dtype) else "s64"
    return cast(apply(binary.Power(), cast(x, dtype), cast(exponent, dtype)), x.dtype)


@converts("PRelu")
def _prelu(node: Node) -> Tensor:
    return apply(PReLU(per_channel_broadcast=False), node[0], node[1])


@converts("Clip")
def _clip(node: Node) -> Tensor:
    x, low, high = node[0], node.optional(1), node.optional(2)
    least = low.scalar if low else node.attribute("min", -math.inf)
    most = high.scalar if high else node.attribute("max", math.inf)
    if x.dtype == "f32" and least is not None and most is not None:
        return apply(eltwise.Clamp(least, most), x)
    x = apply(binary.Maximum(), x, low) if low else x
    return apply(binary.Minimum(), x, high) if high else x
