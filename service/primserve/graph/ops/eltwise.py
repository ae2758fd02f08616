"""Functions of one f32 or f64 value."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.binary import Divide, Maximum, Minimum, Multiply, Power
from primserve.graph.ops.fused import Fused
from primserve.graph.tensor import Tensor, apply, check_float, constant
from primserve.graph.view import View
from primserve.native import Array, PostOp, operations


class Eltwise(Op):
    # The native algorithm, for an op without attributes.
    function: ClassVar[PostOp]

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType(check_float(*inputs), inputs[0].shape)

    def as_post_op(self) -> PostOp:
        return self.function

    def post_op_axis(self, result: Tensor) -> int | None:
        return Multiply().post_op_axis(result)

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        return [axis]

    def lower(self, to: Lowering, result: Tensor) -> View:
        (x,) = result.inputs
        view = to.view(x)
        if x.dtype == "f32" and not view.is_dense(view.order):
            return to.in_other_ops(result, Tensor(*self.as_fused(x), "f32", x.shape))
        return to.call_alike(
            result, operations.eltwise, function=self.as_post_op(), overwrites=True
        )

    def as_fused(self, x: Tensor) -> tuple[Fused, tuple[Tensor, ...]]:
        """The same as a post-op of x times 1, with the inputs of that.

        Unlike its own primitive, the binary one takes any strides, and further post-ops.
        """
        return Fused(Multiply(), (self.as_post_op(),)), (x, constant(1, "f32"))


@register
class Abs(Eltwise):
    """|x|"""

    function = PostOp("eltwise_abs")


@register
@dataclass(frozen=True)
class Clamp(Eltwise):
    """x limited to [min, max]"""

    min: float
    max: float

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        # The library's parameters are f32.
        if x.dtype != "f64":
            return None
        low, high = (constant(each, "f64") for each in (self.min, self.max))
        return apply(Minimum(), apply(Maximum(), x, low), high)

    def as_post_op(self) -> PostOp:
        return PostOp("eltwise_clip", self.min, self.max)


@register
@dataclass(frozen=True)
class Elu(Eltwise):
    """x if x > 0, else alpha (e^x - 1)"""

    alpha: float

    def as_post_op(self) -> PostOp:
        return PostOp("eltwise_elu", self.alpha)


@register
class Erf(Eltwise):
    """The error function"""

    function = PostOp("eltwise_erf")


@register
class Exp(Eltwise):
    """e^x"""

    function = PostOp("eltwise_exp")


@register
@dataclass(frozen=True)
class GELU(Eltwise):
    """x times the normal distribution function of x, exact or by its tanh approximation"""

    mode: Literal["gelu_erf", "gelu_tanh"] = "gelu_erf"

    def as_post_op(self) -> PostOp:
        return PostOp(f"eltwise_{self.mode}")


@register
@dataclass(frozen=True)
class HardSigmoid(Eltwise):
    """alpha x + beta, limited to [0, 1]"""

    alpha: float
    beta: float

    def as_post_op(self) -> PostOp:
        return PostOp("eltwise_hardsigmoid", self.alpha, self.beta)


@register
class HardSwish(Eltwise):
    """x (x + 3) / 6 between -3 and 3; 0 below and x above"""

    function = PostOp("eltwise_hardswish")


@register
@dataclass(frozen=True)
class LeakyReLU(Eltwise):
    """x if x > 0, else alpha x"""

    alpha: float

    def as_post_op(self) -> PostOp:
        return PostOp("eltwise_relu", self.alpha)


@register
class Log(Eltwise):
    """ln x"""

    function = PostOp("eltwise_log")


@register
class Mish(Eltwise):
    """x tanh(ln(1 + e^x))"""

    function = PostOp("eltwise_mish")


@register
@dataclass(frozen=True)
class Pow(Eltwise):
    """x^beta"""

    beta: float

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        (x,) = inputs
        if x.dtype == "f64" and self.beta == 2:
            return apply(Multiply(), x, x)
        is_exact = x.dtype != "f64" or constant(self.beta, "f32").scalar == self.beta
        return None if is_exact else apply(Power(), x, constant(self.beta, "f64"))

    def fold(self, x: Array) -> Array:
        return np.power(x, np.float32(self.beta))

    def as_post_op(self) -> PostOp:
        return PostOp("eltwise_pow", 1, self.beta)


@register
class Reciprocal(Eltwise):
    """1 / x"""

    function = PostOp("eltwise_pow", 1, -1)
    fold = np.reciprocal


@register
class ReLU(Eltwise):
    """max(x, 0)"""

    function = PostOp("eltwise_relu")


@register
class Round(Eltwise):
    """The nearest integer, with ties to even"""

    function = PostOp("eltwise_round")


@register
class Sigmoid(Eltwise):
    """1 / (1 + e^-x)"""

    function = PostOp("eltwise_logistic")


@register
@dataclass(frozen=True)
class SoftPlus(Eltwise):
    """ln(1 + e^(beta x)) / beta"""

    beta: float = 1.0

    function = PostOp("eltwise_soft_relu")

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        if self.beta == 1:
            return None
        check.that(self.beta != 0, "beta must not be 0")
        beta = constant(self.beta, check_float(*inputs))
        return apply(Divide(), apply(SoftPlus(), apply(Multiply(), *inputs, beta)), beta)


@register
class Sqrt(Eltwise):
    """The square root; NaN below 0"""

    function = PostOp("eltwise_pow", 1, 0.5)
    fold = np.sqrt


@register
class Square(Eltwise):
    """x^2"""

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        return apply(Pow(2.0), *inputs)


@register
class Swish(Eltwise):
    """x / (1 + e^-x), also known as SiLU"""

    function = PostOp("eltwise_swish", 1)


@dataclass(frozen=True)
class ScaledSwish(Eltwise):
    """x / (1 + e^(-alpha x)), as in QuickGELU. Only the compiler makes it."""

    alpha: float

    def as_post_op(self) -> PostOp:
        return PostOp("eltwise_swish", self.alpha)


@register
class Tanh(Eltwise):
    """tanh x"""

    function = PostOp("eltwise_tanh")


@register
class Floor(Eltwise):
    """x rounded down"""

    function = PostOp("eltwise_floor")
    fold = np.floor


@register
class Ceil(Eltwise):
    """x rounded up"""

    function = PostOp("eltwise_ceil")
    fold = np.ceil


@register
class Sin(Eltwise):
    """sin x"""

    function = PostOp("eltwise_sin")
    fold = np.sin


@register
class Cos(Eltwise):
    """cos x"""

    function = PostOp("eltwise_cos")
    fold = np.cos


@register
class Atan(Eltwise):
    """The inverse tangent"""

    function = PostOp("eltwise_atan")


@register
class Expm1(Eltwise):
    """e^x - 1, accurate near 0"""

    function = PostOp("eltwise_expm1")


@register
class Log1p(Eltwise):
    """ln(1 + x), accurate near 0"""

    function = PostOp("eltwise_log1p")
