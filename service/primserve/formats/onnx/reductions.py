"""Converters for the operators that reduce some axes."""

from functools import partial

from primserve.formats.onnx.node import CONVERTERS, Node
from primserve.graph.ops import reduction
from primserve.graph.tensor import Tensor, apply


def _reduce(op: type[reduction.Reduce], node: Node) -> Tensor:
    axes = tuple(node.axes(node.ints(1, "axes") or (), node[0].rank))
    if not node.flag("noop_with_empty_axes") and not axes:
        axes = tuple(range(node[0].rank))
    return apply(op(axes, node.flag("keepdims", 1)), node[0])


CONVERTERS.update({op.__name__: partial(_reduce, op) for op in reduction.Reduce.__subclasses__()})
