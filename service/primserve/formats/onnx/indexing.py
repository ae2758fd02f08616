"""Converters for the operators that pick, repeat or rearrange elements by position."""

from functools import partial

from primserve.errors import ModelError
from primserve.formats.onnx.casts import wrapping
from primserve.formats.onnx.maths import clip, minimum, modulo, multiply, subtract, where
from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.ops.binary import GreaterEqual, LessEqual
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather, Pad, Range, Slice, positions, reversed_along
from primserve.graph.ops.layout import Broadcast, reshape, transpose, with_size
from primserve.graph.ops.reduction import CumProd, CumSum, TopK
from primserve.graph.tensor import Tensor, apply, apply_all, constant


def _pad_from_inside(x: Tensor, axis: int, begin: Dim, end: Dim, mode: str) -> Tensor:
    size = x.shape[axis]
    at = apply(Range(size + end, -begin))
    if mode == "edge":
        at = clip(at, 0, size - 1)
    elif mode == "wrap":
        at = modulo(at, size)
    else:
        at = modulo(at, 2 * size - 2)
        at = minimum(at, subtract(2 * size - 2, at))
    return apply(Gather(axis), x, at)


@converts("Pad")
def _pad(node: Node) -> Tensor:
    x, pads = node[0], node.required_ints(1, "pads")
    mode = node.choice("mode", "constant", "edge", "wrap", "reflect")
    axes = node.axes(node.ints(3) or range(x.rank), x.rank)
    node.check.equal("the number of pads", len(pads), 2 * len(axes))
    value = node.optional(2) or apply(
        TypeCast(x.dtype), constant(node.attribute("value", 0.0), "f32")
    )
    for axis, begin, end in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if begin == end == 0:
            continue
        before, after = (node.size(dims.maximum(each, 0)) for each in (begin, end))
        head, tail = (node.size(dims.maximum(-each, 0)) for each in (begin, end))
        # Negative pads crop, and may reach into the constant that the other end adds.
        if mode == "constant":
            x = apply(Pad(axis, before, after), x, value)
        x = apply(Slice(axis, head, x.shape[axis] - tail), x)
        if mode != "constant":
            x = _pad_from_inside(x, axis, before, after, mode)
        # With pads from a run, the size is a long sum that each later layer would make longer.
        x = apply(Slice(axis, 0, node.size(x.shape[axis])), x)
    return x


@converts("Tile")
def _tile(node: Node) -> Tensor:
    x, repeats = node[0], node.required_ints(1, "repeats")
    Checks().equal("the number of repeats", len(repeats), x.rank)
    for axis, count in enumerate(map(node.size, repeats)):
        apart = reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
        repeated = apply(Broadcast(with_size(apart.shape, axis, count)), apart)
        x = reshape(repeated, with_size(x.shape, axis, count * x.shape[axis]))
    return x


@converts("Trilu")
def _triangle(node: Node) -> Tensor:
    x, shift = node.ranked(0, 2), node.optional(1) or constant(0)
    diagonal = subtract(positions(x, -1), positions(x, -2))
    kept = apply(
        GreaterEqual() if node.flag("upper", 1) else LessEqual(), diagonal, reshape(shift, ())
    )
    return where(kept, x, 0)


def _blocks(node: Node) -> tuple[int, list[int]]:
    """Returns the block size, and the order of the channel and block axes within the depth."""
    size, mode = node.attribute("blocksize", 0), node.choice("mode", "DCR", "CRD")
    if size < 1:
        raise ModelError(f"expected a positive blocksize, got {size}")
    return size, [3, 5, 1] if mode == "DCR" else [1, 3, 5]


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Tensor:
    (size, depth), (n, c, h, w) = _blocks(node), node.ranked(0, 4, 4).shape
    y = transpose(reshape(node[0], (n, c, h // size, size, w // size, size)), [0, *depth, 2, 4])
    return reshape(y, (n, c * size * size, h // size, w // size))


@converts("DepthToSpace")
def _depth_to_space(node: Node) -> Tensor:
    (size, depth), (n, c, h, w) = _blocks(node), node.ranked(0, 4, 4).shape
    spatial, order = (n, c // size**2, h, size, w, size), [0, *depth, 2, 4]
    y = transpose(reshape(node[0], [spatial[axis] for axis in order]), map(order.index, range(6)))
    return reshape(y, (n, c // size**2, h * size, w * size))


def _cumulative(op: type[CumSum], neutral: int, node: Node) -> Tensor:
    x, listed = node[0], node.required_ints(1, "axis")
    node.check.equal("the number of axes", len(listed), 1)
    (axis,) = node.axes(listed, x.rank)
    backwards = node.flag("reverse")
    y = reversed_along(x, axis) if backwards else x
    if node.flag("exclusive"):
        shifted = apply(Pad(axis, 1, 0), y, constant(neutral, x.dtype))
        y = apply(Slice(axis, 0, x.shape[axis]), shifted)
    y = wrapping(partial(apply, op(axis)), y)
    return reversed_along(y, axis) if backwards else y


converts("CumSum")(partial(_cumulative, CumSum, 0))
converts("CumProd")(partial(_cumulative, CumProd, 1))


@converts("TopK")
def _top_k(node: Node) -> tuple[Tensor, ...]:
    node.ignore("sorted")  # any order is allowed without it
    k = node.ints(1) or node.attribute("k", None, "INT")
    k = k[0] if isinstance(k, tuple) and len(k) == 1 else k
    node.check.that(isinstance(k, Dim), f"expected one number for k, got {k}")
    op = TopK(node.size(k), node.attribute("axis", -1), node.flag("largest", 1))
    return apply_all(op, node[0])


def _arg_extreme(largest: bool, node: Node) -> Tensor:
    x, from_the_end = node[0], node.flag("select_last_index")
    axis = Checks().axis(node.attribute("axis", 0), x.rank)
    # ArgMin must return the first NaN too, but TopK ranks NaN highest, so negate and take the
    # largest.
    if not largest and x.dtype == "f32":
        x, largest = multiply(x, -1), True
    _, at = apply_all(TopK(1, axis, largest), reversed_along(x, axis) if from_the_end else x)
    at = subtract(x.shape[axis] - 1, at) if from_the_end else at
    return at if node.flag("keepdims", 1) else reshape(at, x.shape[:axis] + x.shape[axis + 1 :])


converts("ArgMax")(partial(_arg_extreme, True))
converts("ArgMin")(partial(_arg_extreme, False))
