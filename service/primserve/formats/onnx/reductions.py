"""Converters for the operators that reduce some axes."""

import math
from collections.abc import Callable
from functools import partial

from primserve.formats.onnx.casts import cast, wrapping
from primserve.formats.onnx.maths import add, less, multiply, subtract, where
from primserve.formats.onnx.node import CONVERTERS, Node, converts
from primserve.graph.ops import reduction
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Abs, Exp, Log
from primserve.graph.ops.layout import reshape
from primserve.graph.tensor import Tensor, apply
from primserve.native import COMPUTED_FLOATS


def _axes(node: Node) -> tuple[int, ...]:
    axes = tuple(node.axes(node.ints(1, "axes") or (), node[0].rank))
    return axes if node.flag("noop_with_empty_axes") or axes else tuple(range(node[0].rank))


def _reduce(op: type[reduction.Reduce], node: Node, x: Tensor | None = None) -> Tensor:
    return apply(op(_axes(node), node.flag("keepdims", 1)), x or node[0])


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype in COMPUTED_FLOATS else cast(x, "f64")


CONVERTERS.update({op.__name__: partial(_reduce, op) for op in reduction.Reduce.__subclasses__()})


@converts("ReduceL1")
def _sum_of_magnitudes(node: Node) -> Tensor:
    x = node[0]
    if x.dtype in COMPUTED_FLOATS:
        return _reduce(reduction.ReduceL1, node)
    wide = x if x.dtype == "u64" else cast(x, "s64")
    magnitudes = where(less(wide, 0), subtract(0, wide), wide)
    return apply(TypeCast(x.dtype), _reduce(reduction.ReduceSum, node, magnitudes))


@converts("ReduceL2")
def _length(node: Node) -> Tensor:
    return cast(_reduce(reduction.ReduceL2, node, _as_float(node[0])), node[0].dtype)


@converts("ReduceSumSquare")
def _sum_of_squares(node: Node) -> Tensor:
    total = partial(apply, reduction.ReduceSum(_axes(node), node.flag("keepdims", 1)))
    return wrapping(lambda x: total(multiply(x, x)), node[0])


def _log_sum(op: reduction.ReduceSum, x: Tensor) -> Tensor:
    return apply(Log(), apply(op, x))


def _log_sum_exp(op: reduction.ReduceSum, x: Tensor) -> Tensor:
    """Subtracts the largest value, if it is finite, so that no exponential overflows."""
    top = apply(reduction.ReduceMax(op.axes, keep_dims=True), x)
    top = where(less(apply(Abs(), top), math.inf), top, 0)
    y = _log_sum(op, apply(Exp(), subtract(x, top)))
    return add(y, reshape(top, y.shape))


def _logarithm(compute: Callable[[reduction.ReduceSum, Tensor], Tensor], node: Node) -> Tensor:
    x, op = node[0], reduction.ReduceSum(_axes(node), node.flag("keepdims", 1))
    return cast(compute(op, _as_float(x)), x.dtype)


converts("ReduceLogSum")(partial(_logarithm, _log_sum))
converts("ReduceLogSumExp")(partial(_logarithm, _log_sum_exp))
