"""The normalisations."""

from dataclasses import dataclass, replace
from functools import partial

from primserve.errors import UnsupportedError
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.binary import Add, Divide, Multiply, Subtract, Sum
from primserve.graph.ops.eltwise import Sqrt, Square
from primserve.graph.ops.layout import (
    Broadcast,
    DataFormat,
    along_channels,
    in_format,
    move_axis,
    reshape,
)
from primserve.graph.ops.reduction import ReduceMean, all_but_channels
from primserve.graph.tensor import Tensor, apply, apply_all, check_dtype, constant
from primserve.graph.view import View, channels_last
from primserve.native import operations

# Scaling x before subtracting the mean saves a step, but adds a rounding error in proportion to
# mean * scale. Up to this value, that error is below 1e-5.
_SMALL_MEAN = 64


@register
@dataclass(frozen=True)
class BatchNormInference(Op):
    """Of the inputs (x, gamma, beta, mean, variance): x normalised by the given statistics"""

    epsilon: float
    data_format: DataFormat = "NXC"

    arity = (5, 5)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        """Scales and shifts, which fold into a convolution before them."""
        x, *vectors = inputs
        check_dtype("f32", *inputs)
        gamma, beta, mean, variance = (
            along_channels(check, v, x, self.data_format) for v in vectors
        )
        deviation = apply(Sqrt(), apply(Add(), variance, constant(self.epsilon, "f32")))
        scale = apply(Divide(), gamma, deviation)
        offset = apply(Multiply(), mean, scale)
        if offset.is_constant and (abs(offset.value) <= _SMALL_MEAN).all():
            return apply(Add(), apply(Multiply(), x, scale), apply(Subtract(), beta, offset))
        centred = apply(Add(), x, apply(Multiply(), mean, constant(-1, "f32")))
        return apply(Add(), apply(Multiply(), centred, scale), beta)


