"""The base of convolutions and poolings. Their canonical forms are NCX, with no defaults left."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim, Shape
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType
from primserve.graph.ops.layout import DataFormat, channels_first, in_format
from primserve.graph.tensor import Tensor, apply
from primserve.graph.view import View, channels_last


@dataclass(frozen=True, kw_only=True)
class Window(Op):
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads_begin: tuple[Dim, ...] = ()
    pads_end: tuple[Dim, ...] = ()
    auto_pad: Literal["None", "VALID", "SAME_UPPER", "SAME_LOWER"] = "None"
    data_format: DataFormat = "NXC"

    def channels_first(self, check: Checks, x: Tensor) -> Tensor:
        return channels_first(check, x, self.data_format)

    def stated_shape(self, check: Checks, given: Sequence[Tensor]) -> Shape:
        """The result's shape: from the input that holds it, if there is one, or the attribute."""
        shape: Shape = given[0].int_values if given else getattr(self, self.shape_attribute)
        check.that(3 <= len(shape) <= 5, f"expected 3 to 5 sizes in {self.shape_attribute}")
        return shape

    def stated_input(self, check: Checks, given: Sequence[Tensor]) -> TensorType:
        """For a gradient: the input of the forward op, channels first."""
        n, *rest = shape = self.stated_shape(check, given)
        return TensorType("f32", shape if self.data_format == "NCX" else (n, rest[-1], *rest[:-1]))

    def apply_canonical(self, op: "Window", *inputs: Tensor) -> Tensor | None:
        return None if op == self else in_format(apply(op, *inputs), self.data_format)

    def explicit(self, check: Checks, x: Tensor | TensorType, kernel: Shape) -> Self:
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
            dims.maximum((dims.ceil_divide(size, stride) - 1) * stride + span - size, 0)
            for size, stride, span in zip(x.shape[2:], op.strides, op.spans(kernel), strict=True)
        ]
        return op.padded_by(totals, self.auto_pad)

    def padded_by(self, totals: Sequence[Dim], auto_pad: str) -> Self:
        small, large = tuple(t // 2 for t in totals), tuple(t - t // 2 for t in totals)
        begin, end = (small, large) if auto_pad == "SAME_UPPER" else (large, small)
        return replace(self, pads_begin=begin, pads_end=end)

    def geometry(self) -> dict[str, Any]:
        """The attributes to make another op with the same window."""
        return {each.name: getattr(self, each.name) for each in fields(Window)}

    def spans(self, kernel: Shape) -> list[Dim]:
        return [
            (size - 1) * spacing + 1 for size, spacing in zip(kernel, self.dilations, strict=True)
        ]

    def slack(self, x: Tensor | TensorType, kernel: Shape) -> list[Dim]:
        """How far the window can move along each axis."""
        axes = zip(x.shape[2:], self.pads_begin, self.pads_end, self.spans(kernel), strict=True)
        return [size + begin + end - span for size, begin, end, span in axes]

    def output_sizes(self, check: Checks, x: Tensor | TensorType, kernel: Shape) -> Shape:
        slack = self.slack(x, kernel)
        for room, span in zip(slack, self.spans(kernel), strict=True):
            check.at_least(f"the padded size of {x} under the window", room + span, span)
        return tuple(room // stride + 1 for room, stride in zip(slack, self.strides, strict=True))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return [0, *[None] * (len(result.inputs) - 1)] if axis == 0 else None

    def is_chainable(self, kernel: Shape) -> bool:
        """Whether each block of output rows probably reads some input. The library verifies it."""
        pads = (self.pads_begin[0], self.pads_end[0])
        return len(kernel) == 2 and max(map(dims.estimate, pads)) < dims.estimate(
            self.spans(kernel)[0]
        )

    def native_window(self) -> dict[str, Any]:
        return {
            "strides": self.strides,
            "dilations": tuple(spacing - 1 for spacing in self.dilations),
            "pads_begin": self.pads_begin,
            "pads_end": self.pads_end,
        }

    def native_arguments(
        self, to: Lowering, result: Tensor, src: View | None = None
    ) -> dict[str, Any]:
        """For a forward primitive. Unless it is given, `src` gets contiguous channels."""
        dst = to.empty(result, channels_last(result.rank))
        src = src or image(to, result.inputs[0])
        return {"src": src, "dst": dst, "allows_gaps": True, **self.native_window()}


def image(to: Lowering, tensor: Tensor) -> View:
    """Returns a view with contiguous channels, as the convolution and pooling kernels need."""
    return to.contiguous(tensor, 1, channels_last(tensor.rank))
