"""Converters for constants, and for the operators that move elements or work on shapes."""

import math
from itertools import accumulate, pairwise

import numpy as np

from primserve.errors import UnsupportedError
from primserve.formats.onnx.casts import cast
from primserve.formats.onnx.maths import Value, add, divide, multiply, subtract
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.shape_arithmetic import as_symbolic
from primserve.formats.onnx.small_types import widened
from primserve.formats.onnx.sparse import densified
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim, Shape
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Ceil
from primserve.graph.ops.indexing import Gather, Range, Slice
from primserve.graph.ops.layout import Broadcast, Concat, StaticReshape, reshape, transpose
from primserve.graph.tensor import Tensor, apply, check_dtype, constant
from primserve.native import DTYPES


def _value(node: Node) -> Tensor | None:
    if (proto := node.attribute("value", None, "TENSOR")) is not None:
        tensor = node.file.tensor(proto)
    elif (proto := node.attribute("sparse_value", None, "SPARSE_TENSOR")) is not None:
        tensor = densified(proto, node.file)
    else:
        return None
    node.result_floats[0] = tensor.dtype
    return widened(tensor)


@converts("Constant")
def _constant(node: Node) -> Tensor:
    if tensor := _value(node):
        return tensor
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if (value := node.attribute(name, None, name.removeprefix("value_").upper())) is not None:
            return constant(value, "f32" if "float" in name else "s64")
    for name in ("value_string", "value_strings"):
        if (value := node.attribute(name, None, name.removeprefix("value_").upper())) is not None:
            return constant(np.array(value, object), "string")
    raise UnsupportedError("only dense values are supported")


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    value = reshape(_value(node) or constant(0, "f32"), ())
    return apply(Broadcast(tuple(map(node.size, node.required_ints(0, "shape")))), value)


@converts("Identity", containers=True)
def _identity(node: Node) -> Tensor:
    return node[0]


@converts("Shape")
def _shape(node: Node) -> Tensor:
    sizes = node[0].shape[node.attribute("start", 0) : node.attribute("end", node[0].rank)]
    return constant(np.array(sizes, object))


@converts("Size")
def _size(node: Node) -> Tensor:
    return constant(np.array(node[0].size, object))


