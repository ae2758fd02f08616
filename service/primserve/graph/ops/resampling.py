"""Resizing of the spatial axes."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.layout import DataFormat, channels_first, in_format
from primserve.graph.ops.window import image
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View, channels_last
from primserve.native import operations

# A scale with a denominator up to this, times any realistic size, is exact in f32.
FINEST_FRACTION = 256


def scaled_size(size: Dim, scale: float) -> Dim:
    """Returns size times scale, computed in f32 and rounded down."""
    numerator, denominator = float(np.float32(scale)).as_integer_ratio()
    if denominator <= FINEST_FRACTION:
        return size * numerator // denominator
    return int(np.float32(*dims.static([size])) * np.float32(scale))


@register
@dataclass(frozen=True, kw_only=True)
class Interpolate(Op):
    """x with its spatial axes resized, by sizes or by scales. Sizes may be a second input"""

    mode: Literal["nearest", "linear", "bilinear", "trilinear"]
    coordinate_transformation_mode: Literal["half_pixel", "align_corners"] = "half_pixel"
    sizes: tuple[Dim, ...] = ()
    scales: tuple[float, ...] = ()
    data_format: DataFormat = "NXC"

    arity = (1, 2)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        least = self.arity[0]
        data = [channels_first(check, each, self.data_format) for each in inputs[:least]]
        op = self._with_sizes(check, data[0], *inputs[least:])
        if op == self and len(inputs) == least:
            return None
        return in_format(apply(op, *data), self.data_format)

    def _with_sizes(self, check: Checks, x: Tensor, given: Tensor | None = None) -> Self:
        sizes = given.int_values if given else self.sizes
        check.that(bool(sizes) != bool(self.scales), "expected either sizes or scales")
        check.equal("the number of sizes or scales", len(sizes or self.scales), x.rank - 2)
        check.that(all(0 < each < 2**31 for each in self.scales), "expected positive scales")
        sizes = sizes or tuple(map(scaled_size, x.shape[2:], self.scales))
        for size in x.shape[2:] + sizes:
            check.at_least("a size to resize from or to", size, 1)
        return replace(self, sizes=sizes, scales=(), data_format="NCX")

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check_dtype("f32", *inputs)
        return TensorType("f32", inputs[0].shape[:2] + self.sizes)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return [axis] * len(result.inputs) if axis < 2 else None

    def algorithm(self) -> str:
        corners = self.coordinate_transformation_mode == "align_corners"
        return (
            f"resampling_{'nearest' if self.mode == 'nearest' else 'linear'}"
            + "_align_corners" * corners
        )

    def lower(self, to: Lowering, result: Tensor) -> View:
        src, dst = image(to, result.inputs[0]), to.empty(result, channels_last(result.rank))
        return to.call(
            result,
            operations.resampling,
            algorithm=self.algorithm(),
            src=src,
            dst=dst,
            allows_gaps=True,
        )


@register
class InterpolateBackward(Interpolate):
    """Of (x, dy): dx. Sizes may be a third input"""

    arity = (2, 3)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check.same_shape(inputs[1], super().infer(check, *inputs))
        return TensorType("f32", inputs[0].shape)

    def lower(self, to: Lowering, result: Tensor) -> View:
        order = to.view(result.inputs[1]).order
        dy, dx = to.dense(result.inputs[1], order), to.empty(result, order)
        return to.call(
            result,
            operations.resampling_backward,
            algorithm=self.algorithm(),
            diff_dst=dy,
            diff_src=dx,
        )
