"""Converters for Fourier transforms, and for the mel filter bank."""

import math

import numpy as np

from primserve.formats.onnx.casts import cast
from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.maths import (
    add,
    as_tensor,
    divide,
    equal,
    less,
    maximum,
    minimum,
    modulo,
    multiply,
    subtract,
    where,
)
from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.ops.eltwise import Exp, Floor, Log
from primserve.graph.ops.fourier import FFT
from primserve.graph.ops.indexing import Gather, Pad, Range, Slice, positions
from primserve.graph.ops.layout import move_axis, reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.tensor import Tensor, apply, check_float, constant, deferred_constant
from primserve.native import DTYPES, Array

# A transform whose matrix has at most this many values (2 MB) is faster as a GEMM than as an FFT.
# That covers the 400 and 512 samples of speech models.
_LARGEST_MATRIX = 1 << 19


def _fitted(x: Tensor, axis: int, size: Dim) -> Tensor:
    """Cut to a size, or filled up to it with zeros."""
    x = apply(Slice(axis, 0, dims.minimum(size, x.shape[axis])), x)
    return apply(Pad(axis, 0, size - x.shape[axis]), x, constant(0, x.dtype))


def _matrix(length: int, taken: tuple[int, int], made: tuple[int, int], inverse: bool) -> Array:
    """`taken` and `made` each count the entries, and their real and imaginary parts."""
    turns = np.outer(range(taken[0]), range(made[0])) % length
    roots = np.exp((2j if inverse else -2j) * np.pi * turns / length)
    # Rounding errors would give the first and the middle bin a phase of either sign.
    roots = np.where(4 * turns % length, roots, roots.round()) / (length if inverse else 1)
    if taken[0] < length:
        # Each bin of half a spectrum also stands for its mirror image, unless it is its own.
        roots[2 * np.arange(taken[0]) % length != 0] *= 2
    rows = np.stack([roots, 1j * roots][: taken[1]], axis=1)
    return np.stack([rows.real, rows.imag][: made[1]], axis=-1).reshape(-1, math.prod(made))


def _whole_spectrum(half: Tensor, length: Dim) -> Tensor:
    at = apply(Range(length))
    mirror = subtract(length, at)
    signs = where(
        reshape(less(mirror, at), (length, 1)),
        constant([1, -1], half.dtype),
        as_tensor(1, half.dtype),
    )
    return multiply(apply(Gather(-2), half, minimum(at, mirror)), signs)


def _transform(node: Node, x: Tensor, length: Dim, inverse: bool, onesided: bool) -> Tensor:
    """Transforms [..., entries, 1 or 2 parts]. A onesided inverse is from half a spectrum."""
    check_float(x)
    node.check.at_least("the length of the transform", length, 1)
    node.check.equal(f"the last size of {x}", x.shape[-1], 1, 2)
    if onesided and not inverse:
        node.check.equal(
            f"the last size of {x}, as a onesided result is of real values", x.shape[-1], 1
        )
    half = length // 2 + 1
    x = _fitted(x, -2, half if onesided and inverse else length)
    made = (length, 2) if not onesided else (length, 1) if inverse else (half, 2)
    values = dims.product((*x.shape[-2:], *made))
    if isinstance(values, int) and values <= _LARGEST_MATRIX:
        size, entries, parts, bins, kept = dims.static((length, *x.shape[-2:], *made))
        dtype = DTYPES[x.dtype]
        matrix = deferred_constant(
            x.dtype,
            (entries * parts, bins * kept),
            lambda: _matrix(size, (entries, parts), (bins, kept), inverse).astype(dtype),
        )
        rows = reshape(x, (*x.shape[:-2], entries * parts))
        return reshape(apply(MatMul(), rows, matrix), (*x.shape[:-2], *made))
    pairs = _fitted(x, -1, 2)
    y = apply(FFT(inverse), _whole_spectrum(pairs, length) if onesided and inverse else pairs)
    y = apply(Slice(-1, 0, made[1]), apply(Slice(-2, 0, made[0]), y))
    if x.shape[-1] != 1 or made[1] == 1:
        return y
    # As in the matrix, the first and the middle bin of a real signal are exactly real.
    is_real = equal(modulo(multiply(positions(y, -2), 2), length), 0)
    return where(minimum(is_real, equal(positions(y, -1), 1)), 0, y)


@converts("DFT")
def _dft(node: Node) -> Tensor:
    x, inverse, onesided = node.ranked(0, 2), node.flag("inverse"), node.flag("onesided")
    listed = node.ints(2) or (node.attribute("axis", 1 if node.opset < 20 else -2),)
    node.check.equal("the number of axes", len(listed), 1)
    (axis,) = node.axes(listed, x.rank)
    node.check.that(axis < x.rank - 1, "the last axis holds the parts of a complex number")
    usual = 2 * (x.shape[axis] - 1) if onesided and inverse else x.shape[axis]
    length = node.size(node.optional(1) or usual)
    return move_axis(_transform(node, move_axis(x, axis, -2), length, inverse, onesided), -2, axis)


@converts("STFT")
def _stft(node: Node) -> Tensor:
    x, step, window = node.ranked(0, 2, 3), node.size(node[1]), node.optional(2)
    x = reshape(x, (*x.shape, 1)[:3])
    length = node.size(node.optional(3) or (window.size if window else x.shape[1]))
    node.check.at_least("frame_step", step, 1)
    node.check.at_least(f"the length of the signal {x}", x.shape[1], length)
    count = (x.shape[1] - length) // step + 1
    starts = multiply(reshape(apply(Range(count)), (-1, 1)), step)
    frames = apply(Gather(1), x, add(starts, apply(Range(length))))
    if window:
        node.check.equal("the length of the window", window.size, length)
        frames = multiply(frames, reshape(window, (length, 1)))
    return _transform(node, frames, length, False, node.flag("onesided", 1))


@converts("MelWeightMatrix")
def _mel_weights(node: Node) -> Tensor:
    """The triangles begin, peak and end on whole bins, so an f32 rounding could move them."""
    bands, length = node.size(node[0]), node.size(node[1])
    node.check.at_least("the sample rate", node.size(node[2]), 1)
    rate, *limits = (reshape(cast(node[index], "f64"), ()) for index in (2, 3, 4))
    # The mel scale is linear in log(1 + hertz / 700).
    low, high = (apply(Log(), add(divide(each, 700), 1)) for each in limits)
    steps = multiply(cast(apply(Range(bands + 2)), "f64"), divide(subtract(high, low), bands + 2))
    hertz = multiply(subtract(apply(Exp(), add(steps, low)), 1), 700)
    edges = cast(apply(Floor(), divide(multiply(hertz, length + 1), rate)), "f32")
    left, peak, right = (apply(Slice(0, first, first + bands), edges) for first in range(3))
    at = cast(reshape(apply(Range(length // 2 + 1)), (length // 2 + 1, 1)), "f32")
    rising = divide(subtract(at, left), subtract(peak, left))
    falling = divide(subtract(right, at), subtract(right, peak))
    weights = where(equal(at, peak), 1, maximum(where(less(at, peak), rising, falling), 0))
    node.result_floats[0] = dtype = dtype_of(node.attribute("output_datatype", 1))
    return cast(weights, dtype)
