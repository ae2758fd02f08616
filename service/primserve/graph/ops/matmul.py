"""Matrix multiplication."""

from dataclasses import dataclass
from typing import Literal

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.binary import Add
from primserve.graph.ops.layout import follow_broadcast, move_axis, reshape
from primserve.graph.ops.wide_matmul import WIDE_TYPES, WideMatMul
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View
from primserve.native import MemoryDesc, operations


@register
@dataclass(frozen=True)
class MatMul(Op):
    """NumPy's matmul of a and b, plus an optional bias. The flags swap the last two axes

    Sums are f32 in every accumulation_mode, except that doubles and integers keep their type.
    """

    transpose_a: bool = False
    transpose_b: bool = False
    accumulation_mode: Literal["strict", "relaxed", "any", "f32", "s32", "f16"] = "strict"

    arity = (2, 3)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        """The canonical form has matrices, no flags, and at most a vector for its bias."""
        a, b, *bias = inputs
        check.that(a.rank and b.rank, f"expected vectors or matrices, got {a} and {b}")
        plain_bias = all(each.shape == b.shape[-1:] for each in bias)
        is_wide = a.dtype in WIDE_TYPES
        if self == MatMul() and a.rank > 1 and b.rank > 1 and plain_bias and not is_wide:
            return None
        left = reshape(a, (1, *a.shape)) if a.rank == 1 else move_axis(a, -1, -1 - self.transpose_a)
        right = (
            reshape(b, (*b.shape, 1)) if b.rank == 1 else move_axis(b, -1, -1 - self.transpose_b)
        )
        y = apply(WideMatMul() if is_wide else MatMul(), left, right)
        y = reshape(y, y.shape[:-2] + y.shape[-2:-1] * (a.rank > 1) + y.shape[-1:] * (b.rank > 1))
        for each in bias:
            check.stretches(each.shape, y.shape)
            y = apply(Add(), y, each)
        return y

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        a, b, *_ = inputs
        check_dtype("f32", *inputs)
        check.equal(f"the inner size of {a} times {b}", a.shape[-1], b.shape[-2])
        batch = check.broadcast(a.shape[:-2], b.shape[:-2])
        return TensorType("f32", (*batch, a.shape[-2], b.shape[-1]))

    def post_op_axis(self, result: Tensor) -> int:
        return result.rank - 1

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        a, _, *bias = result.inputs
        if axis == result.rank - 2:
            return [a.rank - 2, None, *[None] * len(bias)]
        return None if axis == result.rank - 1 else follow_broadcast(result, axis, result.inputs)

    def lower(self, to: Lowering, result: Tensor) -> View:
        a, b, *bias = result.inputs
        rank = result.rank
        if b.is_constant:
            shape = (1,) * (rank - b.rank) + dims.static(b.shape)
            weights = to.packed(b, packed_layout(to, a.dtype, b.dtype, shape))
        else:
            weights = to.view(b).with_rank(rank)
        return to.call(
            result,
            operations.matmul,
            flops=2 * result.size * a.shape[-1],
            src=(to.view(a) if a.dtype == "f32" else to.contiguous(a, -1)).with_rank(rank),
            weights=weights,
            bias=to.dense(bias[0]).with_rank(rank) if bias else None,
            dst=to.empty(result),
        )


def packed_layout(to: Lowering, src: str, weights: str, shape: tuple[int, ...]) -> MemoryDesc:
    """Queries the packed layout with one row, since it does not depend on M."""
    *batch, k, n = shape
    primitive = operations.matmul(
        to.engine,
        src=MemoryDesc.named(src, (*batch, 1, k)),
        weights=MemoryDesc.named(weights, shape),
        dst=MemoryDesc.named("f32", (*batch, 1, n)),
    )
    return primitive.argument("weights")
