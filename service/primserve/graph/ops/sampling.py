"""Ops that read an image at points or in regions that another tensor holds."""

from dataclasses import dataclass
from typing import Literal

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.window import image
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View, channels_last
from primserve.native import operations

# The library's limit. Detectors use 0 to 4, and the work for a bin grows with its square.
_MOST_SAMPLING_RATIO = 64


@register
@dataclass(frozen=True)
class GridSample(Op):
    """Of (x [N, C, 1 to 3 axes], grid [N, ..., axes]): x interpolated at each point, [N, C, ...]

    Coordinates come last axis first. -1 and 1 are the outer edges of the end pixels, or with
    align_corners, their centres.
    """

    mode: Literal["nearest", "linear", "cubic"] = "linear"
    padding: Literal["zero", "border", "reflection"] = "zero"
    align_corners: bool = False

    arity = (2, 2)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        """The canonical form has a list of points."""
        x, grid = inputs
        check.that(grid.rank >= 3, f"expected a grid of 3 or more dimensions, got {grid}")
        if grid.rank == 3:
            return None
        batch, *sizes, axes = grid.shape
        y = apply(self, x, reshape(grid, (batch, dims.product(sizes), axes)))
        return reshape(y, (*y.shape[:2], *sizes))

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, grid = inputs
        check_dtype("f32", *inputs)
        check.that(3 <= x.rank <= 5, f"expected a batch, channels and 1 to 3 more axes, got {x}")
        check.same_shape(grid, TensorType("f32", (x.shape[0], grid.shape[1], x.rank - 2)))
        for size in x.shape[2:]:
            check.at_least(f"a size of {x}", size, 1)
        return TensorType("f32", (*x.shape[:2], grid.shape[1]))

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        axes: list[InputAxes] = [[0, 0], [1, None], [None, 1]]
        return axes[axis]

    def lower(self, to: Lowering, result: Tensor) -> View:
        x, grid = result.inputs
        return to.call(
            result,
            operations.grid_sample,
            algorithm=f"grid_sample_{self.mode}",
            padding=f"padding_{self.padding}",
            align_corners=self.align_corners,
            src=image(to, x),
            src_1=to.view(grid),
            dst=to.empty(result, channels_last(3)),
        )


@register
@dataclass(frozen=True)
class RoiPool(Op):
    """Of (x [N, C, H, W], regions [R, 4], the s64 image of each [R]): [R, C, height, width]

    A region is (x1, y1, x2, y2), times spatial_scale. The modes are ONNX's RoiAlign (align_avg,
    align_max) and MaxRoiPool (pool_max). A sampling_ratio of 0 takes one sample for each pixel.
    """

    height: int
    width: int
    mode: Literal["align_avg", "align_max", "pool_max"] = "align_avg"
    spatial_scale: float = 1.0
    sampling_ratio: int = 0
    half_pixel: bool = True

    arity = (3, 3)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, regions, images = inputs
        check_dtype("f32", x, regions)
        check_dtype("s64", images)
        check.that(x.rank == 4, f"expected a batch, channels and 2 more axes, got {x}")
        check.same_shape(images, TensorType("s64", (images.size,)))
        check.same_shape(regions, TensorType("f32", (images.size, 4)))
        check.at_least("the number of bins along a side", min(self.height, self.width), 1)
        check.that(
            0 <= self.sampling_ratio <= _MOST_SAMPLING_RATIO,
            f"expected a sampling_ratio of 0 to {_MOST_SAMPLING_RATIO}, got {self.sampling_ratio}",
        )
        for size in x.shape[2:]:
            check.at_least(f"a size of {x}", size, 1)
        return TensorType("f32", (regions.shape[0], x.shape[1], self.height, self.width))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return [None, 0, 0] if axis == 0 else [1, None, None] if axis == 1 else None

    def lower(self, to: Lowering, result: Tensor) -> View:
        x, regions, images = result.inputs
        return to.call(
            result,
            operations.roi_pooling,
            algorithm=f"roi_{self.mode}",
            spatial_scale=self.spatial_scale,
            sampling_ratio=self.sampling_ratio,
            half_pixel=self.half_pixel,
            src=image(to, x),
            src_1=to.dense(regions),
            src_2=to.dense(images),
            dst=to.empty(result, channels_last(4)),
        )
