"""The base class of ops that work along one axis, independently for each index of the others."""

from dataclasses import dataclass, replace

from primserve.graph.checks import Checks
from primserve.graph.op import InputAxes, Op
from primserve.graph.tensor import Tensor, apply


@dataclass(frozen=True)
class AlongAxis(Op):
    """The inputs have the rank of the result. The canonical form counts its axis from the front."""

    axis: int

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        axis = check.axis(self.axis, inputs[0].rank)
        return None if axis == self.axis else apply(replace(self, axis=axis), *inputs)

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return None if axis == self.axis else [axis] * len(result.inputs)
