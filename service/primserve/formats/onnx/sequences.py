"""Converters for sequences and optionals. A sequence whose elements are known costs nothing."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.schema import messages
from primserve.graph.dims import Dim
from primserve.graph.host_types import OPTIONAL, is_plain, scalar_type
from primserve.graph.ops import sequence
from primserve.graph.ops.host import base_op
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import Broadcast, Concat, reshape
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import WIDER_TYPES

# A longer sequence is held by the host, since each of its elements would be an op.
_MOST_KNOWN = 256


def _elements(items: Tensor) -> list[Tensor] | None:
    is_known = isinstance(base_op(items), sequence.SequenceConstruct)
    return list(items.inputs) if is_known and all(is_plain(e.dtype) for e in items.inputs) else None


def _sequence(elements: Sequence[Tensor], like: Tensor) -> Tensor:
    return apply(sequence.SequenceConstruct(scalar_type(like.dtype)), *elements)


def _known_position(node: Node, position: Tensor, count: int, past_the_end: bool = False) -> int:
    (at,) = reshape(position, ()).int_values
    assert isinstance(at, int)
    node.check.that(
        -count <= at < count + past_the_end, f"position {at} is outside a sequence of {count}"
    )
    return at


def _computed_type(node: Node, code: int) -> str:
    node.result_floats[0] = dtype = dtype_of(code)
    return WIDER_TYPES.get(dtype, dtype)


@converts("SequenceEmpty")
def _empty(node: Node) -> Tensor:
    code = node.attribute("dtype", int(messages.TensorProto.FLOAT))
    return apply(sequence.SequenceConstruct(_computed_type(node, code)))


@converts("SequenceConstruct")
def _construct(node: Node) -> Tensor:
    return _sequence(node.inputs, node[0])


@converts("SequenceInsert", containers=True)
def _insert(node: Node) -> Tensor:
    elements, position = _elements(node[0]), node.optional(2)
    if elements is None or len(elements) >= _MOST_KNOWN or (position and not position.is_constant):
        return apply(sequence.SequenceInsert(), *node.inputs)
    at = _known_position(node, position, len(elements), True) if position else len(elements)
    return _sequence([*elements[:at], node[1], *elements[at:]], node[0])


@converts("SequenceErase", containers=True)
def _erase(node: Node) -> Tensor:
    elements, position = _elements(node[0]), node.optional(1) or constant(-1)
    if elements is None or not position.is_constant:
        return apply(sequence.SequenceErase(), node[0], position)
    del elements[_known_position(node, position, len(elements))]
    return _sequence(elements, node[0])


@converts("SequenceAt", containers=True)
def _at(node: Node) -> Tensor:
    if (elements := _elements(node[0])) is None or not node[1].is_constant:
        return apply(sequence.SequenceAt(prefix=node.new_prefix()), node[0], node[1])
    return elements[_known_position(node, node[1], len(elements))]


@converts("SequenceLength", containers=True)
def _length(node: Node) -> Tensor:
    elements = _elements(node[0])
    return (
        apply(sequence.SequenceLength(), node[0]) if elements is None else constant(len(elements))
    )


def _known_lengths(node: Node, lengths: Tensor, size: Dim) -> Sequence[Dim] | None:
    if lengths.rank == 1 and isinstance(lengths.size, int) and lengths.size <= _MOST_KNOWN:
        parts = [node.size(each) for each in node.integers(lengths)]
        node.check.equal("the sum of the parts", sum(parts), size)
        return parts
    length = int(lengths.scalar or 0)
    if lengths.rank or not isinstance(size, int) or not 0 < size <= length * _MOST_KNOWN:
        return None
    return [min(length, size - start) for start in range(0, size, length)]


@converts("SplitToSequence")
def _split(node: Node) -> Tensor:
    x, lengths = node[0], node.optional(1) or constant(1)
    axis = node.check.axis(node.attribute("axis", 0), x.rank)
    # PyTorch writes unbind with a length of 1 and no keepdims, which ONNX Runtime heeds.
    keeps_axis = node.flag("keepdims", 1) or bool(lengths.rank) or lengths.scalar != 1
    # PyTorch's repeat_interleave splits by a list of ones, and relies on each part's length.
    if isinstance(lengths.op, Broadcast) and lengths.rank == 1 and lengths.inputs[0].scalar == 1:
        node.check.equal("the sum of the parts", lengths.size, x.shape[axis])
        lengths = constant(1)
    if (sizes := _known_lengths(node, lengths, x.shape[axis])) is None:
        return apply(sequence.SplitToSequence(axis, keeps_axis), x, lengths)
    start: Dim = 0
    parts = [apply(Slice(axis, *each), x) for each in pairwise(accumulate(sizes, initial=start))]
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return _sequence([each if keeps_axis else reshape(each, shape) for each in parts], x)


@converts("ConcatFromSequence", containers=True)
def _concatenate(node: Node) -> Tensor:
    axis, new_axis = node.attribute("axis", 0), node.flag("new_axis")
    if not (elements := _elements(node[0])):
        op = sequence.ConcatFromSequence(axis, new_axis, prefix=node.new_prefix())
        return apply(op, node[0])
    if new_axis:
        axis = node.check.axis(axis, elements[0].rank + 1)
        elements = [reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in elements]
    return apply(Concat(axis), *elements)


@converts("Optional", containers=True)
def _optional(node: Node) -> Tensor:
    declared = node.attribute("type", messages.TypeProto(), "TYPE_PROTO")
    if given := node.optional(0):
        return apply(sequence.Optional(), given)
    element = declared.sequence_type.elem_type if declared.HasField("sequence_type") else declared
    return apply(sequence.Optional(_computed_type(node, element.tensor_type.elem_type)))


@converts("OptionalHasElement", containers=True)
def _has_element(node: Node) -> Tensor:
    if (given := node.optional(0)) and given.dtype.startswith(OPTIONAL):
        return apply(sequence.OptionalHasElement(), given)
    return constant(given is not None)


@converts("OptionalGetElement", containers=True)
def _get_element(node: Node) -> Tensor:
    if not node[0].dtype.startswith(OPTIONAL):
        return node[0]
    return apply(sequence.OptionalGetElement(prefix=node.new_prefix()), node[0])
