"""Ops that add post-ops, row flags or quantisation to another op. Only the compiler makes them."""

from dataclasses import dataclass, replace

from primserve.graph.lowering import Call, Lowering
from primserve.graph.op import Op
from primserve.graph.tensor import Tensor
from primserve.graph.view import View
from primserve.native import PostOp, operations


@dataclass(frozen=True)
class Wrapper(Op):
    """Its inputs are those of `base`, and then one for each of `roles`."""

    base: Op

    def __str__(self) -> str:
        return str(self.base)

    def roles(self) -> list[str]:
        raise NotImplementedError

    def amend(self, call: Call) -> Call:
        return call

    def post_op_axis(self, result: Tensor) -> int | None:
        return self.base.post_op_axis(result)

    def lower(self, to: Lowering, result: Tensor) -> View:
        own = len(result.inputs) - len(self.roles())
        dst = self.base.lower(to, replace(result, op=self.base, inputs=result.inputs[:own]))
        # Any copies that the operands need must come before the primitive.
        call = to.calls.pop()
        is_binary = call.operation is operations.binary
        for role, operand in zip(self.roles(), result.inputs[own:], strict=True):
            missing = result.rank - operand.rank
            order = [axis - missing for axis in dst.order if axis >= missing]
            # An epilogue needs its operands in the result's order, but a binary reads any strides.
            view = to.view(operand) if is_binary else to.dense(operand, order)
            call.arguments[role] = view.with_rank(result.rank)
        to.calls.append(self.amend(call))
        return dst


@dataclass(frozen=True)
class Fused(Wrapper):
    """`base` with post-ops fused into it."""

    post_ops: tuple[PostOp, ...]

    def roles(self) -> list[str]:
        return [f"post_op:{index}" for index, op in enumerate(self.post_ops) if op.is_binary]

    def amend(self, call: Call) -> Call:
        return replace(call, post_ops=self.post_ops)


class OnLiveRows(Wrapper):
    """`base`, computed only for the rows that its last input flags. Other rows are undefined."""

    def roles(self) -> list[str]:
        return ["live_rows"]


@dataclass(frozen=True)
class Quantized(Wrapper):
    """`base` with int8 arguments. Its last inputs are their scales and zero points."""

    parameters: tuple[str, ...]

    def roles(self) -> list[str]:
        return list(self.parameters)


def unwrapped(op: Op) -> Op:
    return unwrapped(op.base) if isinstance(op, Wrapper) else op
