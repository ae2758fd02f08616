"""A gather in which each sample of a batch has its own indices."""

from dataclasses import dataclass, replace

import numpy as np

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.binary import Add, Multiply
from primserve.graph.ops.indexing import Gather, Range
from primserve.graph.ops.layout import reshape, with_size
from primserve.graph.tensor import Tensor, apply, constant
from primserve.graph.view import View


@register
@dataclass(frozen=True)
class BatchGather(Op):
    """Of a table [N, ...] and indices [N, count]: Gather along a later axis, for each of N alone"""

    axis: int = 1

    arity = (2, 2)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        axis = check.axis(self.axis, inputs[0].rank)
        check.that(axis > 0, "the axis must not be the first")
        return None if axis == self.axis else apply(replace(self, axis=axis), *inputs)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        table, indices = inputs
        is_matrix = indices.rank == 2 and indices.dtype in ("s32", "s64")
        check.that(is_matrix, f"expected a matrix of s32 or s64 indices, got {indices}")
        check.equal("the batch of the indices", indices.shape[0], table.shape[0])
        return TensorType(table.dtype, with_size(table.shape, self.axis, indices.shape[1]))

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        return [None, 1] if axis == self.axis else [axis, 0 if axis == 0 else None]

    def lower(self, to: Lowering, result: Tensor) -> View:
        """One gather from all the rows. Its indices are looked up first, to check their range."""
        table, indices = result.inputs
        batch, *between, length = table.shape[: self.axis + 1]
        runs, rest = dims.product(between), table.shape[self.axis + 1 :]
        checked = apply(Gather(0), apply(Range(length)), indices)
        starts = apply(Multiply(), apply(Range(batch * runs)), constant(np.array(length, object)))
        picks = apply(
            Add(),
            reshape(starts, (batch, runs, 1)),
            reshape(checked, (batch, 1, indices.shape[1])),
        )
        y = apply(Gather(0), reshape(table, (batch * runs * length, *rest)), picks)
        return to.in_other_ops(result, reshape(y, result.shape))
