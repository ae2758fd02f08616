"""Softmax and its logarithm."""

from dataclasses import dataclass
from typing import Literal

from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import TensorType, register
from primserve.graph.ops.along_axis import AlongAxis
from primserve.graph.ops.binary import Subtract
from primserve.graph.ops.reduction import ReduceMax
from primserve.graph.tensor import Tensor, apply, check_float
from primserve.graph.view import View
from primserve.native import operations


class _Softmax(AlongAxis):
    def algorithm(self) -> str:
        raise NotImplementedError

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType(check_float(*inputs), inputs[0].shape)

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.call_alike(result, operations.softmax, algorithm=self.algorithm(), axis=self.axis)


@register
@dataclass(frozen=True)
class SoftMax(_Softmax):
    """e^x over its sum along an axis. With inf_as_zero, a row that would be NaN gives zeros

    An optional second output is the logarithm of that sum.
    """

    axis: int = 1
    mode: Literal["none", "inf_as_zero"] = "none"

    def algorithm(self) -> str:
        return "softmax_accurate" if self.mode == "none" else "softmax_nan_as_zero"

    def optional_results(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        largest = ReduceMax((self.axis,), keep_dims=True)
        logarithms = apply(LogSoftmax(self.axis), *inputs)
        return (apply(Subtract(), apply(largest, *inputs), apply(largest, logarithms)),)


@register
@dataclass(frozen=True)
class LogSoftmax(_Softmax):
    """The logarithm of the softmax"""

    axis: int = -1

    def algorithm(self) -> str:
        return "softmax_log"
