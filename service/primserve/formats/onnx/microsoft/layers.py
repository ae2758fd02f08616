"""Converters for activations, and for the matmuls and convolutions that have them fused in."""

from collections.abc import Callable

from primserve.errors import UnsupportedError
from primserve.formats.onnx.heads import split_last
from primserve.formats.onnx.maths import add, multiply
from primserve.formats.onnx.microsoft.domain import as_standard, microsoft
from primserve.formats.onnx.node import Node
from primserve.graph.op import Op
from primserve.graph.ops import eltwise
from primserve.graph.ops.layout import move_axis
from primserve.graph.ops.matmul import MatMul
from primserve.graph.tensor import Tensor, apply

# The activations that ONNX Runtime fuses, each with the number of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Op], int]] = {
    "Clip": (eltwise.Clamp, 2),
    "Elu": (eltwise.Elu, 1),
    "HardSigmoid": (eltwise.HardSigmoid, 2),
    "HardSwish": (eltwise.HardSwish, 0),
    "LeakyRelu": (eltwise.LeakyReLU, 1),
    "Relu": (eltwise.ReLU, 0),
    "Sigmoid": (eltwise.Sigmoid, 0),
    "Softplus": (eltwise.SoftPlus, 0),
    "Tanh": (eltwise.Tanh, 0),
}
_FAST_GELU = eltwise.GELU("gelu_tanh")


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return add(x, bias) if bias else x


microsoft("Gelu")(lambda node: apply(eltwise.GELU(), node[0]))
microsoft("BiasGelu")(lambda node: apply(eltwise.GELU(), add(node[0], node[1])))
microsoft("FastGelu")(lambda node: apply(_FAST_GELU, _biased(node[0], node.optional(1))))
microsoft("BiasAdd")(lambda node: add(add(node[0], node[1]), node[2]))


@microsoft("QuickGelu")
def _quick_gelu(node: Node) -> Tensor:
    x, alpha = node[0], node.attribute("alpha", 1.702)
    return multiply(x, apply(eltwise.Sigmoid(), x if alpha == 1 else multiply(x, alpha)))


@microsoft("GemmFastGelu")
def _gemm_fast_gelu(node: Node) -> Tensor:
    return apply(_FAST_GELU, _biased(apply(MatMul(), node[0], node[1]), node.optional(2)))


@microsoft("BiasSplitGelu")
def _bias_split_gelu(node: Node) -> Tensor:
    x = add(node.ranked(0, 1), node[1])
    half = x.shape[-1] // 2
    node.check.equal("an even number of channels", x.shape[-1], 2 * half)
    left, right = split_last(x, half, half)
    return multiply(left, apply(eltwise.GELU(), right))


@microsoft("FusedMatMul", "TransposeMatMul")
def _fused_matmul(node: Node) -> Tensor:
    a, b = (
        move_axis(node.ranked(index, 3), 0, -2) if node.flag(f"transBatch{side}") else node[index]
        for index, side in enumerate("AB")
    )
    y = apply(MatMul(node.flag("transA"), node.flag("transB")), a, b)
    return y if (alpha := node.attribute("alpha", 1.0)) == 1 else multiply(y, alpha)


def _activated(node: Node, x: Tensor, parameters: tuple[float, ...]) -> Tensor:
    if not (name := node.attribute("activation", "")):
        return x
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"activation {name!r} is not supported")
    make, count = _ACTIVATIONS[name]
    node.check.at_least(f"the number of parameters of {name}", len(parameters), count)
    return apply(make(*parameters[:count]), x)


@microsoft("FusedGemm")
def _fused_gemm(node: Node) -> Tensor:
    given = (node.attribute(f"activation_{name}", None, "FLOAT") for name in ("alpha", "beta"))
    y = as_standard("Gemm", node, node[0], node[1], node.optional(2))
    return _activated(node, y, tuple(each for each in given if each is not None))


@microsoft("FusedConv")
def _fused_convolution(node: Node) -> Tensor:
    y = _biased(as_standard("Conv", node, node[0], node[1], node.optional(2)), node.optional(3))
    return _activated(node, y, node.attribute("activation_params", (), "FLOATS"))


@microsoft("NhwcConv")
def _channels_last_convolution(node: Node) -> Tensor:
    x, weights = (move_axis(node.ranked(index, 3), -1, 1) for index in (0, 1))
    return move_axis(as_standard("Conv", node, x, weights, node.optional(2)), 1, -1)


@microsoft("NhwcMaxPool")
def _channels_last_pool(node: Node) -> Tensor:
    return move_axis(as_standard("MaxPool", node, move_axis(node.ranked(0, 3), -1, 1)), 1, -1)
