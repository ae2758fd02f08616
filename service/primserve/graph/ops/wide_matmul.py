"""Matrix multiplication of doubles and integers.

It is an op of its own so that the passes, which assume f32 of a MatMul, leave it alone.
"""

from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.cast import TypeCast, wrapped
from primserve.graph.ops.layout import follow_broadcast
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View
from primserve.native import operations

WIDE_TYPES = ("f64", "s64", "u64", "s32", "u32")


@register
class WideMatMul(Op):
    """What MatMul becomes for matrices of f64, or of 32-bit or 64-bit integers, which wrap"""

    arity = (2, 2)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        a, b = inputs
        check.that(a.dtype in WIDE_TYPES, f"expected one of {', '.join(WIDE_TYPES)}, got {a}")
        check.that(a.rank > 1 and b.rank > 1, f"expected matrices, got {a} and {b}")
        check_dtype(a.dtype, b)
        if a.dtype not in ("s32", "u32"):
            return None
        return wrapped(apply(self, *(apply(TypeCast("s64"), each) for each in inputs)), a.dtype)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        a, b = inputs
        check.equal(f"the inner size of {a} times {b}", a.shape[-1], b.shape[-2])
        batch = check.broadcast(a.shape[:-2], b.shape[:-2])
        return TensorType(a.dtype, (*batch, a.shape[-2], b.shape[-1]))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        if axis == result.rank - 2:
            return [result.inputs[0].rank - 2, None]
        return None if axis == result.rank - 1 else follow_broadcast(result, axis, result.inputs)

    def lower(self, to: Lowering, result: Tensor) -> View:
        a, b = result.inputs
        return to.call(
            result,
            operations.matmul,
            flops=2 * result.size * a.shape[-1],
            src=to.view(a).with_rank(result.rank),
            weights=to.contiguous(b, -1).with_rank(result.rank),
            dst=to.empty(result),
        )
