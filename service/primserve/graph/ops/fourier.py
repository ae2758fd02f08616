"""The discrete Fourier transform."""

from dataclasses import dataclass

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.tensor import Tensor, check_float
from primserve.graph.view import View
from primserve.native import operations


@register
@dataclass(frozen=True)
class FFT(Op):
    """The Fourier transform of rows of N complex numbers, [..., N, 2]. The inverse divides by N"""

    inverse: bool = False

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        (x,) = inputs
        check_float(x)
        check.that(x.rank >= 2, f"expected rows of complex numbers, got {x}")
        check.equal(f"the last size of {x}", x.shape[-1], 2)
        return TensorType(x.dtype, x.shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return [axis] if axis < result.rank - 2 else None

    def lower(self, to: Lowering, result: Tensor) -> View:
        src, dst = to.dense(result.inputs[0]), to.empty(result)
        rows = (dims.product(result.shape[:-2]), *result.shape[-2:])
        views = {"src": src.reshaped(rows), "dst": dst.reshaped(rows)}
        to.call(result, operations.fft, inverse=self.inverse, **views)
        return dst
