"""Converters for the activations, and for the other functions of one float."""

from collections.abc import Callable
from functools import partial

from primserve.formats.onnx.casts import cast, wrapping
from primserve.formats.onnx.maths import add, divide, less, maximum, multiply, subtract, where
from primserve.formats.onnx.node import CONVERTERS, Node, converts
from primserve.graph.op import Op
from primserve.graph.ops import eltwise
from primserve.graph.ops.prelu import PReLU
from primserve.graph.tensor import Tensor, apply
from primserve.native import COMPUTED_FLOATS

# Operators that are one op of ours.
_DIRECT: dict[str, Callable[[Node], Op]] = {
    "Ceil": lambda node: eltwise.Ceil(),
    "Floor": lambda node: eltwise.Floor(),
    "Elu": lambda node: eltwise.Elu(node.attribute("alpha", 1.0)),
    "Erf": lambda node: eltwise.Erf(),
    "Exp": lambda node: eltwise.Exp(),
    "Expm1": lambda node: eltwise.Expm1(),
    "Gelu": lambda node: eltwise.GELU(
        "gelu_tanh" if node.choice("approximate", "none", "tanh") == "tanh" else "gelu_erf"
    ),
    "HardSigmoid": lambda node: eltwise.HardSigmoid(
        node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    ),
    "HardSwish": lambda node: eltwise.HardSwish(),
    "LeakyRelu": lambda node: eltwise.LeakyReLU(node.attribute("alpha", 0.01)),
    "Log": lambda node: eltwise.Log(),
    "Log1p": lambda node: eltwise.Log1p(),
    "Mish": lambda node: eltwise.Mish(),
    "Reciprocal": lambda node: eltwise.Reciprocal(),
    "Round": lambda node: eltwise.Round(),
    "Sigmoid": lambda node: eltwise.Sigmoid(),
    "Softplus": lambda node: eltwise.SoftPlus(),
    "Sqrt": lambda node: eltwise.Sqrt(),
    "Tanh": lambda node: eltwise.Tanh(),
}


def _direct(make: Callable[[Node], Op], node: Node) -> Tensor:
    return apply(make(node), node[0])


CONVERTERS.update({name: partial(_direct, make) for name, make in _DIRECT.items()})


@converts("Relu")
def _relu(node: Node) -> Tensor:
    x = node[0]
    return apply(eltwise.ReLU(), x) if x.dtype == "f32" else maximum(x, 0)


@converts("PRelu")
def _prelu(node: Node) -> Tensor:
    x, slope = node[0], node[1]
    if x.dtype == "f32":
        return apply(PReLU(per_channel_broadcast=False), x, slope)
    node.check.stretches(slope.shape, x.shape)
    return where(less(x, 0), wrapping(multiply, x, slope), x)


@converts("Selu")
def _selu(node: Node) -> Tensor:
    # The defaults are f32, as a given attribute would be.
    y = apply(eltwise.Elu(node.attribute("alpha", 1.6732631921768188)), node[0])
    return multiply(y, node.attribute("gamma", 1.0507010221481323))


@converts("Celu")
def _celu(node: Node) -> Tensor:
    x, alpha = node[0], node.attribute("alpha", 1.0)
    return where(less(0, x), x, multiply(apply(eltwise.Expm1(), divide(x, alpha)), alpha))


@converts("Swish")
def _swish(node: Node) -> Tensor:
    x, alpha = node[0], node.attribute("alpha", 1.0)
    if alpha == 1:
        return apply(eltwise.Swish(), x)
    return multiply(x, apply(eltwise.Sigmoid(), multiply(x, alpha)))


@converts("Softsign")
def _softsign(node: Node) -> Tensor:
    return divide(node[0], add(apply(eltwise.Abs(), node[0]), 1))


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node) -> Tensor:
    return where(less(node.attribute("alpha", 1.0), node[0]), node[0], 0)


@converts("Shrink")
def _shrink(node: Node) -> Tensor:
    """The attributes are floats even where x holds integers."""
    limit, bias = node.attribute("lambd", 0.5), node.attribute("bias", 0.0)
    x = node[0] if node[0].dtype in COMPUTED_FLOATS else cast(node[0], "f64")
    y = where(less(x, -limit), add(x, bias), where(less(limit, x), subtract(x, bias), 0))
    return cast(y, node[0].dtype)
