"""An op with post-ops riding on it. Only the compiler makes these."""

from dataclasses import dataclass, replace

from primserve.graph.lowering import Lowering
from primserve.graph.op import Op
from primserve.graph.tensor import Tensor
from primserve.graph.view import View
from primserve.native import PostOp


@dataclass(frozen=True)
class Fused(Op):
    """Its inputs are those of `base`, and then one for each binary post-op."""

    base: Op
    post_ops: tuple[PostOp, ...]

    def __str__(self) -> str:
        return str(self.base)

    def post_op_axis(self, result: Tensor) -> int | None:
        return self.base.post_op_axis(result)

    def lower(self, to: Lowering, result: Tensor) -> View:
        roles = [f"post_op:{index}" for index, op in enumerate(self.post_ops) if op.is_binary]
        own = len(result.inputs) - len(roles)
        dst = self.base.lower(to, replace(result, op=self.base, inputs=result.inputs[:own]))
        call = to.calls.pop()
        for role, operand in zip(roles, result.inputs[own:], strict=True):
            missing = result.rank - operand.rank
            order = [axis - missing for axis in dst.order if axis >= missing]
            call.arguments[role] = to.dense(operand, order).with_rank(result.rank)
        to.calls.append(replace(call, post_ops=self.post_ops))
        return dst
