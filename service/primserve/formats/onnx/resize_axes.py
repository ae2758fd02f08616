"""Resizing along one axis: where each output lies in the source, and the taps that it reads."""

import math
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

from primserve.formats.onnx.maths import (
    Value,
    add,
    as_tensor,
    clip,
    divide,
    equal,
    less,
    maximum,
    minimum,
    multiply,
    subtract,
    where,
)
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.op import TensorType
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.eltwise import Abs, Ceil, Floor
from primserve.graph.ops.indexing import Gather, Range, positions
from primserve.graph.ops.layout import reshape, with_size
from primserve.graph.ops.reduction import ReduceSum
from primserve.graph.ops.resampling import FINEST_FRACTION
from primserve.graph.tensor import Tensor, apply

# A scale such as 0.3 is not exact in f32. As in ONNX Runtime, a position this near a tie is one.
_TIE_TOLERANCE = 1e-6
# For each nearest_mode, the number of halves to add before rounding down.
ROUNDINGS = {"floor": 0, "round_prefer_floor": 1, "round_prefer_ceil": 1, "ceil": 2}
# How many pixels each filter reaches to either side.
SUPPORTS = {"linear": 1, "cubic": 2}


class Axis(NamedTuple):
    number: int
    old: Dim
    new: Dim
    # A tensor if only a run tells.
    given_scale: Fraction | Tensor | None = None
    # The start and the end of the part to resize, as fractions of the axis.
    crop: tuple[Tensor, Tensor] | None = None

    @property
    def is_exact(self) -> bool:
        """Whether the scale is the ratio of the two sizes."""
        scale = self.given_scale
        if self.crop or isinstance(scale, Tensor):
            return False
        if isinstance(self.old, int) and isinstance(self.new, int) and scale:
            return math.isclose(self.old * scale, self.new, rel_tol=1e-6)
        return not scale or self.new * scale.denominator == self.old * scale.numerator

    @property
    def scale(self) -> Tensor:
        if scale := self.given_scale:
            return as_tensor(scale if isinstance(scale, Tensor) else float(scale), "f32")
        return divide(as_tensor(self.new, "f32"), self.old)


class Method(NamedTuple):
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

    def split(self) -> tuple[Tensor, Tensor]:
        """The pixel below, in s64, and the way from there, which so keeps all its digits."""
        whole, rest = as_tensor(0, "s64"), self
        if self.numerator.dtype == "s64":
            whole = divide(self.numerator, self.denominator)
            rest = self._replace(
                numerator=subtract(self.numerator, multiply(whole, self.denominator))
            )
        at = rest.as_floats()
        below = apply(Floor(), at)
        return add(whole, apply(TypeCast("s64"), below)), subtract(at, below)


def _cropped_positions(at: Tensor, axis: Axis, start: Tensor, end: Tensor) -> _Positions:
    along = multiply(multiply(apply(TypeCast("f32"), at), subtract(end, start)), axis.old - 1)
    spread = add(multiply(start, axis.old - 1), divide(along, dims.maximum(axis.new - 1, 1)))
    middle = multiply(divide(add(start, end), 2), axis.old - 1)
    is_spread = less(1, as_tensor(axis.new, "s64"))
    return _Positions(where(is_spread, spread, middle), as_tensor(1, "f32"))


