"""Gradients of convolution and of its transpose."""

from dataclasses import dataclass, replace
from typing import Literal

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import TensorType, register
from primserve.graph.ops.convolution import Convolution, ConvTranspose, Filtered
from primserve.graph.ops.layout import in_format, transpose
from primserve.graph.ops.window import image
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View
from primserve.native import operations

# For each weights format of ConvTranspose, that of the convolution that is its gradient.
_UNTRANSPOSED: dict[str, Literal["XIO", "OIX"]] = {"XOI": "XIO", "IOX": "OIX"}


@register
@dataclass(frozen=True, kw_only=True)
class ConvolutionBackwardData(Filtered):
    """Of (dy, weights): dx, of dst_shape. That may be a third input"""

    weights_format: Literal["XIO", "OIX"] = "XIO"
    dst_shape: tuple[Dim, ...] = ()
    output_padding: tuple[int, ...] = ()

    arity = (2, 3)
    shape_attribute = "dst_shape"

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        """Inputs that no window reached become the transposed convolution's output padding."""
        dy, x = self.channels_first(check, inputs[0]), self.stated_input(check, inputs[2:])
        weights = self.taps_last(check, inputs[1], x.rank)
        op = self.explicit(check, x, weights.shape[2:])
        check.same_shape(dy, op.convolved(check, x, weights))
        axes = zip(op.slack(x, weights.shape[2:]), op.strides, strict=True)
        unreached = tuple(room - room // step * step for room, step in axes)
        transposed = ConvTranspose(
            groups=self.groups, weights_format="IOX", output_padding=unreached, **op.geometry()
        )
        return in_format(apply(transposed, dy, weights), self.data_format)


@register
@dataclass(frozen=True, kw_only=True)
class ConvolutionBackwardWeights(Filtered):
    """Of (x, dy): dweights, of weights_shape. That may be a third input"""

    weights_format: Literal["XIO", "OIX"] = "XIO"
    weights_shape: tuple[Dim, ...] = ()

    arity = (2, 3)
    shape_attribute = "weights_shape"

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x, dy = (self.channels_first(check, each) for each in inputs[:2])
        shape = self.stated_shape(check, inputs[2:])
        if self.weights_format == "XIO":
            shape = (shape[-1], shape[-2], *shape[:-2])
        op = replace(self.explicit(check, x, shape[2:]), weights_format="OIX", weights_shape=shape)
        if op == self and len(inputs) == 2:
            return None
        dw = apply(op, x, dy)
        return dw if self.weights_format == "OIX" else transpose(dw, [*range(2, dw.rank), 1, 0])

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        weights = TensorType("f32", self.weights_shape)
        check_dtype("f32", *inputs)
        check.same_shape(inputs[1], self.convolved(check, inputs[0], weights))
        return weights

    def follow(self, result: Tensor, axis: int) -> None:
        return None

    def lower(self, to: Lowering, result: Tensor) -> View:
        (x, dy), dw = result.inputs, to.empty(result)
        to.call(
            result,
            operations.convolution_backward_weights,
            flops=2 * dy.size * dims.product(result.shape[1:]),
            src=image(to, x),
            diff_dst=image(to, dy),
            diff_weights=dw.reshaped(self.grouped(result.shape)),
            **self.native_window(),
        )
        return dw


@register
@dataclass(frozen=True, kw_only=True)
class ConvTransposeBackwardData(Filtered):
    """Of (dy, weights): dx"""

    weights_format: Literal["XOI", "IOX"] = "XOI"

    arity = (2, 2)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        weights_format = _UNTRANSPOSED[self.weights_format]
        return apply(
            Convolution(groups=self.groups, weights_format=weights_format, **self.geometry()),
            *inputs,
        )


@register
@dataclass(frozen=True, kw_only=True)
class ConvTransposeBackwardWeights(Filtered):
    """Of (x, dy): dweights, of weights_shape. That may be a third input"""

    weights_format: Literal["XOI", "IOX"] = "XOI"
    weights_shape: tuple[Dim, ...] = ()

    arity = (2, 3)
    shape_attribute = "weights_shape"

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        x, dy, *shape = inputs
        op = ConvolutionBackwardWeights(
            groups=self.groups,
            weights_format=_UNTRANSPOSED[self.weights_format],
            weights_shape=self.weights_shape,
            **self.geometry(),
        )
        return apply(op, dy, x, *shape)
