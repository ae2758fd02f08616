"""Scaled dot-product attention as one op. The compiler finds it in a model's arithmetic."""

from dataclasses import dataclass

from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType
from primserve.graph.ops.layout import follow_broadcast
from primserve.graph.tensor import Tensor
from primserve.graph.view import View
from primserve.native import operations

# With the heads innermost but one, merging them afterwards needs no copy.
_HEADS_MERGED = (0, 2, 1, 3)

QUERY_AXIS = 2


@dataclass(frozen=True)
class Attention(Op):
    """Its inputs are queries, keys and values [N, H, *, *], then a mask and live keys, if any."""

    scale: float
    softmax: str
    mask_threshold: float | None = None  # a mask value up to this replaces its score, even a NaN

    arity = (3, 5)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType("f32", (*inputs[0].shape[:3], inputs[2].shape[3]))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        if axis < QUERY_AXIS:
            return follow_broadcast(result, axis, result.inputs)
        masks = follow_broadcast(result, axis, result.inputs[3:]) if axis == QUERY_AXIS else None
        return None if masks is None else [axis, None, None, *masks]

    def lower(self, to: Lowering, result: Tensor) -> View:
        queries, keys, *_ = result.inputs
        roles = ("queries", "keys", "values", "mask", "live_keys")
        views = {
            role: to.contiguous(each, 3) for role, each in zip(roles, result.inputs, strict=False)
        }
        flops = 2 * keys.shape[2] * (queries.size + result.size)
        dst = to.empty(result, _HEADS_MERGED)
        return to.call(
            result,
            operations.attention,
            flops=flops,
            scale=self.scale,
            softmax=self.softmax,
            mask_threshold=self.mask_threshold,
            dst=dst,
            **views,
        )
