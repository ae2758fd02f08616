"""Gradients of the activations and of softmax."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.along_axis import AlongAxis
from primserve.graph.tensor import Tensor, check_dtype
from primserve.graph.view import View
from primserve.native import PostOp, operations


class Gradient(Op):
    """The base of gradients whose two inputs and result all have one shape."""

    arity = (2, 2)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check_dtype("f32", *inputs)
        check.same_shape(*inputs)
        return TensorType("f32", inputs[0].shape)

    def views(self, to: Lowering, result: Tensor, *roles: str) -> dict[str, View]:
        order = to.view(result.inputs[0]).order
        given = (to.dense(each, order) for each in result.inputs)
        return dict(zip(roles, given, strict=True), diff_src=to.empty(result, order))


class EltwiseGradient(Gradient):
    # The forward algorithm, for an op without attributes.
    function: ClassVar[PostOp]

    def forward(self) -> PostOp:
        return self.function

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        return [axis, axis]

    def lower(self, to: Lowering, result: Tensor) -> View:
        function = self.forward()
        views = self.views(to, result, "dst" if "_dst" in function.algorithm else "src", "diff_dst")
        return to.call(result, operations.eltwise_backward, function=function, **views)


@dataclass(frozen=True, kw_only=True)
class FromEitherSide(EltwiseGradient):
    """Of (y, dy), or of (x, dy) without use_dst: dx"""

    use_dst: bool = True

    def forward(self) -> PostOp:
        return self.on_its_side(self.function)

    def on_its_side(self, function: PostOp) -> PostOp:
        suffix = "_use_dst_for_bwd" if self.use_dst else ""
        return function._replace(algorithm=function.algorithm + suffix)


@register
class AbsBackward(EltwiseGradient):
    """Of (x, dy): dx"""

    function = PostOp("eltwise_abs")


@register
@dataclass(frozen=True, kw_only=True)
class ClampBackward(FromEitherSide):
    """Of (y, dy), or of (x, dy) without use_dst: dx, which is 0 at the bounds"""

    min: float
    max: float

    def forward(self) -> PostOp:
        return self.on_its_side(PostOp("eltwise_clip_v2", self.min, self.max))


@register
@dataclass(frozen=True, kw_only=True)
class EluBackward(FromEitherSide):
    """Of (y, dy), or of (x, dy) without use_dst: dx"""

    alpha: float

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check.that(self.alpha >= 0 or not self.use_dst, "with a negative alpha, y does not tell x")
        return super().infer(check, *inputs)

    def forward(self) -> PostOp:
        return self.on_its_side(PostOp("eltwise_elu", self.alpha))


@register
@dataclass(frozen=True)
class GELUBackward(EltwiseGradient):
    """Of (x, dy): dx"""

    mode: Literal["gelu_erf", "gelu_tanh"] = "gelu_erf"

    def forward(self) -> PostOp:
        return PostOp(f"eltwise_{self.mode}")


@register
@dataclass(frozen=True)
class HardSigmoidBackward(EltwiseGradient):
    """Of (x, dy): dx"""

    alpha: float
    beta: float

    def forward(self) -> PostOp:
        return PostOp("eltwise_hardsigmoid", self.alpha, self.beta)


@register
class HardSwishBackward(EltwiseGradient):
    """Of (x, dy): dx"""

    function = PostOp("eltwise_hardswish")


@register
class MishBackward(EltwiseGradient):
    """Of (x, dy): dx"""

    function = PostOp("eltwise_mish")


@register
class ReLUBackward(FromEitherSide):
    function = PostOp("eltwise_relu")


@register
class SigmoidBackward(FromEitherSide):
    function = PostOp("eltwise_logistic")


@register
@dataclass(frozen=True)
class SoftPlusBackward(EltwiseGradient):
    """Of (x, dy): dx"""

    beta: float = 1.0

    def forward(self) -> PostOp:
        return PostOp("eltwise_soft_relu_v2", self.beta)


@register
class SqrtBackward(FromEitherSide):
    def forward(self) -> PostOp:
        # The library's sqrt gradient from x is 0 where it is undefined, so use that of pow.
        return (
            PostOp("eltwise_sqrt_use_dst_for_bwd")
            if self.use_dst
            else PostOp("eltwise_pow", 1, 0.5)
        )


@register
class TanhBackward(FromEitherSide):
    function = PostOp("eltwise_tanh")


@register
@dataclass(frozen=True)
class SoftMaxBackward(AlongAxis, Gradient):
    """Of (dy, y): dx"""

    axis: int = 1

    algorithm: ClassVar[str] = "softmax_accurate"

    def lower(self, to: Lowering, result: Tensor) -> View:
        views = self.views(to, result, "diff_dst", "dst")
        return to.call(
            result, operations.softmax_backward, algorithm=self.algorithm, axis=self.axis, **views
        )


@register
@dataclass(frozen=True)
class LogSoftmaxBackward(SoftMaxBackward):
    """Of (dy, y): dx"""

    axis: int = -1

    algorithm = "softmax_log"
