"""Pooling."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import TensorType, register
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import with_size
from primserve.graph.ops.window import Window
from primserve.graph.tensor import Tensor, apply, check_float
from primserve.graph.view import View
from primserve.native import operations


@dataclass(frozen=True, kw_only=True)
class Pool(Window):
    kernel: tuple[int, ...]
    rounding_type: Literal["floor", "ceil"] = "floor"

    def algorithm(self) -> str:
        raise NotImplementedError

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x, op = self.channels_first(check, inputs[0]), self
        if self.auto_pad == "None" and len(self.pads_begin) == len(self.pads_end) == x.rank - 2:
            # Negative pads crop.
            for axis, pads in enumerate(zip(self.pads_begin, self.pads_end, strict=True), start=2):
                begin, end = (-min(each, 0) if isinstance(each, int) else 0 for each in pads)
                x = apply(Slice(axis, begin, x.shape[axis] - end), x)
                op = replace(
                    op,
                    pads_begin=with_size(op.pads_begin, axis - 2, pads[0] + begin),
                    pads_end=with_size(op.pads_end, axis - 2, pads[1] + end),
                )
        return self.apply_canonical(op.rounded(check, x), x)

    def rounded(self, check: Checks, x: Tensor | TensorType) -> Self:
        """Returns the explicit window, with end padding in place of `rounding_type="ceil"`."""
        op = self.explicit(check, x, self.kernel)
        if self.rounding_type == "floor":
            return op
        axes = zip(op.pads_end, op.slack(x, self.kernel), op.strides, strict=True)
        pads = tuple(end + dims.ceil_divide(room, step) * step - room for end, room, step in axes)
        return replace(op, pads_end=pads, rounding_type="floor")

    def pooled(self, check: Checks, x: Tensor | TensorType) -> TensorType:
        return TensorType("f32", x.shape[:2] + self.output_sizes(check, x, self.kernel))

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType(check_float(*inputs), self.pooled(check, inputs[0]).shape)

    def lower(self, to: Lowering, result: Tensor) -> View:
        arguments = self.native_arguments(to, result)
        arguments["chainable"] = result.inputs[0].dtype == "f32" and self.is_chainable(self.kernel)
        return to.call(
            result, operations.pooling, algorithm=self.algorithm(), kernel=self.kernel, **arguments
        )


@register
class MaxPool(Pool):
    """The largest value in each window. Padding never wins"""

    def algorithm(self) -> str:
        return "pooling_max"


@register
@dataclass(frozen=True, kw_only=True)
class AvgPool(Pool):
    """The sum of each window, divided by its real cells (exclude_pad) or by all of them"""

    exclude_pad: bool

    def algorithm(self) -> str:
        return f"pooling_avg_{'exclude' if self.exclude_pad else 'include'}_padding"
