"""The converter for Resize. Modes that Interpolate lacks become gathers, one axis at a time."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from primserve.errors import ModelError
from primserve.formats.onnx.casts import cast
from primserve.formats.onnx.maths import (
    add,
    as_tensor,
    divide,
    less,
    maximum,
    minimum,
    multiply,
    subtract,
    where,
)
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.resize_axes import (
    ROUNDINGS,
    SUPPORTS,
    Axis,
    Method,
    filtered,
    is_outside,
    nearest,
)
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Ceil, Floor
from primserve.graph.ops.indexing import Gather
from primserve.graph.ops.layout import Concat, reshape
from primserve.graph.ops.resampling import FINEST_FRACTION, Interpolate, scaled_size
from primserve.graph.tensor import Tensor, apply, check_dtype, constant
from primserve.native import DTYPES

_MAPPINGS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
# More than the rounding error in a weighted sum of bytes, which must not turn 100 into 99.
_TRUNCATION_MARGIN = 2**-13


def _is_whole_multiple(axis: Axis) -> bool:
    """The estimate only suggests the factor, and the comparison proves it."""
    factor = dims.estimate(axis.new) // max(dims.estimate(axis.old), 1)
    return axis.new == axis.old * factor and axis.given_scale in (None, factor)


def _interpolated(method: Method, x: Tensor, axes: list[Axis]) -> Tensor | None:
    aligns_corners = method.mapping == "align_corners"
    if (
        x.dtype != "f32"
        or not 3 <= x.rank <= 5
        or any(axis.new == 0 for axis in axes)
        or not all(a.number > 1 and (a.is_exact or aligns_corners) for a in axes)
    ):
        return None
    sizes = list(x.shape)
    for axis in axes:
        sizes[axis.number] = axis.new
    op = Interpolate(mode="linear", sizes=tuple(sizes[2:]), data_format="NCX")
    if method.mode == "nearest":
        repeats = method[1:3] in (
            ("asymmetric", "floor"),
            ("asymmetric", ""),
            ("half_pixel", "round_prefer_floor"),
        )
        if not repeats or not all(map(_is_whole_multiple, axes)):
            return None
        return apply(replace(op, mode="nearest"), x)
    if method.mode != "linear" or method.antialias:
        return None
    if aligns_corners:
        return apply(replace(op, coordinate_transformation_mode="align_corners"), x)
    # The two half-pixel modes differ only in where a single output lies.
    has_two_outputs = all(dims.is_nonnegative(a.new - 2) for a in axes)
    if method.mapping == "half_pixel" or (
        method.mapping == "pytorch_half_pixel" and has_two_outputs
    ):
        return apply(op, x)
    return None


def _elements(node: Node, listed: Tensor, count: int) -> list[Tensor]:
    """Looks into a Concat, where exporters keep the constant 1 for the batch and the channels."""
    node.check.equal(f"the number of values in {listed.name!r}", listed.size, count)
    parts = listed.inputs if listed.op == Concat(0) and listed.rank == 1 else ()
    if parts and all(isinstance(part.size, int) for part in parts):
        counts = dims.static(part.size for part in parts)
        return [each for pair in zip(parts, counts, strict=True) for each in _elements(node, *pair)]
    return [apply(Gather(0), reshape(listed, [count]), constant(i)) for i in range(count)]


def _scales(node: Node, count: int) -> list[Tensor]:
    given = node.optional(1 if node.opset < 11 else 2)
    given = given or constant(node.attribute("scales", (), "FLOATS"), "f32")
    check_dtype("f32", given)
    if node.optional(3) and node[3].size != 0:
        node.check.equal("sizes or scales, not both: the number of scales", given.size, 0)
        return []
    node.check.that(given.size != 0, "expected sizes or scales")
    return _elements(node, given, count)


def _scaled(node: Node, number: int, scale: Tensor) -> Axis:
    """As in ONNX Runtime, the size is multiplied in f32, and then rounded down."""
    old, value = node[0].shape[number], scale.scalar
    if value is not None and not 0 < value < 2**31:
        raise ModelError(f"expected positive scales, got {value}")
    given = scale if value is None else Fraction(value)
    is_simple = isinstance(given, Fraction) and given.denominator <= FINEST_FRACTION
    if value and (is_simple or isinstance(old, int)):
        return Axis(number, old, scaled_size(old, value), given)
    size = where(less(0, scale), apply(Floor(), multiply(scale, old)), -1)
    return Axis(number, old, node.size(apply(TypeCast("s64"), size)), given)


def _in_proportion(node: Node, axes: list[Axis], fits_inside: bool) -> list[Axis]:
    """Gives all axes the smallest or the largest of their scales."""
    sizes = [size for axis in axes for size in (axis.old, axis.new)]
    for size in sizes:
        node.check.at_least("a size to resize from or to", size, 1)
    if all(isinstance(size, int) for size in sizes):
        ratios = [Fraction(*dims.static((axis.new, axis.old))) for axis in axes]
        ratio = min(ratios) if fits_inside else max(ratios)
        doubled = [2 * axis.old * ratio.numerator // ratio.denominator for axis in axes]
        return [
            Axis(a.number, a.old, (twice + 1) // 2, ratio)
            for a, twice in zip(axes, doubled, strict=True)
        ]
    scale = reduce(minimum if fits_inside else maximum, [axis.scale for axis in axes])
    rounded = [cast(add(multiply(scale, axis.old), 0.5), "s64") for axis in axes]
    return [
        Axis(a.number, a.old, node.size(new), scale) for a, new in zip(axes, rounded, strict=True)
    ]


def _with_crops(node: Node, axes: list[Axis]) -> list[Axis]:
    bounds = _elements(node, cast(node[1], "f32"), 2 * len(axes))
    return [
        axis
        if (start.scalar, end.scalar, axis.new) == (0, 1, axis.old)
        else axis._replace(crop=(start, end))
        for axis, start, end in zip(axes, bounds, bounds[len(axes) :], strict=False)
    ]


def _axes(node: Node, method: Method) -> list[Axis]:
    """Those that change."""
    x = node[0]
    numbers = node.axes(node.attribute("axes", ()) or range(x.rank), x.rank)
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if scales := _scales(node, len(numbers)):
        axes = [*map(partial(_scaled, node), numbers, scales)]
    else:
        node.check.equal("the number of sizes", node[3].size, len(numbers))
        check_dtype("s64", node[3])
        sizes = node.integers(reshape(node[3], [len(numbers)]))
        axes = [
            Axis(i, x.shape[i], node.size(size)) for i, size in zip(numbers, sizes, strict=True)
        ]
        axes = axes if policy == "stretch" else _in_proportion(node, axes, policy == "not_larger")
    if method.mapping == "tf_crop_and_resize":
        return [axis for axis in _with_crops(node, axes) if axis.crop]
    return [axis for axis in axes if axis.new != axis.old or axis.given_scale not in (None, 1)]


def _reach(node: Node, method: Method, axis: Axis) -> Dim:
    """Antialiasing stretches the filter over all the pixels that an output covers."""
    support, scale = SUPPORTS[method.mode], axis.given_scale
    if not method.antialias:
        return support
    # A scale that is smaller than this allows leaves no output.
    most = support * (2 * axis.old + 1)
    if isinstance(scale, Tensor):
        reach = minimum(apply(Ceil(), divide(support, minimum(scale, 1))), most)
        return node.size(apply(TypeCast("s64"), reach))
    if scale:
        return dims.minimum(math.ceil(support / min(scale, Fraction(1))), most)
    return dims.maximum(support * axis.old // dims.maximum(axis.new, 1) + 1, support)


def _filter(node: Node, method: Method, x: Tensor, axes: list[Axis]) -> Tensor:
    if y := _interpolated(method, x, axes):
        return y
    # The axes that shrink most go first, which leaves less work for the others.
    for axis in sorted(axes, key=lambda a: dims.estimate(a.new) / max(dims.estimate(a.old), 1)):
        x = filtered(method, x, axis, _reach(node, method, axis))
    return x


def _resized(node: Node, method: Method, axes: list[Axis]) -> Tensor:
    x = node[0]
    if method.mode == "nearest":
        return _interpolated(method, x, axes) or reduce(partial(nearest, method), axes, x)
    if not np.issubdtype(DTYPES[x.dtype], np.integer):
        node.check.that(x.dtype != "boolean", "cannot interpolate between booleans")
        return _filter(node, method, x, axes)
    y = _filter(node, method, cast(x, "f32"), axes)
    if method.mode == "linear" and not method.antialias:
        # ONNX Runtime rounds these toward zero, and the others to nearest.
        y = where(
            less(y, 0),
            apply(Ceil(), subtract(y, _TRUNCATION_MARGIN)),
            apply(Floor(), add(y, _TRUNCATION_MARGIN)),
        )
    return apply(TypeCast(x.dtype), y)


def _method(node: Node) -> Method:
    is_old = node.opset < 11
    return Method(
        node.choice("mode", "nearest", "linear", "cubic"),
        node.choice(
            "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel", *_MAPPINGS
        ),
        node.choice("nearest_mode", "" if is_old else "round_prefer_floor", *ROUNDINGS),
        node.flag("antialias"),
        node.attribute("cubic_coeff_a", -0.75),
        node.flag("exclude_outside"),
    )


@converts("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    method, filler = _method(node), node.attribute("extrapolation_value", 0.0)
    node.optional(1)  # the region, which only tf_crop_and_resize reads
    axes = _axes(node, method)
    for axis in axes:
        node.check.at_least("a size to resize from", axis.old, dims.minimum(axis.new, 1))
    y = _resized(node, method, axes) if axes else node[0]
    if outside := [is_outside(method, y, axis) for axis in axes if axis.crop]:
        y = where(reduce(maximum, outside), cast(as_tensor(filler, "f32"), y.dtype), y)
    return y
