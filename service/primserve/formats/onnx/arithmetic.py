"""Converters for the operators that work element by element, and for reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from primserve.errors import UnsupportedError
from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.node import CONVERTERS, Node, converts
from primserve.graph import dims
from primserve.graph.op import Op
from primserve.graph.ops import binary, eltwise, reduction
from primserve.graph.ops.layout import TypeCast, reshape
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import DTYPES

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


def _direct(make: Callable[[Node], Op], node: Node) -> Tensor:
    return apply(make(node), *node.inputs)


def _pairwise(op: Op, node: Node) -> Tensor:
    return reduce(partial(apply, op), node.inputs[1:], node[0])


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
    return apply(binary.Multiply(), node[0], constant(-1, node[0].dtype))


@converts("Abs")
def _magnitude(node: Node) -> Tensor:
    x = node[0]
    return (
        apply(eltwise.Abs(), x) if x.dtype == "f32" else apply(binary.Maximum(), x, _negate(node))
    )


@converts("Not")
def _invert(node: Node) -> Tensor:
    return apply(binary.Equal(), node[0], constant(False))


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
    y = x = node[0]
    for side, value in ((binary.Less(), -1), (binary.Greater(), 1)):
        y = apply(
            binary.Select(), apply(side, x, constant(0, x.dtype)), constant(value, x.dtype), y
        )
    return y


@converts("Selu")
def _selu(node: Node) -> Tensor:
    y = apply(eltwise.Elu(node.attribute("alpha", 1.6732632)), node[0])
    return apply(binary.Multiply(), y, constant(node.attribute("gamma", 1.050701), "f32"))


@converts("Mean")
def _mean(node: Node) -> Tensor:
    return apply(binary.Divide(), _pairwise(binary.Add(), node), constant(len(node.inputs), "f32"))


@converts("Mod")
def _remainder(node: Node) -> Tensor:
    a, b = node[0], node[1]
    if a.dtype not in ("s32", "s64"):
        raise UnsupportedError(f"expected s32 or s64, got {a}")

    def truncated(x: Tensor) -> Tensor:
        return apply(
            binary.Subtract(), x, apply(binary.Multiply(), apply(binary.Divide(), x, b), b)
        )

    # A second round gives the remainder the divisor's sign.
    return (
        truncated(a)
        if node.attribute("fmod", 0)
        else truncated(apply(binary.Add(), truncated(a), b))
    )


@converts("Pow")
def _power(node: Node) -> Tensor:
    x, exponent = node[0], node[1].scalar
    if exponent is None:
        raise UnsupportedError("the exponent must be one constant")
    return apply(eltwise.Pow(exponent), reshape(x, (1,) * (node[1].rank - x.rank) + x.shape))


@converts("PRelu")
def _prelu(node: Node) -> Tensor:
    x = node[0]
    positive = apply(binary.Greater(), x, constant(0, x.dtype))
    return apply(binary.Select(), positive, x, apply(binary.Multiply(), x, node[1]))


@converts("Clip")
def _clip(node: Node) -> Tensor:
    x, low, high = node[0], node.optional(1), node.optional(2)
    least = low.scalar if low else node.attribute("min", -math.inf)
    most = high.scalar if high else node.attribute("max", math.inf)
    if x.dtype == "f32" and least is not None and most is not None:
        return apply(eltwise.Clamp(least, most), x)
    x = apply(binary.Maximum(), x, low) if low else x
    return apply(binary.Minimum(), x, high) if high else x


def _toward_zero(x: Tensor) -> Tensor:
    if x.is_constant:
        return constant(np.trunc(x.value))
    negative = apply(binary.Less(), x, constant(0, "f32"))
    return apply(binary.Select(), negative, apply(eltwise.Ceil(), x), apply(eltwise.Floor(), x))


@converts("Cast", "CastLike")
def _cast(node: Node) -> Tensor:
    x = node[0]
    dtype = node[1].dtype if node.optional(1) else dtype_of(node.attribute("to", 0))
    if x.dtype == "f32" and dtype not in ("f32", "boolean"):
        x = _toward_zero(x)
    elif dtype in ("s16", "s8", "u8") and not np.can_cast(DTYPES[x.dtype], DTYPES[dtype]):
        # ONNX wraps what does not fit, and our cast saturates.
        raise UnsupportedError(f"narrowing {x.dtype} to {dtype} is not supported")
    return apply(TypeCast(dtype), x)
