"""Converters for the operators that draw random numbers. All of them start from uniform ones."""

import math
import zlib

from primserve.formats.onnx.casts import cast
from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.maths import add, divide, less, minimum, multiply, subtract, where
from primserve.formats.onnx.node import Node, converts
from primserve.graph.dims import Shape
from primserve.graph.ops import eltwise
from primserve.graph.ops.binary import LessEqual
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import Broadcast, reshape
from primserve.graph.ops.random import RandomUniform
from primserve.graph.ops.reduction import CumSum, ReduceSum
from primserve.graph.ops.softmax import SoftMax
from primserve.graph.tensor import Tensor, apply, check_float, constant
from primserve.native import ALL_FLOATS


def _uniform(node: Node, shape: Shape, dtype: str, seed_type: str = "FLOAT") -> Tensor:
    """Each call for a node has its own stream, and so has each copy in an unrolled loop."""
    if (seed := node.attribute("seed", None, seed_type)) is not None:
        streams = node.scope.work.random_streams
        streams[node.proto.output[0]] += 1
        seed = zlib.crc32(float(seed).hex().encode()) << 24 | streams[node.proto.output[0]]
    return apply(RandomUniform(shape, "f64" if dtype == "f64" else "f32", seed))


def _result_type(node: Node, default: str) -> str:
    code = node.attribute("dtype", 0)
    node.result_floats[0] = dtype_of(code) if code else default
    return node.result_floats[0]


def _shape_and_type(node: Node) -> tuple[Shape, str]:
    """Of the input, for the operators that have one, or else as the attributes say."""
    like = node.optional(0)
    dtype = _result_type(node, node.input_type(0) if like else "f32")
    node.check.that(dtype in ALL_FLOATS, f"expected a float type, got {dtype}")
    return like.shape if like else node.required_ints(0, "shape"), dtype


@converts("RandomUniform", "RandomUniformLike")
def _random_uniform(node: Node) -> Tensor:
    low, high = node.attribute("low", 0.0), node.attribute("high", 1.0)
    return add(multiply(_uniform(node, *_shape_and_type(node)), high - low), low)


@converts("RandomNormal", "RandomNormalLike")
def _random_normal(node: Node) -> Tensor:
    """By the Box-Muller transform."""
    u, v = (_uniform(node, *_shape_and_type(node)) for _ in range(2))
    radius = apply(eltwise.Sqrt(), multiply(apply(eltwise.Log1p(), multiply(u, -1)), -2))
    standard = multiply(radius, apply(eltwise.Cos(), multiply(v, math.tau)))
    return add(multiply(standard, node.attribute("scale", 1.0)), node.attribute("mean", 0.0))


@converts("Bernoulli")
def _bernoulli(node: Node) -> Tensor:
    chances = node[0]
    drawn = _uniform(node, chances.shape, check_float(chances))
    return cast(less(drawn, chances), _result_type(node, node.input_type(0)))


@converts("Multinomial")
def _multinomial(node: Node) -> Tensor:
    """A sample is the number of classes whose running total is at most a uniform draw."""
    logits, dtype = node.ranked(0, 2, 2), _result_type(node, "s32")
    node.check.that(dtype in ("s32", "s64"), f"expected s32 or s64 samples, got {dtype}")
    (batch, classes), count = logits.shape, node.attribute("sample_size", 1)
    node.check.at_least("the number of classes", classes, 1)
    # In f32, the totals of a large vocabulary would round its rare classes away.
    totals = apply(CumSum(1), apply(SoftMax(1), cast(logits, "f64")))
    totals = reshape(totals, (batch, 1, classes))
    whole = apply(Slice(2, classes - 1), totals)
    drawn = multiply(_uniform(node, (batch, count, 1), "f64"), whole)
    passed = apply(ReduceSum((2,)), cast(apply(LessEqual(), totals, drawn), "s32"))
    return cast(minimum(passed, classes - 1), dtype)


@converts("Dropout")
def _dropout(node: Node) -> list[Tensor]:
    x = node[0]
    ratio, training = node.optional(1) or constant(0.5, "f32"), node.optional(2)
    node.ignore("ratio", "seed")  # the opsets with a ratio attribute have no training mode
    if not training or training.scalar == 0:
        return [
            x,
            apply(Broadcast(x.shape), constant(1, "boolean" if node.opset >= 10 else x.dtype)),
        ]
    ratio = where(reshape(training, ()), cast(reshape(ratio, ()), check_float(x)), 0)
    kept = apply(LessEqual(), ratio, _uniform(node, x.shape, x.dtype, "INT"))
    return [multiply(multiply(x, cast(kept, x.dtype)), divide(1, subtract(1, ratio))), kept]
