"""Converters for the operators that read an image at points or in regions."""

from primserve.formats.onnx.casts import cast
from primserve.formats.onnx.maths import add, as_tensor, divide, multiply, subtract
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.patches import tap_coordinates
from primserve.formats.onnx.windows import kernel_of, window_of
from primserve.graph import dims
from primserve.graph.op import TensorType
from primserve.graph.ops.convolution import Convolution
from primserve.graph.ops.indexing import Gather, Slice, positions
from primserve.graph.ops.layout import Concat, reshape, transpose
from primserve.graph.ops.sampling import GridSample, RoiPool
from primserve.graph.tensor import Tensor, apply, constant


@converts("GridSample")
def _grid_sample(node: Node) -> Tensor:
    # Opset 20 dropped the "bi" from the modes' names.
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    op = GridSample(mode.removeprefix("bi"), padding.removesuffix("s"), node.flag("align_corners"))
    return apply(op, node[0], node.ranked(1, node[0].rank, node[0].rank))


@converts("AffineGrid")
def _affine_grid(node: Node) -> Tensor:
    theta, aligns_corners = node.ranked(0, 3, 3), node.flag("align_corners")
    shape = tuple(map(node.size, node.required_ints(1, "size")))
    node.check.equal("the length of size", len(shape), 4, 5)
    sizes, rank = shape[2:], len(shape) - 2
    node.check.same_shape(theta, TensorType(theta.dtype, (shape[0], rank, rank + 1)))

    def column(index: int) -> Tensor:
        return reshape(apply(Gather(2), theta, constant(index)), (shape[0], *[1] * rank, rank))

    grid = column(rank)
    for axis, size in enumerate(sizes):
        at = cast(positions(TensorType("s64", (*sizes, 1)), axis), theta.dtype)
        if aligns_corners:
            at = divide(multiply(at, 2), dims.maximum(size - 1, 1))
        else:
            at = divide(add(multiply(at, 2), 1), size)
        grid = add(grid, multiply(subtract(at, 1), column(rank - 1 - axis)))
    return grid


@converts("RoiAlign")
def _roi_align(node: Node) -> Tensor:
    mappings = ("half_pixel", "output_half_pixel")[:: 1 if node.opset >= 16 else -1]
    op = RoiPool(
        node.attribute("output_height", 1),
        node.attribute("output_width", 1),
        "align_max" if node.choice("mode", "avg", "max") == "max" else "align_avg",
        node.attribute("spatial_scale", 1.0),
        node.attribute("sampling_ratio", 0),
        node.choice("coordinate_transformation_mode", *mappings) == "half_pixel",
    )
    return apply(op, node[0], node[1], cast(node[2], "s64"))


@converts("MaxRoiPool")
def _max_roi_pool(node: Node) -> Tensor:
    regions, bins = node.ranked(1, 2, 2), node.attribute("pooled_shape", ())
    node.check.equal("the length of pooled_shape", len(bins), 2)
    op = RoiPool(bins[0], bins[1], "pool_max", node.attribute("spatial_scale", 1.0))
    images = cast(apply(Gather(1), regions, constant(0)), "s64")
    return apply(op, node[0], apply(Slice(1, 1), regions), images)


@converts("DeformConv")
def _deformable_convolution(node: Node) -> Tensor:
    """Samples the taps of each output pixel into a row, which an ordinary convolution sums."""
    x, kernel, sets = node.ranked(0, 3, 5), kernel_of(node), node.attribute("offset_group", 1)
    op = Convolution(groups=node.attribute("group", 1), weights_format="OIX", **window_of(node))
    op = op.explicit(node.check, x, kernel)
    batch, outputs, *sizes = op.convolved(node.check, x, node[1]).shape
    node.check.at_least("offset_group", sets, 1)
    rank, taps, pixels = len(kernel), dims.product(kernel), dims.product(sizes)
    channels = node[1].shape[1] * op.groups
    node.check.equal(
        f"the channels of {x} in {sets} offset groups", channels, channels // sets * sets
    )
    node.check.same_shape(node[2], TensorType("f32", (batch, sets * taps * rank, *sizes)))
    offsets = reshape(node[2], (batch * sets, taps, rank, pixels))
    grid = []
    for axis, usual in enumerate(tap_coordinates(op, kernel, tuple(sizes))):
        at = add(cast(usual, "f32"), apply(Gather(2), offsets, constant(axis)))
        at = subtract(divide(add(multiply(at, 2), 1), as_tensor(x.shape[2 + axis], "f32")), 1)
        grid.append(reshape(transpose(at, [0, 2, 1]), (batch * sets, pixels, taps, 1)))
    images = reshape(x, (batch * sets, channels // sets, *x.shape[2:]))
    samples = apply(GridSample(), images, apply(Concat(3), *reversed(grid)))
    if mask := node.optional(4):
        node.check.same_shape(mask, TensorType("f32", (batch, sets * taps, *sizes)))
        mask = reshape(mask, (batch * sets, 1, taps, pixels))
        samples = multiply(samples, transpose(mask, [0, 1, 3, 2]))
    weights = reshape(node[1], (*node[1].shape[:2], 1, taps))
    bias = filter(None, [node.optional(3)])
    pointwise = Convolution(groups=op.groups, weights_format="OIX", data_format="NCX")
    y = apply(pointwise, reshape(samples, (batch, channels, pixels, taps)), weights, *bias)
    return reshape(y, (batch, outputs, *sizes))
