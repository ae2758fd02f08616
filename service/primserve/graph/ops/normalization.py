"""Softmax and the normalisations."""

from dataclasses import dataclass, replace
from typing import Literal

from primserve.errors import UnsupportedError
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.binary import Add, Divide, Multiply, SquaredDifference, Subtract
from primserve.graph.ops.eltwise import Sqrt
from primserve.graph.ops.layout import DataFormat, along_channels, move_axis, reshape
from primserve.graph.ops.reduction import ReduceMean
from primserve.graph.tensor import Tensor, apply, check_dtype, constant
from primserve.graph.view import View, channels_last
from primserve.native import operations


@dataclass(frozen=True)
class AlongAxis(Op):
    axis: int

    def algorithm(self) -> str:
        raise NotImplementedError

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        axis = check.axis(self.axis, inputs[0].rank)
        return None if axis == self.axis else apply(replace(self, axis=axis), *inputs)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check_dtype("f32", *inputs)
        return TensorType("f32", inputs[0].shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis == self.axis else [axis]

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.call_alike(result, operations.softmax, algorithm=self.algorithm(), axis=self.axis)


@register
@dataclass(frozen=True)
class SoftMax(AlongAxis):
    """e^x over its sum along an axis. With inf_as_zero, a row that would be NaN gives zeros"""

    axis: int = 1
    mode: Literal["none", "inf_as_zero"] = "none"

    def algorithm(self) -> str:
        return "softmax_accurate" if self.mode == "none" else "softmax_nan_as_zero"


@register
@dataclass(frozen=True)
class LogSoftmax(AlongAxis):
    """The logarithm of the softmax"""

    axis: int = -1

    def algorithm(self) -> str:
        return "softmax_log"


@register
@dataclass(frozen=True)
class BatchNormInference(Op):
    """Of the inputs (x, gamma, beta, mean, variance): x normalised by the given statistics"""

    epsilon: float
    data_format: DataFormat = "NXC"

    arity = (5, 5)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        """A scale and a shift, which fold into the convolution before them."""
        x, *vectors = inputs
        check_dtype("f32", *inputs)
        gamma, beta, mean, variance = (
            along_channels(check, v, x, self.data_format) for v in vectors
        )
        deviation = apply(Sqrt(), apply(Add(), variance, constant(self.epsilon, "f32")))
        scale = apply(Divide(), gamma, deviation)
        shift = apply(Subtract(), beta, apply(Multiply(), mean, scale))
        return apply(Add(), apply(Multiply(), x, scale), shift)


@register
@dataclass(frozen=True)
class LayerNorm(Op):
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
        if self == canonical and x.rank > 1 and all(each.rank == 1 for each in affine):
            return None
        rows = reshape(x, (*(x.shape[:axis] or (1,)), dims.product(x.shape[axis:])))
        y = reshape(
            apply(canonical, rows, *(reshape(each, [each.size]) for each in affine)), x.shape
        )
        if not self.keep_stats:
            return (y,)
        mean = apply(ReduceMean((-1,), keep_dims=True), rows)
        variance = apply(ReduceMean((-1,)), apply(SquaredDifference(), rows, mean))
        return y, reshape(mean, x.shape[:axis]), reshape(variance, x.shape[:axis])

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, *affine = inputs
        check_dtype("f32", *inputs)
        for each in affine:
            check.equal(f"the length of {each.name!r}", each.shape[0], x.shape[-1])
        return TensorType("f32", x.shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis == result.rank - 1 else [axis, *[None] * (len(result.inputs) - 1)]

    def lower(self, to: Lowering, result: Tensor) -> View:
        views = dict(zip(("src", "scale", "shift"), map(to.dense, result.inputs), strict=False))
        dst = to.empty(result)
        return to.call(
            result, operations.layer_normalization, epsilon=self.epsilon, dst=dst, **views
        )


@register
@dataclass(frozen=True)
class LRN(Op):
    """x (k + alpha mean(x^2))^-beta, with the mean over an odd number of neighbouring channels"""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    data_format: DataFormat = "NXC"

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        check.that(x.rank >= 2 and 0 < self.size < 2**31, "expected channels, and a positive size")
        if self.size % 2 == 0:
            raise UnsupportedError("libraries disagree on the window of an even size")
        if self.data_format == "NCX":
            return None
        return move_axis(apply(replace(self, data_format="NCX"), move_axis(x, -1, 1)), 1, -1)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check_dtype("f32", *inputs)
        return TensorType("f32", inputs[0].shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis == 1 else [axis]

    def lower(self, to: Lowering, result: Tensor) -> View:
        order = channels_last(result.rank)
        src, dst = to.dense(result.inputs[0], order), to.empty(result, order)
        formula = {"size": self.size, "alpha": self.alpha, "beta": self.beta, "k": self.k}
        return to.call(
            result, operations.lrn, algorithm="lrn_across_channels", src=src, dst=dst, **formula
        )
