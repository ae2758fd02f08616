"""Converters for pooling."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import TypeVar

from primserve.errors import UnsupportedError
from primserve.formats.onnx.maths import add, divide, modulo, multiply
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.patches import winning_cells
from primserve.formats.onnx.windows import window_of
from primserve.graph import dims
from primserve.graph.dims import Shape
from primserve.graph.ops.eltwise import Abs, Pow
from primserve.graph.ops.indexing import Pad, Range
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.pooling import AvgPool, MaxPool, Pool
from primserve.graph.ops.quantization import DEQUANTIZER, INT8_TYPES, quantizer
from primserve.graph.ops.reduction import Reduce, ReduceMax, ReduceMean, ReduceSum
from primserve.graph.tensor import Tensor, apply, constant

_Pool = TypeVar("_Pool", bound=Pool)


def _rounds_up(node: Node, op: Pool) -> bool:
    return node.flag("ceil_mode") and op.auto_pad in ("None", "VALID")


def _rounded(node: Node, op: _Pool) -> _Pool:
    """Rounds up by padding. Unlike our own `ceil`, ONNX starts no window beyond the input."""
    if not _rounds_up(node, op):
        return op
    op = op.explicit(node.check, node[0], op.kernel)
    axes = zip(op.pads_end, op.strides, op.spans(op.kernel), strict=True)
    return replace(
        op, pads_end=tuple(dims.minimum(end + step, span) - 1 for end, step, span in axes)
    )


def _as_floats(node: Node) -> Tensor:
    x = node.ranked(0, 3, 5)
    return apply(DEQUANTIZER, x, constant(1, "f32")) if x.dtype in INT8_TYPES else x


def _as_given(node: Node, y: Tensor) -> Tensor:
    dtype = node[0].dtype
    return apply(quantizer(dtype), y, constant(1, "f32")) if dtype in INT8_TYPES else y


def _column_major(cells: Tensor, image: Shape) -> Tensor:
    parts = [
        multiply(
            modulo(divide(cells, dims.product(image[axis + 1 :])), size), dims.product(image[:axis])
        )
        for axis, size in enumerate(image)
    ]
    return reduce(add, parts)


@converts("MaxPool")
def _max_pool(node: Node) -> list[Tensor]:
    x, is_column_major = _as_floats(node), node.flag("storage_order")
    op = _rounded(node, MaxPool(kernel=node.attribute("kernel_shape", ()), **window_of(node)))
    y = apply(op, x)
    if not node.has_output_after_first:
        return [_as_given(node, y)]
    planes, image = x.shape[:2], x.shape[2:]
    cells = winning_cells(op.explicit(node.check, x, op.kernel), x, y)
    cells = _column_major(cells, image) if is_column_major else cells
    starts = multiply(apply(Range(dims.product(planes))), dims.product(image))
    return [_as_given(node, y), add(cells, reshape(starts, (*planes, *[1] * len(image))))]


def _require_whole_windows(node: Node, given: Pool, rounded: Pool) -> None:
    """ONNX's reference counts the missing cells of a dilated window. ONNX Runtime does not."""
    what = "libraries disagree on ceil_mode with count_include_pad here"
    counts = (each.output_sizes(node.check, node[0], each.kernel) for each in (given, rounded))
    for whole, every in zip(*counts, strict=True):
        if dims.is_at_least(every, whole + 1):
            raise UnsupportedError(what)
        node.check.at_least(f"the number of whole windows, as {what}", whole, every)


@converts("AveragePool")
def _average_pool(node: Node) -> Tensor:
    x, kernel = _as_floats(node), node.attribute("kernel_shape", ())
    given = AvgPool(
        kernel=kernel, exclude_pad=not node.flag("count_include_pad"), **window_of(node)
    )
    op = _rounded(node, given)
    if _rounds_up(node, given) and not op.exclude_pad:
        given = given.explicit(node.check, x, kernel)
        if max(op.dilations) > 1:
            _require_whole_windows(node, given, op)
        # The average counts the given padding, but not the cells that rounding up adds.
        ends = tuple(map(dims.minimum, given.pads_end, op.pads_end))
        for axis, pads in enumerate(zip(op.pads_begin, ends, strict=True), start=2):
            x = apply(Pad(axis, *pads), x, constant(0, x.dtype))
        added = tuple(map(operator.sub, op.pads_end, ends))
        op = replace(op, pads_begin=(), pads_end=added, exclude_pad=True)
    return _as_given(node, apply(op, x))


def _norm(node: Node, total: Callable[[Tensor], Tensor]) -> Tensor:
    p = node.attribute("p", 2)
    node.check.at_least("p", p, 1)
    return apply(Pow(1 / p), total(apply(Pow(float(p)), apply(Abs(), node[0]))))


@converts("LpPool")
def _lp_pool(node: Node) -> Tensor:
    kernel = node.attribute("kernel_shape", ())
    op = _rounded(node, AvgPool(kernel=kernel, exclude_pad=False, **window_of(node)))
    return _norm(node, lambda powers: multiply(apply(op, powers), float(math.prod(kernel))))


def _globally(kind: type[Reduce], x: Tensor) -> Tensor:
    return apply(kind(tuple(range(2, x.rank)), keep_dims=True), x)


converts("GlobalAveragePool")(lambda node: _globally(ReduceMean, node[0]))
converts("GlobalMaxPool")(lambda node: _globally(ReduceMax, node[0]))
converts("GlobalLpPool")(lambda node: _norm(node, partial(_globally, ReduceSum)))
