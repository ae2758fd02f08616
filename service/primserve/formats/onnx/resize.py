"""The converter for Resize: one axis at a time, by gathering the neighbours of each output."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.ops.binary import Add, Divide, Multiply
from primserve.graph.ops.indexing import Gather, Range
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import Array

# Tables of positions are made at load, so they are bounded like weights.
_LONGEST_AXIS = 1 << 24

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _source_positions(mode: str, old: int, new: int, scale: float) -> Array:
    at = np.arange(new, dtype=np.float32)
    if mode == "asymmetric":
        return at / np.float32(scale)
    if mode == "align_corners" and np.isclose(old * scale, new):
        return at * np.float32(old - 1) / np.float32(max(new - 1, 1))
    if mode == "half_pixel" or (mode == "pytorch_half_pixel" and new > 1):
        return (at + np.float32(0.5)) / np.float32(scale) - np.float32(0.5)
    raise UnsupportedError(f"coordinate mode {mode!r} is not supported from {old} to {new}")


def _cubic(distance: Array, a: float) -> Array:
    """Keys's kernel, for distances up to 2."""
    near, far = (
        np.polyval([a + 2, -(a + 3), 0, 1], distance),
        a * np.polyval([1, -5, 8, -4], distance),
    )
    return np.where(distance <= 1, near, far)


def _along(node: Node, x: Tensor, axis: int, new: Dim, scale: float) -> Tensor:
    mode, old = node.attribute("mode", "nearest"), x.shape[axis]
    mapping = node.attribute("coordinate_transformation_mode", "half_pixel")
    rounding = node.attribute("nearest_mode", "round_prefer_floor")
    repeats = (mapping, rounding) in (("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"))
    if mode == "nearest" and repeats and scale.is_integer() and new == old * int(scale):
        return apply(Gather(axis), x, apply(Divide(), apply(Range(new)), constant(int(scale))))
    old, new = dims.static((old, new))
    if new > _LONGEST_AXIS:
        raise UnsupportedError(f"an extent of {new} is too long")
    at = _source_positions(mapping, old, new, scale)

    def entries(positions: Array) -> Tensor:
        return apply(Gather(axis), x, constant(positions.clip(0, old - 1), "s64"))

    if mode == "nearest":
        return entries(_ROUNDINGS[rounding](at))
    neighbours = np.floor(at) + np.array({"linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode])[:, None]
    distances = np.abs(neighbours - at)
    weights = (
        1 - distances
        if mode == "linear"
        else _cubic(distances, node.attribute("cubic_coeff_a", -0.75))
    )
    if node.attribute("exclude_outside", 0):
        weights *= (neighbours >= 0) & (neighbours < old)
        weights /= weights.sum(axis=0)
    shape = (new, *(1,) * (x.rank - axis - 1))
    terms = [
        apply(Multiply(), entries(positions), constant(shares.reshape(shape), "f32"))
        for positions, shares in zip(neighbours, weights, strict=True)
    ]
    return reduce(partial(apply, Add()), terms)


@converts("Resize")
def _resize(node: Node) -> Tensor:
    stretches = node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    if node.opset < 11 or node.attribute("antialias", 0) or not stretches:
        raise UnsupportedError("opset 10, antialias and keep_aspect_ratio_policy are not supported")
    x, sizes = node[0], node.extents(3)
    axes = [range(x.rank)[axis] for axis in node.attribute("axes", ()) or range(x.rank)]
    given: Any = sizes or node[2].value.tolist()
    for axis, value in zip(axes, given, strict=True):
        old = x.shape[axis]
        scale = dims.estimate(value) / dims.estimate(old) if sizes else float(value)
        if not scale > 0:
            raise ModelError(f"expected a positive size or scale, got {value}")
        if sizes:
            new = value
        elif scale.is_integer():
            new = old * int(scale)
        else:
            new = int(np.float32(*dims.static([old])) * np.float32(scale))
        if (new, scale) != (old, 1):
            x = _along(node, x, axis, new, scale)
    return x