def _float_count(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Dim:
    step = delta.scalar
    if step and start.is_constant and limit.is_constant:
        steps: float = (limit.value.item() - start.value.item()) / step
        node.check.that(abs(steps) < 2**31, f"cannot count {steps} steps")
        return math.ceil(steps)
    if step:
        distance = subtract(limit, start) if step > 0 else subtract(start, limit)
        if count := as_symbolic(node.check, apply(Ceil(), divide(distance, abs(step)))):
            return count.int_values[0]
    rounded = cast(apply(Ceil(), divide(subtract(limit, start), delta)), "s64")
    return node.size(dims.maximum(node.integers(rounded)[0], 0))


def _count(node: Node, first: Dim, stop: Dim, step: Dim) -> Dim:
    """The length of a range whose bounds were read from tensors."""
    node.check.equal("whether the step is 0", dims.is_zero(step), 0)
    return node.size(dims.maximum(stop - first if step == 1 else -((first - stop) // step), 0))


def _counted(count: Dim, start: Value, step: Value, dtype: str = "s64") -> Tensor:
    steps = apply(TypeCast(dtype), apply(Range(count)))
    return steps if (start, step) == (0, 1) else add(multiply(steps, step), start)


@converts("Range")
def _range(node: Node) -> Tensor:
    node.ignore("stash_type")  # floats are always counted in f32
    start, _, delta = bounds = [reshape(node[index], ()) for index in range(3)]
    check_dtype(start.dtype, *bounds)
    node.check.that(delta.scalar != 0, "the step must not be 0")
    if DTYPES[start.dtype].kind == "f":
        return _counted(_float_count(node, *bounds), start, delta, start.dtype)
    first, stop, step = (node.integers(each)[0] for each in bounds)
    if isinstance(step, int) and not node.scope.is_read(first, stop):
        return apply(TypeCast(start.dtype), apply(Range(stop, first, step)))
    return apply(TypeCast(start.dtype), _counted(_count(node, first, stop, step), first, step))


def _read_shape(node: Node, x: Tensor, shape: Shape, special_zero: bool) -> Shape:
    """Names the sizes of a shape that was read from a tensor, where any may be a 0 or a -1."""
    read = [axis for axis, size in enumerate(shape) if node.scope.is_read(size)]
    sizes = [
        x.shape[i] if s == 0 and special_zero and i < x.rank else s for i, s in enumerate(shape)
    ]
    is_inferred = {axis: dims.is_positive(-shape[axis]) for axis in read}
    for axis in read:
        node.check.at_least(f"size {axis} of the shape", shape[axis], 0 if -1 in shape else -1)
        kept = x.shape[axis] * dims.is_zero(shape[axis]) if special_zero and axis < x.rank else 0
        sizes[axis] = node.size(dims.maximum(shape[axis], 0) + kept + is_inferred[axis])
    if -1 not in shape:
        node.check.equal("the number of sizes to infer", sum(is_inferred.values()), 0, 1)
        inferred = x.size // rest if (rest := dims.product(sizes)) != 0 else 0
        for axis in read:
            sizes[axis] = node.size(dims.select(is_inferred[axis], inferred, sizes[axis]))
    return tuple(sizes)


@converts("Reshape")
def _reshape(node: Node) -> Tensor:
    shape, special_zero = node.required_ints(1, "shape"), not node.flag("allowzero")
    if node.scope.is_read(*shape):
        shape = _read_shape(node, node[0], shape, special_zero)
    return apply(StaticReshape(shape, special_zero), node[0])


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    x, axis = node[0], node.attribute("axis", 1)
    if axis != x.rank:
        axis = Checks().axis(axis, x.rank)
    return reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, listed = node[0], node.ints(1, "axes")
    if listed:
        axes = node.axes(listed, x.rank)
    else:
        axes = [i for i, size in enumerate(x.shape) if node.decide(dims.is_zero(size - 1), (0, 1))]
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
    given = as_symbolic(node.check, node[1], assume=True)
    sizes = given.int_values if given else map(node.size, node.required_ints(1, "shape"))
    shape = node.check.broadcast(node[0].shape, tuple(sizes))
    return apply(Broadcast(shape), node[0])


@converts("Concat")
def _concat(node: Node) -> Tensor:
    return apply(Concat(node.attribute("axis", 0)), *node.inputs)


def _bound(node: Node, index: Dim, size: Dim, shift: int) -> Dim:
    """An index of a slice, counted from the front and clamped to [shift, size + shift]."""
    if isinstance(index, int) and abs(index) >= 2**31 - 1:
        return shift if index < 0 else size + shift
    from_front = index if index == shift else dims.minimum(index, size + shift)
    from_end = dims.maximum(index + size, shift)
    is_negative = dims.minimum(dims.maximum(-index, 0), 1)
    exact = from_front + (from_end - from_front) * is_negative
    if node.scope.is_read(index):
        return node.size(exact - shift) + shift
    if_short, if_long = dims.estimate(index, size=1), dims.estimate(index)
    if if_long <= 0 and (if_long < 0) != (if_short < 0):  # such as 512 - length, or -padding
        return exact
    # Assume the sign that the index has for long inputs, which gives a simple length that later ops
    # can compare. A run in which the other sign would change the result is refused.
    usual = from_end if if_long < 0 else from_front
    node.check.equal(f"the position of index {index}, whose sign must not change", exact, usual)
    return usual


@converts("Slice")
def _slice(node: Node) -> Tensor:
    x, starts, ends = node[0], node.required_ints(1, "starts"), node.required_ints(2, "ends")
    axes = node.axes(node.ints(3, "axes") or tuple(range(len(starts))), x.rank)
    steps = node.ints(4) or (1,) * len(starts)
    check, lengths = node.check, {*map(len, (starts, ends, axes, steps))}
    check.that(len(lengths) == 1, "starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        is_backwards = node.decide(dims.is_positive(-step), (0, 1))
        if is_backwards and end in (2**31 - 1, 2**63 - 1):
            end = -end  # ONNX Runtime reads these as "to the end" in either direction
        first, stop = (_bound(node, index, x.shape[axis], -is_backwards) for index in (start, end))
        if is_backwards:
            first = dims.minimum(dims.maximum(first, 0), x.shape[axis] - 1)  # -1 if it is empty
        if not isinstance(step, int):
            x = apply(Gather(axis), x, _counted(_count(node, first, stop, step), first, step))
        elif is_backwards:
            x = apply(Gather(axis), x, apply(Range(stop, first, step)))
        else:
            stop = stop if first == 0 else dims.maximum(first, stop)
            x = apply(Slice(axis, first, stop, step), x)
    return x


@converts("Split")
def _split(node: Node) -> list[Tensor]:
    x, count = node[0], node.output_count
    axis = Checks().axis(node.attribute("axis", 0), x.rank)
    node.check.equal("num_outputs", node.attribute("num_outputs", count), count)
    if not (sizes := tuple(map(node.size, node.ints(1, "split") or ()))):
        size = dims.ceil_divide(x.shape[axis], count)
        sizes = (size,) * (count - 1) + (x.shape[axis] - size * (count - 1),)
    node.check.equal("the number of parts", len(sizes), count)
    node.check.equal("the sum of the parts", sum(sizes), x.shape[axis])
    start: Dim = 0
    return [apply(Slice(axis, *bounds), x) for bounds in pairwise(accumulate(sizes, initial=start))]
