"""Converters for the operators that mark or overwrite the positions that their inputs name."""

from primserve.formats.onnx.casts import cast
from primserve.formats.onnx.coordinates import at_coordinates
from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.maths import add, equal, less, modulo, multiply, subtract, where, within
from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.op import TensorType
from primserve.graph.ops.indexing import Gather, Range, Scatter, positions
from primserve.graph.ops.layout import Broadcast, reshape, transpose, with_size
from primserve.graph.ops.reduction import TopK
from primserve.graph.tensor import Tensor, apply, apply_all, constant


@converts("OneHot")
def _one_hot(node: Node) -> Tensor:
    indices, depth, values = cast(node[0], "s64"), node.size(cast(node[1], "s64")), node[2]
    node.check.same_shape(values, TensorType(values.dtype, (2,)))
    node.check.at_least("the depth", depth, 1)
    axis = node.check.axis(node.attribute("axis", -1), indices.rank + 1)
    indices = reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    at = positions(TensorType("s64", with_size(indices.shape, axis, depth)), axis)
    off, on = (apply(Gather(0), values, constant(index)) for index in (0, 1))
    node.result_floats[0] = node.input_type(2)
    return where(equal(where(less(indices, 0), add(indices, depth), indices), at), on, off)


@converts("Hardmax")
def _hardmax(node: Node) -> Tensor:
    x = node[0]
    axis = node.check.axis(node.attribute("axis", -1 if node.opset >= 13 else 1), x.rank)
    if node.opset < 13:
        x = reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    _, best = apply_all(TopK(1, axis), x)
    return reshape(cast(equal(positions(x, axis), best), x.dtype), node[0].shape)


@converts("EyeLike")
def _eye_like(node: Node) -> Tensor:
    x, code = node.ranked(0, 2, 2), node.attribute("dtype", 0)
    node.result_floats[0] = dtype = dtype_of(code) if code else node.input_type(0)
    return cast(equal(subtract(positions(x, 1), positions(x, 0)), node.attribute("k", 0)), dtype)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Tensor:
    time, batch = node.choice("time_axis", 0, 1), node.choice("batch_axis", 1, 0)
    node.check.that(time != batch, "time_axis and batch_axis are the same")
    order = [time, batch, *range(2, node.ranked(0, 2).rank)]
    x = transpose(node[0], order)
    lengths = within(reshape(node[1], x.shape[1:2]), x.shape[0] + 1)
    step = reshape(apply(Range(x.shape[0])), (x.shape[0], 1))
    source = where(less(step, lengths), subtract(subtract(lengths, 1), step), step)
    return transpose(at_coordinates(x, [source, apply(Range(x.shape[1]))]), order)


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Tensor:
    cache, update = node.ranked(0, 2), node[1]
    axis = node.check.axis(node.attribute("axis", -2), cache.rank)
    node.check.that(axis > 0, "axis 0 is the batch")
    node.check.equal("the rank of the update", update.rank, cache.rank)
    room, count = cache.shape[axis], update.shape[axis]
    node.check.same_shape(update, TensorType(cache.dtype, with_size(cache.shape, axis, count)))
    node.check.at_least("the length of the cache", room, count)
    batch, heads, rest = cache.shape[0], dims.product(cache.shape[1:axis]), cache.shape[axis + 1 :]
    starts = node.optional(2) or apply(Broadcast((batch,)), constant(0))
    at = add(reshape(starts, (batch, 1, 1)), apply(Range(count)))
    is_circular = node.choice("mode", "linear", "circular") == "circular"
    at = modulo(at, room) if is_circular else within(at, room)
    at = add(at, multiply(reshape(apply(Range(batch * heads)), (batch, heads, 1)), room))
    rows = reshape(cache, (batch * heads * room, *rest))
    y = apply(Scatter(), rows, reshape(at, [at.size]), reshape(update, (at.size, *rest)))
    return reshape(y, cache.shape)
