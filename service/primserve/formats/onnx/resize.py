"""The converter for Resize. What Interpolate cannot do is gathered, one axis at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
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
from primserve.graph.ops.layout import reshape, with_extent
from primserve.graph.ops.resampling import Interpolate, scaled_extent
from primserve.graph.tensor import Tensor, apply

# Antialiasing gathers once for each source pixel that an output covers.
_MOST_TAPS = 256


class _Axis(NamedTuple):
    number: int
    old: Dim
    new: Dim
    given_scale: float | None = None

    @property
    def scale(self) -> Value:
        return self.given_scale or divide(self.new, self.old)

    @property
    def is_exact(self) -> bool:
        """Whether the scale is just what the extents tell."""
        numerator, denominator = (self.given_scale or 1.0).as_integer_ratio()
        if isinstance(self.old, int) and isinstance(self.new, int) and self.given_scale:
            return math.isclose(self.old * self.given_scale, self.new, rel_tol=1e-6)
        return not self.given_scale or self.new * denominator == self.old * numerator


class _Method(NamedTuple):
    mode: str
    mapping: str
    rounding: str
    antialias: bool


def _source_positions(mapping: str, at: Tensor, axis: _Axis) -> Tensor:
    if mapping == "asymmetric":
        return divide(at, axis.scale)
    # Otherwise ONNX's reference and ONNX Runtime disagree.
    if mapping == "align_corners" and axis.is_exact:
        return divide(multiply(at, axis.old - 1), dims.maximum(axis.new - 1, 1))
    centred = divide(add(at, 0.5), axis.scale)
    if mapping == "tf_half_pixel_for_nn":
        return centred
    at = subtract(centred, 0.5)
    if mapping == "half_pixel":
        return at
    if mapping == "pytorch_half_pixel":
        return where(less(1, axis.new), at, 0)
    if mapping == "half_pixel_symmetric":
        return add(at, divide(subtract(axis.old, divide(axis.new, axis.scale)), 2))
    raise UnsupportedError(
        f"coordinate mode {mapping!r} is not supported from {axis.old} to {axis.new}"
    )


def _nearest(rounding: str, at: Tensor) -> Tensor:
    op, shift = {
        "round_prefer_floor": (Ceil(), -0.5),
        "round_prefer_ceil": (Floor(), 0.5),
        "floor": (Floor(), 0),
        "ceil": (Ceil(), 0),
    }[rounding]
    return apply(op, add(at, shift))


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys's kernel."""

    def polynomial(*coefficients: float) -> Tensor:
        first = as_tensor(coefficients[0], "f32")
        return reduce(lambda y, each: add(multiply(y, distance), each), coefficients[1:], first)

    near, far = polynomial(a + 2, -(a + 3), 0, 1), polynomial(a, -5 * a, 8 * a, -4 * a)
    return where(less(distance, 1), near, where(less(distance, 2), far, 0))


def _neighbours(
    node: Node, method: _Method, at: Tensor, axis: _Axis
) -> Iterator[tuple[Tensor, Tensor]]:
    """The position and the weight of each tap."""
    narrowing = 1.0
    if method.antialias:
        old, new = dims.static((axis.old, axis.new))
        narrowing = min(axis.given_scale or new / old, 1)
    reach = math.ceil({"linear": 1, "cubic": 2}[method.mode] / narrowing)
    if 2 * reach > _MOST_TAPS:
        raise UnsupportedError(f"antialiasing from {axis.old} to {axis.new} is not supported")
    for offset in range(1 - reach, 1 + reach):
        tap = add(apply(Floor(), at), offset)
        distance = multiply(maximum(subtract(tap, at), subtract(at, tap)), narrowing)
        if method.mode == "linear":
            weight = maximum(subtract(1, distance), 0)
        else:
            weight = _cubic(distance, node.attribute("cubic_coeff_a", -0.75))
        if node.attribute("exclude_outside", 0):
            weight = where(equal(tap, clip(tap, 0, axis.old - 1)), weight, 0)
        yield tap, weight


def _gathered(node: Node, method: _Method, x: Tensor, axis: _Axis) -> Tensor:
    resized = TensorType(x.dtype, with_extent(x.shape, axis.number, axis.new))
    at = _source_positions(
        method.mapping, apply(TypeCast("f32"), positions(resized, axis.number)), axis
    )

    def entries(taps: Tensor) -> Tensor:
        indices = apply(TypeCast("s64"), reshape(clip(taps, 0, axis.old - 1), [axis.new]))
        return apply(Gather(axis.number), x, indices)

    if method.mode == "nearest":
        older = "ceil" if (axis.given_scale or 1) < 1 else "floor"
        return entries(_nearest(method.rounding or older, at))
    taps, weights = zip(*_neighbours(node, method, at, axis), strict=True)
    total = reduce(add, weights)
    return reduce(
        add, [multiply(entries(t), divide(w, total)) for t, w in zip(taps, weights, strict=True)]
    )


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
        if not repeats or not all(
            a.new == a.old * (dims.estimate(a.new) // dims.estimate(a.old)) for a in axes
        ):
            return None
        return apply(replace(op, mode="nearest"), x)
    if method.mode != "linear" or method.antialias:
        return None
    if method.mapping == "align_corners":
        return apply(replace(op, coordinate_transformation_mode="align_corners"), x)
    # The two half-pixel modes differ only in where a single output lies.
    is_several = all(dims.is_nonnegative(a.new - 2) for a in axes)
    if method.mapping == "half_pixel" or (method.mapping == "pytorch_half_pixel" and is_several):
        return apply(op, x)
    return None


def _axes(node: Node) -> list[_Axis]:
    x = node[0]
    indices = [range(x.rank)[axis] for axis in node.attribute("axes", ()) or range(x.rank)]
    if sizes := node.extents(3):
        axes = [_Axis(i, x.shape[i], size) for i, size in zip(indices, sizes, strict=True)]
        policy = node.attribute("keep_aspect_ratio_policy", "stretch")
        if policy == "stretch":
            return axes
        pairs = [dims.static((axis.old, axis.new)) for axis in axes]
        scale = {"not_larger": min, "not_smaller": max}[policy](new / old for old, new in pairs)
        return [
            _Axis(i, old, int(old * scale + 0.5), scale)
            for i, (old, _) in zip(indices, pairs, strict=True)
        ]
    scales = node.attribute("scales", ()) or node[1 if node.opset < 11 else 2].value.tolist()
    if not all(0 < each < 2**31 for each in scales):
        raise ModelError(f"expected positive scales, got {scales}")
    return [
        _Axis(i, x.shape[i], scaled_extent(x.shape[i], s), s)
        for i, s in zip(indices, scales, strict=True)
    ]


@converts("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    is_old = node.opset < 11
    method = _Method(
        node.attribute("mode", "nearest"),
        node.attribute("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"),
        node.attribute("nearest_mode", "" if is_old else "round_prefer_floor"),
        bool(node.attribute("antialias", 0)),
    )
    x, axes = node[0], [a for a in _axes(node) if a.new != a.old or a.given_scale not in (None, 1)]
    if axes and (y := _interpolated(method, x, axes)):
        return y
    return reduce(lambda y, axis: _gathered(node, method, y, axis), axes, x)
