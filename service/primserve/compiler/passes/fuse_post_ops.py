"""Fuses activations and residual additions into the preceding primitive, as post-ops."""

from collections import Counter

from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Binary
from primserve.graph.ops.fused import Fused
from primserve.graph.ops.layout import with_size
from primserve.graph.tensor import Tensor
from primserve.native import MAX_POST_OPS


def _suits(operand: Tensor, producer: Tensor, axis: int) -> bool:
    """An epilogue reads a scalar, one value per channel, or a whole tensor."""
    ones = (1,) * producer.rank
    aligned = ones[operand.rank :] + operand.shape
    return aligned in (ones, with_size(ones, axis, producer.shape[axis]), producer.shape)


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    post_op = tensor.op.as_post_op()
    if post_op is None or tensor.dtype != "f32":
        return None
    commutes = isinstance(tensor.op, Binary) and tensor.op.commutes
    for producer, *operands in (tensor.inputs, tensor.inputs[::-1])[: 1 + commutes]:
        axis = producer.op.post_op_axis(producer)
        if axis is None or uses[producer] != 1 or producer.shape != tensor.shape:
            continue
        op = producer.op if isinstance(producer.op, Fused) else Fused(producer.op, ())
        if len(op.post_ops) < MAX_POST_OPS and all(
            _suits(each, producer, axis) for each in operands
        ):
            fused = Fused(op.base, (*op.post_ops, post_op))
            return Tensor(fused, (*producer.inputs, *operands), "f32", tensor.shape, producer.name)
    return None


def fuse_post_ops(graph: Graph) -> None:
    graph.rewrite(_rule)
