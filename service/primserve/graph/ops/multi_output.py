"""Ops whose primitive has more than one output."""

from collections.abc import Sequence
from dataclasses import dataclass

from primserve.graph.checks import Checks
from primserve.graph.host_types import is_plain
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType
from primserve.graph.tensor import Tensor, check_shape
from primserve.graph.view import View


class MultiOutputOp(Op):
    """Each output is a separate `Result` tensor, so passes need not know about the others."""

    def expand(self, check: Checks, *inputs: Tensor) -> tuple[Tensor, ...]:
        types = self.infer_all(check, *inputs)
        for dtype, shape in types:
            check_shape(check, shape if is_plain(dtype) else ())
        return tuple(Tensor(Result(self, i), inputs, *each) for i, each in enumerate(types))

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        raise NotImplementedError

    def lower_all(self, to: Lowering, source: Tensor, *results: TensorType) -> Sequence[View]:
        """Emits the primitive once, and returns a view of each output. `source` is any of them."""
        raise NotImplementedError

    def follow_result(self, index: int, result: Tensor, axis: int) -> InputAxes | None:
        return None


@dataclass(frozen=True)
class Result(Op):
    base: MultiOutputOp
    index: int

    arity = (0, 4096)
    takes_strings = True  # if its op does

    def __str__(self) -> str:
        return str(self.base)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return self.base.infer_all(check, *inputs)[self.index]

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return self.base.follow_result(self.index, result, axis)

    def lower(self, to: Lowering, result: Tensor) -> View:
        key = self.base, result.inputs
        if key not in to.siblings:
            types = self.base.infer_all(Checks(), *result.inputs)
            to.siblings[key] = self.base.lower_all(to, result, *types)
        return to.siblings[key][self.index]
