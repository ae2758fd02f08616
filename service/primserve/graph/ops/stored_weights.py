"""Weights that stay in memory in the form that their file gives them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from primserve.errors import UnsupportedError
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import Op, TensorType, register
from primserve.graph.ops.cast import widened
from primserve.graph.ops.indexing import Gather
from primserve.graph.ops.layout import StaticTranspose, transpose
from primserve.graph.ops.matmul import MatMul, packed_layout
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View
from primserve.native import MemoryDesc, operations


@dataclass(frozen=True)
class StoredWeights(Op):
    """An op that gives f32 weights, and that a matmul or a gather need not run.

    Each of its inputs has the result's leading axes, so rows can be joined before it.
    """

    def matmul(self, stored: Tensor) -> tuple[Op, Tensor]:
        """For a result [N, K] of constants: the op that multiplies by it, and that op's weights."""
        raise NotImplementedError

    def padded(self, x: Tensor, stored: Tensor) -> Tensor:
        """The other operand of `matmul`, with zeros wherever its blocks go beyond the weights."""
        return x

    def gathered(
        self, table: Tensor, gather: Gather, indices: Tensor, weights: Callable[[], Tensor]
    ) -> Tensor | None:
        """A gather across a leading axis of the result, that dequantises only what it picks.

        For a matrix of constants, `weights` gives those of `matmul`, which a gather may share.
        """
        raise NotImplementedError

    def check_constant(self, tensor: Tensor) -> None:
        if not tensor.is_constant:
            raise UnsupportedError(f"{self} takes a constant, which {tensor.name!r} is not")


def stored_weights(weights: Tensor) -> Tensor | None:
    """The StoredWeights behind a matmul's weights, if it is constant and its rows run along K."""
    if weights.op != StaticTranspose((1, 0)):
        return None
    (source,) = weights.inputs
    is_stored = all(each.is_constant for each in source.inputs)
    return source if isinstance(source.op, StoredWeights) and is_stored else None


@dataclass(frozen=True)
class Embedding(Op):
    """Of (indices, weights): columns of a matmul's packed weights. Only the compiler makes it."""

    arity = (2, 2)

    def __str__(self) -> str:
        return "Gather"

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        indices, weights = inputs
        return TensorType("f32", (*indices.shape, weights.shape[0]))

    def layout(self, to: Lowering, weights: Tensor) -> MemoryDesc:
        """That of the matmul, so that the two share one copy."""
        return packed_layout(to, "f32", weights.dtype, dims.static(weights.shape))

    def lower(self, to: Lowering, result: Tensor) -> View:
        indices, weights = result.inputs
        dst = to.empty(TensorType("f32", (indices.size, result.shape[-1])))
        to.call(
            result,
            operations.embedding,
            src=to.reshaped(indices, (indices.size,)),
            weights=to.packed(weights, self.layout(to, weights)),
            dst=dst,
            **vars(self),
        )
        return replace(to.empty(result), buffer=dst.buffer)


@register
class WidenWeights(StoredWeights):
    """A constant of bf16, f16 or f32, as f32

    A matmul by its transpose, and a gather of its rows, share one copy in the constant's own type.
    """

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        (x,) = inputs
        self.check_constant(x)
        check_dtype(x.dtype if x.dtype in ("bf16", "f16") else "f32", x)
        return TensorType("f32", x.shape)

    def matmul(self, stored: Tensor) -> tuple[Op, Tensor]:
        return MatMul(), transpose(stored.inputs[0], (1, 0))

    def gathered(
        self, table: Tensor, gather: Gather, indices: Tensor, weights: Callable[[], Tensor]
    ) -> Tensor:
        if table.rank == 2:
            return apply(Embedding(), indices, weights())
        return widened(apply(gather, table.inputs[0], indices))

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.view(widened(result.inputs[0]))
