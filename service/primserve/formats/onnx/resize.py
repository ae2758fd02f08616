"""The converter for Resize. Modes that Interpolate lacks become gathers, one axis at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial, reduce
from typing import NamedTuple

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx.maths import (
    Value,
    add,
    as_tensor,
    clip,
    divide,
    equal,
    less,
    maximum,
    multiply,
    subtract,
    where,
)
from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.op import TensorType
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Ceil, Floor
from primserve.graph.ops.indexing import Gather, positions
from primserve.graph.ops.layout import reshape, with_size
from primserve.graph.ops.resampling import FINEST_FRACTION, Interpolate, scaled_size
from primserve.graph.tensor import Tensor, apply, check_dtype

# Antialiasing gathers once for each source pixel that an output covers.
_MOST_TAPS = 256
# A scale such as 0.3 is not exact in f32. As in ONNX Runtime, a position this near a tie is one.
_TIE_TOLERANCE = 1e-6
_MAPPINGS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric"),
)
# For each nearest_mode, the number of halves to add before rounding down.
_ROUNDINGS = {"floor": 0, "round_prefer_floor": 1, "round_prefer_ceil": 1, "ceil": 2}


class _Axis(NamedTuple):
    number: int
    old: Dim
    new: Dim
    given_scale: Fraction | None = None

    @property
    def is_exact(self) -> bool:
        """Whether the scale is the ratio of the two sizes."""
        scale = self.given_scale
        if isinstance(self.old, int) and isinstance(self.new, int) and scale:
            return math.isclose(self.old * scale, self.new, rel_tol=1e-6)
        return not scale or self.new * scale.denominator == self.old * scale.numerator


class _Method(NamedTuple):
    mode: str
    mapping: str
    rounding: str
    antialias: bool
    cubic_a: float
    exclude_outside: bool


class _Positions(NamedTuple):
    """Where each output lies in the source: numerator / denominator - halves / 2."""

    numerator: Tensor
    denominator: Tensor
    halves: int = 0

    def as_floats(self) -> Tensor:
        at = divide(*(apply(TypeCast("f32"), each) for each in (self.numerator, self.denominator)))
        return subtract(at, self.halves / 2)


def _source_positions(mapping: str, at: Tensor, axis: _Axis) -> _Positions:
    """Maps output indices to source positions.

    The arithmetic is exact, in s64. Only a given scale that is no simple fraction, such as the f32
    nearest to 0.3, is computed in f32, as ONNX Runtime does.
    """
    # ONNX's reference and ONNX Runtime disagree on align_corners with any other scale.
    if mapping == "align_corners" and axis.is_exact:
        intervals = as_tensor(dims.maximum(axis.new - 1, 1), "s64")
        return _Positions(multiply(at, axis.old - 1), intervals)
    # The scale is p / q.
    p: Value = axis.new
    q: Dim = axis.old
    if scale := axis.given_scale:
        p, q = scale.numerator, scale.denominator
        if q > FINEST_FRACTION and scale == float(scale):
            at, p, q = apply(TypeCast("f32"), at), float(scale), 1
    p = as_tensor(p, at.dtype)
    if mapping == "asymmetric":
        return _Positions(multiply(at, q), p)
    centres = multiply(add(multiply(at, 2), 1), q)
    if mapping == "pytorch_half_pixel":
        centres = where(less(1, as_tensor(axis.new, "s64")), centres, p)
    elif mapping == "half_pixel_symmetric":
        centres = add(centres, subtract(multiply(p, axis.old), axis.new * q))
    elif mapping == "align_corners":
        raise UnsupportedError(f"align_corners is not supported from {axis.old} to {axis.new}")
    return _Positions(centres, multiply(p, 2), int(mapping != "tf_half_pixel_for_nn"))


def _nearest(rounding: str, source: _Positions) -> Tensor:
    numerator, denominator, halves = source
    if numerator.dtype == "f32":
        at = source.as_floats()
        if rounding in ("floor", "ceil"):
            return apply(Floor() if rounding == "floor" else Ceil(), at)
        below = apply(Floor(), at)
        tie = 0.5 + (_TIE_TOLERANCE if rounding == "round_prefer_floor" else -_TIE_TOLERANCE)
        return where(less(tie, subtract(at, below)), add(below, 1), below)
    # In integers, each rounding mode adds some halves and rounds down. Subtracting 1 from the
    # numerator makes a tie go down. A negative quotient rounds up, but is clipped to 0 anyway.
    added = _ROUNDINGS[rounding]
    shift = subtract(
        multiply(denominator, added - halves), int(rounding in ("round_prefer_floor", "ceil"))
    )
    return divide(add(multiply(numerator, 2), shift), multiply(denominator, 2))


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel."""

    def polynomial(*coefficients: float) -> Tensor:
        first = as_tensor(coefficients[0], "f32")
        return reduce(lambda y, each: add(multiply(y, distance), each), coefficients[1:], first)

    near, far = polynomial(a + 2, -(a + 3), 0, 1), polynomial(a, -5 * a, 8 * a, -4 * a)
    return where(less(distance, 1), near, where(less(distance, 2), far, 0))


