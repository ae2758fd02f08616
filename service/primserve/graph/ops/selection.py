"""Ops that choose elements by their values. Each result has the size of its upper bound."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.multi_output import MultiOutputOp
from primserve.graph.tensor import Tensor, check_dtype, constant
from primserve.graph.view import View
from primserve.native import operations


@register
class NonZero(MultiOutputOp):
    """Of a list of booleans: the s64 positions of the true ones, followed by -1, and their count"""

    def expand(self, check: Checks, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, (x,) = super().expand(check, *inputs), inputs
        if not x.is_constant:
            return results
        flags = x.value
        found = np.flatnonzero(flags)
        padded = np.pad(found, (0, len(flags) - len(found)), constant_values=-1)
        return constant(padded, "s64"), constant([len(found)], "s64")

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        (x,) = inputs
        check.that(x.rank == 1 and x.dtype == "boolean", f"expected a list of booleans, got {x}")
        return [TensorType("s64", x.shape), TensorType("s64", (1,))]

    def lower_all(self, to: Lowering, source: Tensor, *results: TensorType) -> Sequence[View]:
        positions, count = map(to.empty, results)
        src = to.dense(source.inputs[0])
        to.call(source, operations.nonzero, src=src, dst=positions, dst_1=count)
        return positions, count


@register
@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """Of (boxes [B, N, 4], scores [B, C, N], thresholds [2]): s64 [B, C, max_boxes]

    For each image and class, the indices of the kept boxes, best first, followed by -1. A box is
    dropped if its IoU with a kept one exceeds the first threshold, or if its score does not exceed
    the second, unless that is NaN. A box is two opposite corners, or if centered, a centre and a
    size.
    """

    max_boxes: Dim
    centered: bool = False

    arity = (3, 3)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        boxes, scores, thresholds = inputs
        check_dtype("f32", *inputs)
        check.that(scores.rank == 3, f"expected scores of [batch, classes, boxes], got {scores}")
        batch, classes, count = scores.shape
        check.same_shape(boxes, TensorType("f32", (batch, count, 4)))
        check.same_shape(thresholds, TensorType("f32", (2,)))
        return TensorType("s64", (batch, classes, self.max_boxes))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return [0, 0, None] if axis == 0 else None

    def lower(self, to: Lowering, result: Tensor) -> View:
        views = dict(zip(("src", "src_1", "src_2"), map(to.dense, result.inputs), strict=True))
        dst = to.empty(result)
        return to.call(
            result, operations.non_max_suppression, centered=self.centered, dst=dst, **views
        )
