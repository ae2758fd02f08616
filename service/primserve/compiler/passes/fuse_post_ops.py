"""Fuses activations and residual additions into the preceding primitive, as post-ops.

Elementwise ops take post-ops too, so a chain of them is one pass through memory.
"""

from collections import Counter

from primserve.graph.dims import Expr
from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Arithmetic, Binary
from primserve.graph.ops.eltwise import Eltwise
from primserve.graph.ops.fused import Fused, unwrapped
from primserve.graph.ops.layout import with_size
from primserve.graph.tensor import Tensor
from primserve.native import MAX_POST_OPS


def _suits(operand: Tensor, producer: Tensor, axis: int) -> bool:
    """An epilogue reads a scalar, one value per channel, or a whole tensor."""
    ones = (1,) * producer.rank
    aligned = ones[operand.rank :] + operand.shape
    return aligned in (ones, with_size(ones, axis, producer.shape[axis]), producer.shape)


def _can_take(producer: Tensor, result: Tensor, operands: list[Tensor]) -> bool:
    if (axis := producer.op.post_op_axis(producer)) is None or producer.rank != result.rank:
        return False
    if isinstance(unwrapped(producer.op), Arithmetic | Eltwise):
        # These broadcast all their operands. Free sizes that differ are equal in nearly all runs,
        # so no work is repeated.
        pairs = zip(producer.shape, result.shape, strict=True)
        return all(own == size or isinstance(own, Expr) for own, size in pairs)
    return producer.shape == result.shape and all(_suits(e, producer, axis) for e in operands)


def _as_fused(tensor: Tensor) -> tuple[Fused, tuple[Tensor, ...]]:
    if isinstance(op := tensor.op, Eltwise):
        return op.as_fused(*tensor.inputs)
    return op if isinstance(op, Fused) else Fused(op, ()), tensor.inputs


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    post_op = tensor.op.as_post_op()
    if post_op is None or tensor.dtype != "f32":
        return None
    commutes = isinstance(tensor.op, Binary) and tensor.op.commutes
    orders = (tensor.inputs, tensor.inputs[::-1])[: 1 + commutes]
    # An epilogue saves a whole pass through memory, even if the other operand has to be stored.
    for producer, *operands in sorted(orders, key=lambda each: isinstance(each[0].op, Eltwise)):
        if uses[producer] != 1 or not _can_take(producer, tensor, operands):
            continue
        op, inputs = _as_fused(producer)
        if len(op.post_ops) < MAX_POST_OPS:
            fused = Fused(op.base, (*op.post_ops, post_op))
            return Tensor(fused, (*inputs, *operands), "f32", tensor.shape, producer.name)
    return None


def fuse_post_ops(graph: Graph) -> None:
    graph.rewrite(_rule)