def _neighbours(method: _Method, at: Tensor, axis: _Axis) -> Iterator[tuple[Tensor, Tensor]]:
    """The position and the weight of each tap."""
    narrowing = 1.0
    if method.antialias:
        old, new = dims.static((axis.old, axis.new))
        narrowing = float(min(axis.given_scale or max(new, 1) / old, 1))
    reach = math.ceil({"linear": 1, "cubic": 2}[method.mode] / narrowing)
    if 2 * reach > _MOST_TAPS:
        raise UnsupportedError(f"antialiasing from {axis.old} to {axis.new} is not supported")
    for offset in range(1 - reach, 1 + reach):
        tap = add(apply(Floor(), at), offset)
        distance = multiply(maximum(subtract(tap, at), subtract(at, tap)), narrowing)
        if method.mode == "linear":
            weight = maximum(subtract(1, distance), 0)
        else:
            weight = _cubic(distance, method.cubic_a)
        if method.exclude_outside:
            weight = where(equal(tap, clip(tap, 0, axis.old - 1)), weight, 0)
        yield tap, weight


def _gathered(method: _Method, x: Tensor, axis: _Axis) -> Tensor:
    resized = TensorType(x.dtype, with_size(x.shape, axis.number, axis.new))
    source = _source_positions(method.mapping, positions(resized, axis.number), axis)

    def entries(taps: Tensor) -> Tensor:
        indices = apply(TypeCast("s64"), reshape(clip(taps, 0, axis.old - 1), [axis.new]))
        return apply(Gather(axis.number), x, indices)

    if method.mode == "nearest":
        older = "ceil" if (axis.given_scale or 1) < 1 else "floor"
        return entries(_nearest(method.rounding or older, source))
    check_dtype("f32", x)
    taps, weights = zip(*_neighbours(method, source.as_floats(), axis), strict=True)
    total = reduce(add, weights)
    return reduce(
        add, [multiply(entries(t), divide(w, total)) for t, w in zip(taps, weights, strict=True)]
    )


def _is_whole_multiple(axis: _Axis) -> bool:
    """The estimate only suggests the factor, and the comparison proves it."""
    factor = dims.estimate(axis.new) // max(dims.estimate(axis.old), 1)
    return axis.new == axis.old * factor and axis.given_scale in (None, factor)


def _interpolated(method: _Method, x: Tensor, axes: list[_Axis]) -> Tensor | None:
    if (
        x.dtype != "f32"
        or not 3 <= x.rank <= 5
        or not all(a.number > 1 and a.is_exact for a in axes)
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
    if method.mapping == "align_corners":
        return apply(replace(op, coordinate_transformation_mode="align_corners"), x)
    # The two half-pixel modes differ only in where a single output lies.
    has_two_outputs = all(dims.is_nonnegative(a.new - 2) for a in axes)
    if method.mapping == "half_pixel" or (
        method.mapping == "pytorch_half_pixel" and has_two_outputs
    ):
        return apply(op, x)
    return None


def _scales(node: Node) -> tuple[float, ...]:
    given = node.optional(1 if node.opset < 11 else 2)
    if not given:
        return tuple(node.attribute("scales", (), "FLOATS"))
    check_dtype("f32", given)
    return tuple(given.value.ravel().tolist()) if given.size != 0 else ()


def _axes(node: Node) -> list[_Axis]:
    x, sizes, scales = node[0], node.ints(3), _scales(node)
    indices = node.axes(node.attribute("axes", ()) or range(x.rank), x.rank)
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    node.check.that(not (sizes and scales), "expected sizes or scales, not both")
    node.check.equal("the number of sizes or scales", len(sizes or scales), len(indices))
    if not sizes:
        if not all(0 < each < 2**31 for each in scales):
            raise ModelError(f"expected positive scales, got {list(scales)}")
        return [
            _Axis(i, x.shape[i], scaled_size(x.shape[i], each), Fraction(each))
            for i, each in zip(indices, scales, strict=True)
        ]
    axes = [_Axis(i, x.shape[i], size) for i, size in zip(indices, sizes, strict=True)]
    if policy == "stretch":
        return axes
    pairs = [dims.static((axis.old, axis.new)) for axis in axes]
    node.check.at_least("a size to resize from or to", min(map(min, pairs)), 1)
    scale = (min if policy == "not_larger" else max)(Fraction(new, old) for old, new in pairs)
    return [
        _Axis(i, old, int(old * scale + Fraction(1, 2)), scale)
        for i, (old, _) in zip(indices, pairs, strict=True)
    ]


def _method(node: Node) -> _Method:
    # extrapolation_value and the region in input 1 matter only for tf_crop_and_resize.
    node.ignore("extrapolation_value")
    node.optional(1)
    is_old = node.opset < 11
    return _Method(
        node.choice("mode", "nearest", "linear", "cubic"),
        node.choice(
            "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel", *_MAPPINGS
        ),
        node.choice("nearest_mode", "" if is_old else "round_prefer_floor", *_ROUNDINGS),
        node.flag("antialias"),
        node.attribute("cubic_coeff_a", -0.75),
        node.flag("exclude_outside"),
    )


@converts("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x, method = node[0], _method(node)
    axes = [a for a in _axes(node) if a.new != a.old or a.given_scale not in (None, 1)]
    for axis in axes:
        node.check.at_least("a size to resize from", axis.old, dims.minimum(axis.new, 1))
    if axes and (y := _interpolated(method, x, axes)):
        return y
    return reduce(partial(_gathered, method), axes, x)
