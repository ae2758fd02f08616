"""Converters for constants, and for the operators that move elements or work on shapes."""

import math
from itertools import accumulate, pairwise

import numpy as np

from primserve.errors import UnsupportedError
from primserve.formats.onnx.maths import add, divide, multiply, subtract
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.shape_arithmetic import as_symbolic
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.ops.cast import TypeCast, widened
from primserve.graph.ops.eltwise import Ceil
from primserve.graph.ops.indexing import Gather, Range, Slice
from primserve.graph.ops.layout import Broadcast, Concat, StaticReshape, reshape, transpose
from primserve.graph.tensor import Tensor, apply, check_dtype, constant


def _value(node: Node) -> Tensor | None:
    if (proto := node.attribute("value", None, "TENSOR")) is None:
        return None
    tensor = node.file.tensor(proto)
    node.result_floats[0] = tensor.dtype
    return widened(tensor)


@converts("Constant")
def _constant(node: Node) -> Tensor:
    if tensor := _value(node):
        return tensor
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if (value := node.attribute(name, None, name.removeprefix("value_").upper())) is not None:
            return constant(value, "f32" if "float" in name else "s64")
    raise UnsupportedError("only dense numbers are supported")


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    value = reshape(_value(node) or constant(0, "f32"), ())
    return apply(Broadcast(node.required_ints(0, "shape")), value)


@converts("Identity")
def _identity(node: Node) -> Tensor:
    return node[0]


@converts("Shape")
def _shape(node: Node) -> Tensor:
    sizes = node[0].shape[node.attribute("start", 0) : node.attribute("end", node[0].rank)]
    return constant(np.array(sizes, object))


@converts("Size")
def _size(node: Node) -> Tensor:
    return constant(np.array(node[0].size, object))


def _float_range(check: Checks, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    step = delta.value.item()
    if start.is_constant and limit.is_constant:
        steps = (limit.value.item() - start.value.item()) / step
        check.that(abs(steps) < 2**31, f"cannot count {steps} steps")
        count = math.ceil(steps)
    else:
        distance = subtract(limit, start) if step > 0 else subtract(start, limit)
        rounded = apply(Ceil(), divide(distance, abs(step)))
        count = (as_symbolic(check, rounded) or rounded).value.item()
    return add(multiply(apply(TypeCast("f32"), apply(Range(count))), delta), start)


@converts("Range")
def _range(node: Node) -> Tensor:
    node.ignore("stash_type")  # floats are always counted in f32
    start, _, delta = bounds = [reshape(node[index], ()) for index in range(3)]
    check_dtype(start.dtype, *bounds)
    node.check.that(delta.scalar != 0, "the step must not be 0")
    if start.dtype == "f32":
        return _float_range(node.check, *bounds)
    first, stop, step = ((as_symbolic(node.check, each) or each).value.item() for each in bounds)
    return apply(TypeCast(start.dtype), apply(Range(stop, first, *dims.static([step]))))


@converts("Reshape")
def _reshape(node: Node) -> Tensor:
    return apply(
        StaticReshape(node.required_ints(1, "shape"), not node.flag("allowzero")),
        node[0],
    )


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    x, axis = node[0], node.attribute("axis", 1)
    if axis != x.rank:
        axis = Checks().axis(axis, x.rank)
    return reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, listed = node[0], node.ints(1, "axes")
    if not listed and any(isinstance(size, dims.Expr) for size in x.shape):
        raise UnsupportedError(f"without axes, the rank of the result depends on the sizes of {x}")
    axes = (
        node.axes(listed, x.rank) if listed else [i for i, size in enumerate(x.shape) if size == 1]
    )
    for axis in axes:
        node.check.equal(f"the size of axis {axis} of {x}", x.shape[axis], 1)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    shape, listed = list(node[0].shape), node.required_ints(1, "axes")
    for axis in sorted(node.axes(listed, len(shape) + len(listed))):
        shape.insert(axis, 1)
    return reshape(node[0], shape)


@converts("Transpose")
def _transpose(node: Node) -> Tensor:
    return transpose(node[0], node.attribute("perm", ()))


@converts("Expand")
def _expand(node: Node) -> Tensor:
    shape = node.check.broadcast(node[0].shape, node.required_ints(1, "shape"))
    return apply(Broadcast(shape), node[0])


@converts("Concat")
def _concat(node: Node) -> Tensor:
    return apply(Concat(node.attribute("axis", 0)), *node.inputs)


def _bound(check: Checks, index: Dim, size: Dim, shift: int) -> Dim:
    """An index of a slice, counted from the front and clamped to [shift, size + shift]."""
    if isinstance(index, int) and abs(index) >= 2**31 - 1:
        return shift if index < 0 else size + shift
    from_front = index if index == shift else dims.minimum(index, size + shift)
    from_end = dims.maximum(index + size, shift)
    is_negative = dims.minimum(dims.maximum(-index, 0), 1)
    exact = from_front + (from_end - from_front) * is_negative
    if_short, if_long = dims.estimate(index, size=1), dims.estimate(index)
    if if_long <= 0 and (if_long < 0) != (if_short < 0):  # such as 512 - length, or -padding
        return exact
    # Assume the sign that the index has for long inputs, which gives a simple length that later ops
    # can compare. A run in which the other sign would change the result is refused.
    usual = from_end if if_long < 0 else from_front
    check.equal(f"the position of index {index}, whose sign must not change", exact, usual)
    return usual


@converts("Slice")
def _slice(node: Node) -> Tensor:
    x, starts, ends = node[0], node.required_ints(1, "starts"), node.required_ints(2, "ends")
    axes = node.axes(node.ints(3, "axes") or tuple(range(len(starts))), x.rank)
    steps = dims.static(node.ints(4) or (1,) * len(starts))
    check, lengths = node.check, {*map(len, (starts, ends, axes, steps))}
    check.that(len(lengths) == 1, "starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            end = -end  # ONNX Runtime reads these as "to the end" in either direction
        first, stop = (_bound(check, index, x.shape[axis], -(step < 0)) for index in (start, end))
        if step < 0:
            first = dims.minimum(dims.maximum(first, 0), x.shape[axis] - 1)  # -1 if it is empty
            x = apply(Gather(axis), x, apply(Range(stop, first, step)))
        else:
            x = apply(
                Slice(axis, first, stop if first == 0 else dims.maximum(first, stop), step), x
            )
    return x


@converts("Split")
def _split(node: Node) -> list[Tensor]:
    x, count = node[0], node.output_count
    axis = Checks().axis(node.attribute("axis", 0), x.rank)
    node.check.equal("num_outputs", node.attribute("num_outputs", count), count)
    if not (sizes := node.ints(1, "split")):
        size = dims.ceil_divide(x.shape[axis], count)
        sizes = (size,) * (count - 1) + (x.shape[axis] - size * (count - 1),)
    node.check.equal("the number of parts", len(sizes), count)
    node.check.equal("the sum of the parts", sum(sizes), x.shape[axis])
    start: Dim = 0
    return [apply(Slice(axis, *bounds), x) for bounds in pairwise(accumulate(sizes, initial=start))]
