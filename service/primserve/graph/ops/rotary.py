"""Rotary position embedding."""

from dataclasses import dataclass

from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.layout import follow_broadcast
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View
from primserve.native import operations


@register
@dataclass(frozen=True)
class RotaryEmbedding(Op):
    """Of (x, cos, sin): pairs of x's last axis, each turned by an angle of their last axis

    A pair is two neighbours if `interleaved`, and otherwise one value from each half of the rotated
    part. Values beyond that part stay as they are. The other axes of the angles broadcast to x's.
    """

    interleaved: bool = False

    arity = (3, 3)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, cos, sin = inputs
        check_dtype("f32", *inputs)
        check.that(x.rank and cos.rank, f"expected an axis of pairs, got {x} and {cos}")
        check.same_shape(sin, cos)
        check.stretches(cos.shape[:-1], x.shape[:-1])
        check.at_least(
            "the size of a head, with two values for each angle", x.shape[-1], 2 * cos.shape[-1]
        )
        return TensorType("f32", x.shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis == result.rank - 1 else follow_broadcast(result, axis, result.inputs)

    def lower(self, to: Lowering, result: Tensor) -> View:
        x, *angles = result.inputs
        src, last = to.contiguous(x, x.rank - 1), x.rank - 1
        cos, sin = (to.dense(each).with_rank(x.rank) for each in angles)
        dst = to.empty(result, [*(axis for axis in src.order if axis != last), last])
        views = {"src": src, "src_1": cos, "src_2": sin, "dst": dst}
        return to.call(result, operations.rotary_embedding, interleaved=self.interleaved, **views)


def rotated(check: Checks, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return apply(RotaryEmbedding(interleaved), x, cos, sin)
