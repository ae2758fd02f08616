"""Random numbers, which are new in every run."""

import secrets
from dataclasses import dataclass

import numpy as np

from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import Op, TensorType, register
from primserve.graph.tensor import Tensor
from primserve.graph.view import Buffer, View
from primserve.native import COMPUTED_FLOATS, MemoryDesc, operations


@register
@dataclass(frozen=True, eq=False)
class RandomUniform(Op):
    """f32 or f64 values in [0, 1), new in every run

    They are the stream of SplitMix64, which starts from the seed, if any, when the model loads.
    """

    shape: tuple[Dim, ...]
    dtype: str = "f32"
    seed: int | None = None

    arity = (0, 0)

    # Two of these give different values, so no pass may take them for the same op.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check.that(self.dtype in COMPUTED_FLOATS, f"expected f32 or f64, got {self.dtype}")
        return TensorType(self.dtype, self.shape)

    def lower(self, to: Lowering, result: Tensor) -> View:
        # The state lies among the weights, so that the plans of all shapes continue one stream.
        start = np.array(
            [secrets.randbits(64) if self.seed is None else self.seed % 2**64], np.uint64
        )
        buffer = Buffer("constant", start.nbytes, lambda: start, desc=MemoryDesc.of(start))
        state = View(buffer, "u64", (1,), (0,))
        return to.call(result, operations.random, src=state, dst=to.empty(result))
