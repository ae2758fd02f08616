"""What operators meant before opset 7, where that differs from what their converters take."""

from collections.abc import Callable, Sequence
from functools import partial

from primserve.errors import UnsupportedError
from primserve.formats.onnx.node import Converter, Node
from primserve.graph.ops.layout import Concat, reshape
from primserve.graph.tensor import Tensor, apply

_Results = Tensor | Sequence[Tensor]


def _from_axis(node: Node, axis: int) -> Node:
    """The node with the first axis of its second input under this axis of its first."""
    a, b = node[0], node[1]
    if b.size == 1:
        return node.with_inputs([a, reshape(b, ())])
    node.check.that(0 <= axis <= a.rank - b.rank, f"{b} does not fit {a} from axis {axis}")
    aligned = reshape(b, b.shape + (1,) * (a.rank - b.rank - axis))
    node.check.stretches(aligned.shape, a.shape)
    return node.with_inputs([a, aligned])


def _binary(convert: Converter, node: Node) -> _Results:
    axis = node.attribute("axis", node[0].rank - node[1].rank)
    if not node.flag("broadcast"):
        node.check.same_shape(node[1], node[0])
        return convert(node)
    return convert(_from_axis(node, axis))


def _prelu(convert: Converter, node: Node) -> _Results:
    """A vector of slopes runs along the channels."""
    return convert(_from_axis(node, 1) if node[1].rank == 1 < node[0].rank else node)


def _in_test_mode(convert: Converter, node: Node) -> _Results:
    if not node.attribute("is_test", 0):
        raise UnsupportedError("training mode is not supported before opset 7")
    return convert(node)


def _ignoring(attribute: str, convert: Converter, node: Node) -> _Results:
    node.ignore(attribute)
    return convert(node)


def _concat(convert: Converter, node: Node) -> _Results:
    return apply(Concat(node.attribute("axis", 1)), *node.inputs)


_BINARY = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
_ADAPTERS: dict[str, Callable[[Converter, Node], _Results]] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(("BatchNormalization", "Dropout"), _in_test_mode),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), partial(_ignoring, "output_sequence")),
    "Concat": _concat,
    "Gemm": partial(_ignoring, "broadcast"),
    "PRelu": _prelu,
}


def adapted(operator: str, opset: int, convert: Converter) -> Converter:
    return partial(_ADAPTERS[operator], convert) if opset < 7 and operator in _ADAPTERS else convert
