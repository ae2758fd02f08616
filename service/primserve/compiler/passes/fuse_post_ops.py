"""Lets activations and residual additions ride on the primitive before them."""

from collections import Counter

from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Binary
from primserve.graph.ops.fused import Fused
from primserve.graph.ops.layout import with_extent
from primserve.graph.tensor import Tensor
from primserve.native import MAX_POST_OPS


def _suits(operand: Tensor, carrier: Tensor, axis: int) -> bool:
    """An epilogue reads a scalar, one value per channel, or a whole tensor."""
    ones = (1,) * carrier.rank
    aligned = ones[operand.rank :] + operand.shape
    return aligned in (ones, with_extent(ones, axis, carrier.shape[axis]), carrier.shape)


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    post_op = tensor.op.as_post_op()
    if post_op is None or tensor.dtype != "f32":
        return None
    commutes = isinstance(tensor.op, Binary) and tensor.op.commutes
    for carrier, *operands in (tensor.inputs, tensor.inputs[::-1])[: 1 + commutes]:
        axis = carrier.op.post_op_axis(carrier)
        if axis is None or uses[carrier] != 1 or carrier.shape != tensor.shape:
            continue
        op = carrier.op if isinstance(carrier.op, Fused) else Fused(carrier.op, ())
        if len(op.post_ops) < MAX_POST_OPS and all(
            _suits(each, carrier, axis) for each in operands
        ):
            fused = Fused(op.base, (*op.post_ops, post_op))
            return Tensor(fused, (*carrier.inputs, *operands), "f32", tensor.shape, carrier.name)
    return None


def fuse_post_ops(graph: Graph) -> None:
    graph.rewrite(_rule)
