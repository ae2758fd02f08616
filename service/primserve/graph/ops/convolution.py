"""Convolution and its transpose."""

from dataclasses import dataclass, replace
from typing import Literal

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim, Shape
from primserve.graph.lowering import Lowering
from primserve.graph.op import TensorType, register
from primserve.graph.ops.indexing import Pad
from primserve.graph.ops.layout import reshape, transpose, with_size
from primserve.graph.ops.window import Window
from primserve.graph.tensor import Tensor, apply, check_dtype, constant
from primserve.graph.view import View
from primserve.native import MemoryDesc, operations


@dataclass(frozen=True, kw_only=True)
class Filtered(Window):
    """The base of convolutions. Canonical weights have the kernel axes last: OIX, or IOX."""

    groups: int = 1
    weights_format: str

    def taps_last(self, check: Checks, weights: Tensor, rank: int) -> Tensor:
        check.equal(f"the rank of weights {weights.name!r}", weights.rank, rank)
        is_last = self.weights_format.endswith("X")
        return weights if is_last else transpose(weights, [-1, -2, *range(rank - 2)])

    def check_filters(self, check: Checks, weights: Tensor | TensorType) -> tuple[int, ...]:
        shape = dims.static(weights.shape)
        check.at_least("groups", self.groups, 1)
        check.that(min(shape) > 0, f"weights {weights} are empty")
        check.that(
            shape[0] % self.groups == 0, f"{self.groups} groups do not divide {shape[0]} filters"
        )
        return shape

    def convolved(
        self, check: Checks, x: Tensor | TensorType, weights: Tensor | TensorType
    ) -> TensorType:
        outputs, per_group, *kernel = self.check_filters(check, weights)
        check.equal(
            f"the channels of {x} for weights {weights}", x.shape[1], per_group * self.groups
        )
        return TensorType("f32", (x.shape[0], outputs, *self.output_sizes(check, x, tuple(kernel))))

    def grouped(self, shape: Shape) -> Shape:
        """Returns the weights' shape with a leading axis for the groups, as the library needs."""
        return (self.groups, shape[0] // self.groups, *shape[1:]) if self.groups > 1 else shape


def _with_bias(check: Checks, result: TensorType, *inputs: Tensor) -> TensorType:
    check_dtype("f32", *inputs)
    for bias in inputs[2:]:
        expected = result.shape[1:2]
        check.that(bias.shape == expected, f"expected a bias of shape {list(expected)}, got {bias}")
    return result


@register
@dataclass(frozen=True, kw_only=True)
class Convolution(Filtered):
    """x convolved with weights, without flipping them, plus an optional bias"""

    weights_format: Literal["XIO", "OIX"] = "XIO"

    arity = (2, 3)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x, weights, *bias = inputs
        x = self.channels_first(check, x)
        weights = self.taps_last(check, weights, x.rank)
        op = replace(self.explicit(check, x, weights.shape[2:]), weights_format="OIX")
        if isinstance(pad := x.op, Pad) and pad.axis >= 2 and x.inputs[1].scalar == 0:
            # Fuse a preceding zero Pad into the convolution's own padding.
            at = pad.axis - 2
            begin = with_size(op.pads_begin, at, op.pads_begin[at] + pad.begin)
            end = with_size(op.pads_end, at, op.pads_end[at] + pad.end)
            op, x = replace(op, pads_begin=begin, pads_end=end), x.inputs[0]
        return self.apply_canonical(op, x, weights, *bias)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return _with_bias(check, self.convolved(check, inputs[0], inputs[1]), *inputs)

    def post_op_axis(self, result: Tensor) -> int:
        return 1

    def lower(self, to: Lowering, result: Tensor) -> View:
        x, weights, *bias = result.inputs
        is_direct_f32 = x.dtype == "f32" and not self._may_use_winograd(weights)
        is_planar = self._reads_planes(to, x, weights)
        return to.call(
            result,
            operations.convolution,
            flops=2 * result.size * dims.product(weights.shape[1:]),
            accumulates=max(dims.static(weights.shape[2:])) <= 3,
            chainable=is_direct_f32 and self.is_chainable(weights.shape[2:]),
            weights=to.packed(weights, self._packed_layout(to, x.dtype, weights, is_planar)),
            bias=to.dense(bias[0]) if bias else None,
            **self.native_arguments(to, result, to.view(x) if is_planar else None),
        )

    def _reads_planes(self, to: Lowering, x: Tensor, weights: Tensor) -> bool:
        """The int8 kernel reads an image of under four channels as it comes, a row at a time."""
        _, inputs, *kernel = dims.static(weights.shape)
        suits = self.groups == 1 and inputs <= min(3, kernel[-1]) and self.dilations[-1] == 1
        return suits and x.dtype != "f32" and to.view(x).strides[-1] == 1

    def _may_use_winograd(self, weights: Tensor) -> bool:
        return weights.shape[2:] == (3, 3) and self.strides == (1, 1) and weights.shape[1] != 1

    def reads_bf16(self, weights: Tensor) -> bool:
        """Only the GEMM path reads bf16. Winograd gains more, and depthwise weights are small."""
        is_depthwise = self.groups > 1 and weights.shape[1] == 1
        return not is_depthwise and not self._may_use_winograd(weights)

    def _packed_layout(
        self, to: Lowering, src: str, weights: Tensor, is_planar: bool
    ) -> MemoryDesc:
        """Queries the packed layout with one output pixel, since it depends only on the weights."""
        outputs, inputs, *kernel = dims.static(weights.shape)
        ones, zeros = [1] * len(kernel), [0] * len(kernel)
        describe = MemoryDesc.strided if is_planar else MemoryDesc.named
        primitive = operations.convolution(
            to.engine,
            src=describe(src, [1, inputs * self.groups, *kernel]),
            weights=MemoryDesc.named(weights.dtype, dims.static(self.grouped(weights.shape))),
            dst=MemoryDesc.named("f32", [1, outputs, *ones]),
            strides=ones,
            dilations=zeros,
            pads_begin=zeros,
            pads_end=zeros,
        )
        return primitive.argument("weights")


@register
@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Filtered):
    """Each element of x scatters its weights into the result. A bias is optional"""

    weights_format: Literal["XOI", "IOX"] = "XOI"
    output_padding: tuple[Dim, ...] = ()

    arity = (2, 3)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x = self.channels_first(check, inputs[0])
        weights = self.taps_last(check, inputs[1], x.rank)
        is_same, kernel = self.auto_pad.startswith("SAME"), weights.shape[2:]
        op = replace(self, auto_pad="VALID" if is_same else self.auto_pad, weights_format="IOX")
        op = op.explicit(check, x, kernel)
        if is_same:
            overlaps = zip(op.spans(kernel), op.strides, strict=True)
            op = op.padded_by(
                [dims.maximum(span - step, 0) for span, step in overlaps], self.auto_pad
            )
        extras = list(self.output_padding or (0,) * len(kernel))
        check.equal("the length of output_padding", len(extras), len(kernel))
        for axis, (extra, step) in enumerate(zip(extras, op.strides, strict=True)):
            check.at_least("output_padding", extra, 0)
            # The library's output padding must be less than a stride. For each whole stride, append
            # a zero to x.
            if isinstance(extra, int) and extra >= step:
                x = apply(Pad(2 + axis, 0, extra // step), x, constant(0, "f32"))
                extras[axis] = extra % step
        return self.apply_canonical(
            replace(op, output_padding=tuple(extras)), x, weights, *inputs[2:]
        )

    def _transposed_sizes(self, sizes: Shape, kernel: Shape) -> Shape:
        axes = zip(
            sizes, self.strides, self.spans(kernel), self.pads_begin, self._ends(), strict=True
        )
        return tuple(
            (size - 1) * step + span - begin - end for size, step, span, begin, end in axes
        )

    def _ends(self) -> Shape:
        return tuple(
            end - extra for end, extra in zip(self.pads_end, self.output_padding, strict=True)
        )

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, weights = inputs[:2]
        channels, per_group, *kernel = self.check_filters(check, weights)
        check.equal(f"the channels of {x} for weights {weights}", x.shape[1], channels)
        for size in x.shape[2:]:
            check.at_least(f"a size of {x}", size, 1)
        shape = (
            x.shape[0],
            per_group * self.groups,
            *self._transposed_sizes(x.shape[2:], tuple(kernel)),
        )
        return _with_bias(check, TensorType("f32", shape), *inputs)

    def post_op_axis(self, result: Tensor) -> int:
        return 1

    def lower(self, to: Lowering, result: Tensor) -> View:
        x, given, *bias = result.inputs
        shape = self.grouped(given.shape)
        order = list(range(len(shape)))
        order.insert(self.groups > 1, order.pop(1 + (self.groups > 1)))
        if given.is_constant:
            outputs_first = transpose(reshape(given, shape), order)
            weights = to.packed(outputs_first, self._packed_layout(to, outputs_first))
        else:
            weights = to.reshaped(given, shape).transposed(order)
        return to.call(
            result,
            operations.deconvolution,
            flops=2 * x.size * dims.product(given.shape[1:]),
            weights=weights,
            bias=to.dense(bias[0]) if bias else None,
            **self.native_arguments(to, result) | {"pads_end": self._ends()},
        )

    def _packed_layout(self, to: Lowering, weights: Tensor) -> MemoryDesc:
        """Queries the packed layout with one input pixel, since it depends only on the weights."""
        rank = len(self.strides)
        outputs, inputs, *kernel = dims.static(weights.shape[-rank - 2 :])
        spans, zeros = dims.static(self.spans(tuple(kernel))), (0,) * rank
        primitive = operations.deconvolution(
            to.engine,
            src=MemoryDesc.named("f32", [1, inputs * self.groups, *[1] * rank]),
            weights=MemoryDesc.named("f32", dims.static(weights.shape)),
            dst=MemoryDesc.named("f32", [1, outputs * self.groups, *spans]),
            **replace(self, pads_begin=zeros, pads_end=zeros).native_window(),
        )
        return primitive.argument("weights")
