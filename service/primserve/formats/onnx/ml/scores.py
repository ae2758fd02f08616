"""The post_transform of a model's scores."""

import math

from primserve.formats.onnx.maths import add, divide, less, multiply, subtract, where
from primserve.formats.onnx.node import Node
from primserve.graph.ops.eltwise import Abs, Exp, Log, Sigmoid, Sqrt
from primserve.graph.ops.layout import Concat
from primserve.graph.ops.reduction import ReduceMax, ReduceSum
from primserve.graph.ops.softmax import SoftMax
from primserve.graph.tensor import Tensor, apply, constant

# In the order of TreeEnsemble's numbers for them.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")

# SOFTMAX_ZERO takes a score of this size or less for a class that got none.
_NO_SCORE = 1e-7
# The constant of Winitzki's approximation of the inverse error function, which defines PROBIT in
# both ONNX Runtime and ONNX's reference.
_WINITZKI = 0.147


def post_transform(node: Node) -> str:
    return str(node.choice("post_transform", *TRANSFORMS))


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    powers = apply(Exp(), subtract(scores, apply(ReduceMax((1,), keep_dims=True), scores)))
    powers = where(less(_NO_SCORE, apply(Abs(), scores)), powers, 0)
    return divide(powers, apply(ReduceSum((1,), keep_dims=True), powers))


def _probit(p: Tensor) -> Tensor:
    x = subtract(multiply(p, 2), 1)
    logarithm = apply(Log(), multiply(subtract(1, x), add(1, x)))
    middle = add(multiply(logarithm, 0.5), 2 / (math.pi * _WINITZKI))
    # The root of a quadratic, in the form that does not cancel where p is near a half.
    product = divide(logarithm, -_WINITZKI)
    root = apply(Sqrt(), add(multiply(middle, middle), product))
    square = where(less(0, middle), divide(product, add(root, middle)), subtract(root, middle))
    size = apply(Sqrt(), multiply(square, 2))
    return where(less(x, 0), multiply(size, -1), size)


def transformed(scores: Tensor, transform: str) -> Tensor:
    """Of the transforms, only PROBIT applies to a single column."""
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "SOFTMAX_ZERO":
        return _softmax_of_nonzero(scores)
    return apply(SoftMax(1) if transform == "SOFTMAX" else Sigmoid(), scores)


def both_classes(score: Tensor, transform: str, is_probability: bool) -> Tensor:
    """Two columns from the second class's score, which is a probability or else a margin."""
    if is_probability and transform != "LOGISTIC":
        scores = apply(Concat(1), subtract(1, score), score)
    else:
        scores = multiply(score, constant([-1, 1], score.dtype))
    return transformed(scores, transform if transform in ("LOGISTIC", "PROBIT") else "NONE")