def _statistics(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns x minus its mean, the mean, and the biased variance.

    A mean in f32 has a rounding error that can exceed the spread of the values. The mean of the
    differences measures that error, so a second pass removes it.
    """
    mean_of = partial(apply, ReduceMean(axes, keep_dims=True))
    rough = mean_of(x)
    differences = apply(Subtract(), x, rough)
    error = mean_of(differences)
    centred = apply(Subtract(), differences, error)
    variance = apply(ReduceMean(axes), apply(Square(), centred))
    return centred, reshape(apply(Add(), rough, error), variance.shape), variance


@register
@dataclass(frozen=True)
class BatchNormForwardTraining(Op):
    """Of (x, mean, variance) and optionally (gamma, beta): x normalised by its own statistics

    The other outputs are the running mean and variance, which keep `momentum` of the given ones,
    and the batch's mean and variance.
    """

    epsilon: float
    momentum: float = 0.5
    data_format: DataFormat = "NXC"

    arity = (3, 5)

    def expand(self, check: Checks, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, old, affine = inputs[0], inputs[1:3], inputs[3:]
        check.equal("the number of inputs", len(inputs), 3, 5)
        centred, *own = _statistics(x, all_but_channels(check, x, self.data_format))
        one, zero = (apply(Broadcast(own[0].shape), constant(value, "f32")) for value in (1, 0))
        op = BatchNormInference(self.epsilon, self.data_format)
        y = apply(op, centred, *(affine or (one, zero)), zero, own[1])
        moving = Sum((self.momentum, 1 - self.momentum))
        return y, *(apply(moving, *pair) for pair in zip(old, own, strict=True)), *own


class _RowNorm(Op):
    """Normalises the last axis of its first input. The others are vectors along that axis."""

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, *affine = inputs
        check_dtype("f32", *inputs)
        for each in affine:
            check.equal(f"the length of {each.name!r}", each.shape[0], x.shape[-1])
        return TensorType("f32", x.shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis == result.rank - 1 else [axis, *[None] * (len(result.inputs) - 1)]


def _rows(x: Tensor, axis: int) -> Tensor:
    return reshape(x, (*(x.shape[:axis] or (1,)), dims.product(x.shape[axis:])))


def _is_canonical(x: Tensor, *affine: Tensor) -> bool:
    return x.dtype != "f64" and x.rank > 1 and all(each.rank == 1 for each in affine)


def _on_rows(op: "LayerNorm | RMSNorm", axis: int, x: Tensor, *affine: Tensor) -> Tensor:
    """Normalises the axes from `axis` on, taken together."""
    vectors = (reshape(each, [each.size]) for each in affine)
    if x.dtype != "f64":
        return reshape(apply(op, _rows(x, axis), *vectors), x.shape)
    # The primitive has no doubles.
    y = _statistics(_rows(x, axis), (-1,))[0] if isinstance(op, LayerNorm) else _rows(x, axis)
    power = apply(ReduceMean((-1,), keep_dims=True), apply(Square(), y))
    y = apply(Divide(), y, apply(Sqrt(), apply(Add(), power, constant(op.epsilon, "f64"))))
    for combine, vector in zip((Multiply(), Add()), vectors, strict=False):
        y = apply(combine, y, vector)
    return reshape(y, x.shape)


def _normalize(to: Lowering, result: Tensor, **parameters: float) -> View:
    views = dict(zip(("src", "scale", "shift"), map(to.dense, result.inputs), strict=False))
    dst = to.empty(result)
    return to.call(result, operations.layer_normalization, dst=dst, **views, **parameters)


@register
@dataclass(frozen=True)
class LayerNorm(_RowNorm):
    """x normalised over the axes from begin_norm_axis on, times gamma, plus beta

    With keep_stats, the mean and the variance are two more outputs.
    """

    begin_norm_axis: int = -1
    use_affine: bool = True
    keep_stats: bool = True
    epsilon: float = 1e-5

    arity = (1, 3)

    def expand(self, check: Checks, *inputs: Tensor) -> tuple[Tensor, ...] | None:
        """The canonical form works on the last axis of a matrix or more, and has one result."""
        x, *affine = inputs
        check.equal("the number of inputs", len(inputs), 3 if self.use_affine else 1)
        axis = check.axis(self.begin_norm_axis, x.rank)
        canonical = replace(self, begin_norm_axis=-1, keep_stats=False)
        if self == canonical and _is_canonical(x, *affine):
            return None
        y = _on_rows(canonical, axis, x, *affine)
        if not self.keep_stats:
            return (y,)
        return y, *(
            reshape(each, x.shape[:axis]) for each in _statistics(_rows(x, axis), (-1,))[1:]
        )

    def lower(self, to: Lowering, result: Tensor) -> View:
        x = to.view(result.inputs[0])
        # An instance norm leaves the channels last, where convolutions have them.
        if not self.use_affine and x.strides[-1] != 1 and x.is_dense(x.order):
            normalize = operations.layer_normalization
            return to.call_alike(result, normalize, epsilon=self.epsilon, overwrites=True)
        return _normalize(to, result, epsilon=self.epsilon)


@register
@dataclass(frozen=True)
class GroupNorm(Op):
    """x normalised within each sample and group of channels, times gamma, plus beta

    With keep_stats, the means and the variances are two more outputs.
    """

    groups: Dim
    use_affine: bool = True
    keep_stats: bool = True
    epsilon: float = 1e-5
    data_format: DataFormat = "NXC"

    arity = (1, 3)

    def expand(self, check: Checks, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, *affine = inputs
        check.equal("the number of inputs", len(inputs), 3 if self.use_affine else 1)
        check.that(x.rank >= 2, f"expected a batch and channels, got {x}")
        check.at_least("groups", self.groups, 1)
        x = x if self.data_format == "NCX" else move_axis(x, -1, 1)
        grouped = reshape(x, (x.shape[0], self.groups, x.shape[1] // self.groups, *x.shape[2:]))
        y, *statistics = apply_all(LayerNorm(2, False, self.keep_stats, self.epsilon), grouped)
        y = reshape(y, x.shape)
        for op, vector in zip((Multiply(), Add()), affine, strict=False):
            y = apply(op, y, along_channels(check, vector, y, "NCX"))
        return in_format(y, self.data_format), *statistics


@register
@dataclass(frozen=True)
class RMSNorm(_RowNorm):
    """x over its root mean square on the axes from begin_norm_axis on, times an optional gamma"""

    begin_norm_axis: int = -1
    epsilon: float = 1e-5

    arity = (1, 2)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        """The canonical form works on the last axis of a matrix or more."""
        x, *gamma = inputs
        axis = check.axis(self.begin_norm_axis, x.rank)
        if self.begin_norm_axis == -1 and _is_canonical(x, *gamma):
            return None
        return _on_rows(replace(self, begin_norm_axis=-1), axis, x, *gamma)

    def lower(self, to: Lowering, result: Tensor) -> View:
        return _normalize(to, result, epsilon=self.epsilon, rms=True)


@register
@dataclass(frozen=True)
class LRN(Op):
    """x (k + alpha mean(x^2))^-beta, with the mean over an odd number of neighbouring channels

    With within_channel, it is over a square of neighbouring pixels.
    """

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    data_format: DataFormat = "NXC"
    within_channel: bool = False

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        check.that(x.rank >= 2 and 0 < self.size < 2**31, "expected channels, and a positive size")
        check.that(x.rank == 4 or not self.within_channel, f"expected an image, got {x}")
        if self.size % 2 == 0:
            raise UnsupportedError("libraries disagree on the window of an even size")
        if self.data_format == "NCX":
            return None
        return move_axis(apply(replace(self, data_format="NCX"), move_axis(x, -1, 1)), 1, -1)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check_dtype("f32", *inputs)
        return TensorType("f32", inputs[0].shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return [axis] if axis == 0 or (axis == 1) == self.within_channel else None

    def lower(self, to: Lowering, result: Tensor) -> View:
        order = channels_last(result.rank)
        src, dst = to.dense(result.inputs[0], order), to.empty(result, order)
        formula = {"size": self.size, "alpha": self.alpha, "beta": self.beta, "k": self.k}
        algorithm = "lrn_within_channel" if self.within_channel else "lrn_across_channels"
        return to.call(result, operations.lrn, algorithm=algorithm, src=src, dst=dst, **formula)