def _source_positions(mapping: str, x: Tensor, axis: Axis) -> _Positions:
    """Maps output indices to source positions, shaped to broadcast along the axis of x.

    The arithmetic is exact, in s64. Only a crop, and a given scale that is not known to be a simple
    fraction, such as the f32 nearest to 0.3, are computed in f32, as ONNX Runtime does.
    """
    at = positions(TensorType(x.dtype, with_size(x.shape, axis.number, axis.new)), axis.number)
    if axis.crop:
        return _cropped_positions(at, axis, *axis.crop)
    if mapping == "align_corners":
        intervals = as_tensor(dims.maximum(axis.new - 1, 1), "s64")
        return _Positions(multiply(at, axis.old - 1), intervals)
    # The scale is p / q.
    p: Value = axis.new
    q: Dim = axis.old
    if isinstance(scale := axis.given_scale, Fraction):
        p, q = scale.numerator, scale.denominator
    is_inexact = isinstance(scale, Fraction) and scale.denominator > FINEST_FRACTION
    if isinstance(scale, Tensor) or (scale and is_inexact and scale == float(scale)):
        at, p, q = apply(TypeCast("f32"), at), axis.scale, 1
    p = as_tensor(p, at.dtype)
    if mapping == "asymmetric":
        return _Positions(multiply(at, q), p)
    centres = multiply(add(multiply(at, 2), 1), q)
    if mapping == "pytorch_half_pixel":
        centres = where(less(1, as_tensor(axis.new, "s64")), centres, p)
    elif mapping == "half_pixel_symmetric":
        centres = add(centres, subtract(multiply(p, axis.old), axis.new * q))
    return _Positions(centres, multiply(p, 2), int(mapping != "tf_half_pixel_for_nn"))


def is_outside(method: Method, x: Tensor, axis: Axis) -> Tensor:
    """Which outputs a crop puts beyond the first or the last pixel."""
    at = _source_positions(method.mapping, x, axis).as_floats()
    return maximum(less(at, 0), less(axis.old - 1, at))


def _rounded(rounding: str, source: _Positions) -> Tensor:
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
    added = ROUNDINGS[rounding]
    shift = subtract(
        multiply(denominator, added - halves), int(rounding in ("round_prefer_floor", "ceil"))
    )
    return divide(add(multiply(numerator, 2), shift), multiply(denominator, 2))


def _entries(x: Tensor, axis: Axis, taps: Tensor) -> Tensor:
    indices = apply(TypeCast("s64"), reshape(taps, [taps.size]))
    return apply(Gather(axis.number), x, clip(indices, 0, axis.old - 1))


def nearest(method: Method, x: Tensor, axis: Axis) -> Tensor:
    source = _source_positions(method.mapping, x, axis)
    if method.rounding:
        return _entries(x, axis, _rounded(method.rounding, source))
    # Before opset 11, the rounding follows from the scale.
    up, down = (_rounded(each, source) for each in ("ceil", "floor"))
    return _entries(x, axis, where(less(axis.scale, 1), up, down))


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel."""

    def polynomial(*coefficients: float) -> Tensor:
        first = as_tensor(coefficients[0], "f32")
        return reduce(lambda y, each: add(multiply(y, distance), each), coefficients[1:], first)

    near, far = polynomial(a + 2, -(a + 3), 0, 1), polynomial(a, -5 * a, 8 * a, -4 * a)
    return where(less(distance, 1), near, where(less(distance, 2), far, 0))


def filtered(method: Method, x: Tensor, axis: Axis, reach: Dim) -> Tensor:
    """Each output is a weighted sum of `reach` pixels on either side of it."""
    source = _source_positions(method.mapping, x, axis)
    below, part = (reshape(each, [axis.new]) for each in source.split())
    offsets = apply(Range(1 + reach, 1 - reach))
    offsets = reshape(offsets, (offsets.size, 1))
    taps = add(below, offsets)
    distances = apply(Abs(), subtract(apply(TypeCast("f32"), offsets), part))
    if method.antialias:
        distances = multiply(distances, minimum(axis.scale, 1))
    if method.mode == "linear":
        weights = maximum(subtract(1, distances), 0)
    else:
        weights = _cubic(distances, method.cubic_a)
    if method.exclude_outside:
        weights = where(equal(taps, clip(taps, 0, axis.old - 1)), weights, 0)
    weights = divide(weights, apply(ReduceSum((0,)), weights))
    inner = x.shape[axis.number + 1 :]
    weights = reshape(weights, (*taps.shape, *[1] * len(inner)))
    pixels = reshape(_entries(x, axis, taps), (*x.shape[: axis.number], *taps.shape, *inner))
    if axis.number < 2:
        # This may be the batch, with a scale of 1. One image's NaN must not reach the next one.
        pixels = where(equal(weights, 0), 0, pixels)
    return apply(ReduceSum((axis.number,)), multiply(pixels, apply(TypeCast(x.dtype), weights)))
