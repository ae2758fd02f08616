"""Convolution and pooling. Their canonical forms are NCX and OIX, with every list written out."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim, Shape
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.indexing import Pad
from primserve.graph.ops.layout import DataFormat, move_axis, transpose, with_extent
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View, channels_last
from primserve.native import MemoryDesc, operations


@dataclass(frozen=True, kw_only=True)
class Window(Op):
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads_begin: tuple[Dim, ...] = ()
    pads_end: tuple[Dim, ...] = ()
    auto_pad: Literal["None", "VALID", "SAME_UPPER", "SAME_LOWER"] = "None"
    data_format: DataFormat = "NXC"

    def channels_first(self, check: Checks, x: Tensor) -> Tensor:
        check.that(3 <= x.rank <= 5, f"expected a batch, channels and 1 to 3 more axes, got {x}")
        return x if self.data_format == "NCX" else move_axis(x, -1, 1)

    def apply_canonical(self, op: "Window", *inputs: Tensor) -> Tensor | None:
        if op == self:
            return None
        y = apply(op, *inputs)
        return y if self.data_format == "NCX" else move_axis(y, 1, -1)

    def written_out(self, check: Checks, x: Tensor, kernel: Shape) -> Self:
        """The same window over NCX, without defaults or automatic padding."""
        rank = x.rank - 2
        pads = (self.pads_begin, self.pads_end) if self.auto_pad == "None" else ((), ())
        op = replace(
            self,
            strides=self.strides or (1,) * rank,
            dilations=self.dilations or (1,) * rank,
            pads_begin=pads[0] or (0,) * rank,
            pads_end=pads[1] or (0,) * rank,
            auto_pad="None",
            data_format="NCX",
        )
        positive = {"kernel": kernel, "strides": op.strides, "dilations": op.dilations}
        for name, values in {
            **positive,
            "pads_begin": op.pads_begin,
            "pads_end": op.pads_end,
        }.items():
            check.equal(f"the length of {name}", len(values), rank)
            for value in values:
                check.at_least(name, value, int(name in positive))
                check.that(isinstance(value, dims.Expr) or value < 2**30, f"{name} is too large")
        if not self.auto_pad.startswith("SAME"):
            return op
        totals = [
            dims.maximum((dims.ceil_divide(extent, stride) - 1) * stride + span - extent, 0)
            for extent, stride, span in zip(x.shape[2:], op.strides, op.spans(kernel), strict=True)
        ]
        small, large = tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
        begin, end = (small, large) if self.auto_pad == "SAME_UPPER" else (large, small)
        return replace(op, pads_begin=begin, pads_end=end)

    def spans(self, kernel: Shape) -> list[Dim]:
        return [
            (extent - 1) * spacing + 1
            for extent, spacing in zip(kernel, self.dilations, strict=True)
        ]

    def slack(self, x: Tensor, kernel: Shape) -> list[Dim]:
        """How far the window can move along each axis."""
        axes = zip(x.shape[2:], self.pads_begin, self.pads_end, self.spans(kernel), strict=True)
        return [extent + begin + end - span for extent, begin, end, span in axes]

    def output_extents(self, check: Checks, x: Tensor, kernel: Shape) -> Shape:
        slack = self.slack(x, kernel)
        for room, span in zip(slack, self.spans(kernel), strict=True):
            check.at_least(f"the padded extent of {x} under the window", room + span, span)
        return tuple(room // stride + 1 for room, stride in zip(slack, self.strides, strict=True))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return [0, *[None] * (len(result.inputs) - 1)] if axis == 0 else None

    def suits_bands(self, kernel: Shape) -> bool:
        """Each band of an image must reach some of its input."""
        pads = (self.pads_begin[0], self.pads_end[0])
        return len(kernel) == 2 and max(map(dims.estimate, pads)) < dims.estimate(
            self.spans(kernel)[0]
        )

    def native_arguments(self, to: Lowering, result: Tensor) -> dict[str, Any]:
        order = channels_last(result.rank)
        return {
            "src": to.contiguous(result.inputs[0], 1, order),
            "dst": to.empty(result, order),
            "strides": self.strides,
            "dilations": tuple(spacing - 1 for spacing in self.dilations),
            "pads_begin": self.pads_begin,
            "pads_end": self.pads_end,
        }


@register
@dataclass(frozen=True, kw_only=True)
class Convolution(Window):
    """x convolved with weights, without flipping them, plus an optional bias"""

    groups: int = 1
    weights_format: Literal["XIO", "OIX"] = "XIO"

    arity = (2, 3)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x, weights, *bias = inputs
        x = self.channels_first(check, x)
        check.equal(f"the rank of weights {weights.name!r}", weights.rank, x.rank)
        if self.weights_format == "XIO":
            weights = transpose(weights, [-1, -2, *range(x.rank - 2)])
        op = replace(self.written_out(check, x, weights.shape[2:]), weights_format="OIX")
        if isinstance(pad := x.op, Pad) and pad.axis >= 2 and x.inputs[1].scalar == 0:
            # Zeros around the input are the convolution's own padding.
            at = pad.axis - 2
            begin = with_extent(op.pads_begin, at, op.pads_begin[at] + pad.begin)
            end = with_extent(op.pads_end, at, op.pads_end[at] + pad.end)
            op, x = replace(op, pads_begin=begin, pads_end=end), x.inputs[0]
        return self.apply_canonical(op, x, weights, *bias)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, weights, *bias = inputs
        check_dtype("f32", *inputs)
        outputs, per_group, *kernel = dims.static(weights.shape)
        check.at_least("groups", self.groups, 1)
        check.that(weights.size != 0, f"weights {weights.name!r} are empty")
        check.that(
            outputs % self.groups == 0, f"{self.groups} groups do not divide {outputs} filters"
        )
        what = f"the channels of {x.name!r} for weights {weights.name!r}"
        check.equal(what, x.shape[1], per_group * self.groups)
        for each in bias:
            check.that(
                each.shape == (outputs,), f"expected a bias of shape [{outputs}], got {each}"
            )
        return TensorType(
            "f32", (x.shape[0], outputs, *self.output_extents(check, x, tuple(kernel)))
        )

    def post_op_axis(self, result: Tensor) -> int:
        return 1

    def lower(self, to: Lowering, result: Tensor) -> View:
        _, weights, *bias = result.inputs
        _, channels, *kernel = dims.static(weights.shape)
        may_use_winograd = kernel == [3, 3] and self.strides == (1, 1) and channels > 1
        return to.call(
            result,
            operations.convolution,
            flops=2 * result.size * dims.product(weights.shape[1:]),
            accumulates=max(kernel) <= 3,
            works_in_bands=self.suits_bands(weights.shape[2:]) and not may_use_winograd,
            weights=to.packed(weights, self._packed_layout(to, weights)),
            bias=to.dense(bias[0]) if bias else None,
            **self.native_arguments(to, result),
        )

    def _packed_layout(self, to: Lowering, weights: Tensor) -> MemoryDesc:
        """It depends on the weights alone, so one output pixel will do to ask for it."""
        outputs, inputs, *kernel = dims.static(weights.shape)
        groups = [self.groups] * (self.groups > 1)
        ones, zeros = [1] * len(kernel), [0] * len(kernel)
        primitive = operations.convolution(
            to.engine,
            src=MemoryDesc.named("f32", [1, inputs * self.groups, *kernel]),
            weights=MemoryDesc.named("f32", [*groups, outputs // self.groups, inputs, *kernel]),
            dst=MemoryDesc.named("f32", [1, outputs, *ones]),
            strides=ones,
            dilations=zeros,
            pads_begin=zeros,
            pads_end=zeros,
        )
        return primitive.argument("weights")


@dataclass(frozen=True, kw_only=True)
class Pool(Window):
    kernel: tuple[int, ...]
    rounding_type: Literal["floor", "ceil"] = "floor"

    def algorithm(self) -> str:
        raise NotImplementedError

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        x = self.channels_first(check, inputs[0])
        op = self.written_out(check, x, self.kernel)
        if self.rounding_type == "ceil":
            axes = zip(op.pads_end, op.slack(x, self.kernel), op.strides, strict=True)
            pads = tuple(
                end + dims.ceil_divide(room, step) * step - room for end, room, step in axes
            )
            op = replace(op, pads_end=pads, rounding_type="floor")
        return self.apply_canonical(op, x)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        (x,) = inputs
        check_dtype("f32", x)
        return TensorType("f32", x.shape[:2] + self.output_extents(check, x, self.kernel))

    def lower(self, to: Lowering, result: Tensor) -> View:
        arguments = self.native_arguments(to, result)
        arguments["works_in_bands"] = self.suits_bands(self.kernel)
        return to.call(
            result, operations.pooling, algorithm=self.algorithm(), kernel=self.kernel, **arguments
        )


@register
class MaxPool(Pool):
    """The largest value in each window. Padding never wins"""

    def algorithm(self) -> str:
        return "pooling_max"


@register
@dataclass(frozen=True, kw_only=True)
class AvgPool(Pool):
    """The sum of each window, divided by its real cells (exclude_pad) or by all of them"""

    exclude_pad: bool

    def algorithm(self) -> str:
        return f"pooling_avg_{'exclude' if self.exclude_pad else 'include'}_padding"
