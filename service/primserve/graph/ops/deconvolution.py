"""Transposed convolution, as a plain one that computes every phase of the stride at once."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.op import register
from primserve.graph.ops.binary import Add
from primserve.graph.ops.indexing import Gather, Pad, Range, Slice
from primserve.graph.ops.layout import along_channels, move_axis, reshape, transpose, with_extent
from primserve.graph.ops.window import Convolution, Window
from primserve.graph.tensor import Tensor, apply, constant


def _zero_padded(x: Tensor, axis: int, end: dims.Dim) -> Tensor:
    return apply(Pad(axis, 0, end), x, constant(0, "f32"))


def _by_phase(weights: Tensor, axis: int, stride: int, dilation: int) -> Tensor:
    """Splits an axis of taps into (taps of one phase, last first) and (phases)."""
    shape, (taps,) = weights.shape, dims.static([weights.shape[axis]])
    apart = _zero_padded(
        reshape(weights, (*shape[: axis + 1], 1, *shape[axis + 1 :])), axis + 1, dilation - 1
    )
    span = (taps - 1) * dilation + 1
    dense = apply(Slice(axis, 0, span), reshape(apart, with_extent(shape, axis, taps * dilation)))
    count = -(-span // stride)
    whole = _zero_padded(dense, axis, count * stride - span)
    phased = reshape(whole, (*shape[:axis], count, stride, *shape[axis + 1 :]))
    return apply(Gather(axis), phased, apply(Range(-1, count - 1, -1)))


@register
@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Window):
    """Each element of x scatters its weights into the result. A bias is optional"""

    groups: int = 1
    weights_format: Literal["XOI", "IOX"] = "XOI"
    output_padding: tuple[int, ...] = ()

    arity = (2, 3)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        x, weights, *bias = inputs
        x, rank = self.channels_first(check, x), x.rank - 2
        check.equal(f"the rank of weights {weights.name!r}", weights.rank, x.rank)
        check.at_least("groups", self.groups, 1)
        if self.weights_format == "XOI":
            weights = transpose(weights, [-1, -2, *range(rank)])
        is_same = self.auto_pad.startswith("SAME")
        op = replace(self, auto_pad="VALID" if is_same else self.auto_pad).written_out(
            check, x, weights.shape[2:]
        )
        extras = self.output_padding or (0,) * rank
        check.that(len(extras) == rank and min(extras) >= 0, "output_padding is not valid")

        y = op._uncropped(x, weights)
        for i, span in enumerate(op.spans(weights.shape[2:])):
            begin, end = op.pads_begin[i], op.pads_end[i]
            if is_same:
                total = dims.maximum(span - op.strides[i], 0)
                begin = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
                end = total - begin
            stop = (x.shape[2 + i] - 1) * op.strides[i] + span - end + extras[i]
            y = _zero_padded(y, 2 + i, dims.maximum(stop - y.shape[2 + i], 0))
            y = apply(Slice(2 + i, begin, stop), y)
        for each in bias:
            y = apply(Add(), y, along_channels(check, each, y, "NCX"))
        return y if self.data_format == "NCX" else move_axis(y, 1, -1)

    def _uncropped(self, x: Tensor, weights: Tensor) -> Tensor:
        (channels, outputs), groups, rank = weights.shape[:2], self.groups, x.rank - 2
        weights = reshape(weights, (groups, channels // groups, *weights.shape[1:]))
        for i in reversed(range(rank)):
            weights = _by_phase(weights, 3 + i, self.strides[i], self.dilations[i])
        # [group, input, output, (tap, phase)...] -> [group, phases..., output, input, taps...]
        weights = transpose(
            weights, [0, *range(4, weights.rank, 2), 2, 1, *range(3, weights.rank, 2)]
        )
        filters = reshape(weights, (-1, *weights.shape[-rank - 1 :]))
        reach = tuple(taps - 1 for taps in filters.shape[2:])
        op = Convolution(
            pads_begin=reach, pads_end=reach, groups=groups, data_format="NCX", weights_format="OIX"
        )
        y = apply(op, x, filters)
        batch, _, *extents = y.shape
        # Channels go last, since that is where the next convolution wants them.
        y = reshape(y, (batch, groups, *self.strides, outputs, *extents))
        interleaved = chain.from_iterable((3 + rank + i, 2 + i) for i in range(rank))
        y = transpose(y, [0, *interleaved, 1, 2 + rank])
        enlarged = (extent * stride for extent, stride in zip(extents, self.strides, strict=True))
        return move_axis(reshape(y, (batch, *enlarged, groups * outputs)), -1, 1)
