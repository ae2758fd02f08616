"""The converter for Det: Gaussian elimination with partial pivoting, a column at a time."""

from primserve.formats.onnx.control import counted_loop
from primserve.formats.onnx.maths import divide, equal, less, multiply, subtract, where
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.scope import Scope, Value
from primserve.graph.ops.eltwise import Abs
from primserve.graph.ops.indexing import Gather, positions
from primserve.graph.ops.layout import Broadcast, reshape
from primserve.graph.ops.reduction import ReduceSum, TopK
from primserve.graph.tensor import Tensor, apply, apply_all, constant


def _eliminate(step: Tensor, matrix: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix keeps its shape. Its rows up to `step` are never read again."""
    rows = positions(matrix, -2)
    magnitudes = apply(Abs(), apply(Gather(-1), matrix, step))
    _, best = apply_all(TopK(1, -2), where(less(rows, step), -1, magnitudes))
    is_best = equal(rows, best)
    pivot_row = apply(ReduceSum((-2,), keep_dims=True), where(is_best, matrix, 0))
    matrix = where(is_best, apply(Gather(-2), matrix, step), matrix)
    pivot = apply(Gather(-1), pivot_row, step)
    factors = divide(apply(Gather(-1), matrix, step), where(equal(pivot, 0), 1, pivot))
    signed = where(equal(best, step), pivot, multiply(pivot, -1))
    return subtract(matrix, multiply(factors, pivot_row)), multiply(product, signed)


@converts("Det")
def _determinant(node: Node) -> Tensor:
    *batch, rows, columns = node.ranked(0, 2).shape
    node.check.equal(f"the number of columns in {node[0]}", columns, rows)
    matrix = reshape(node[0], (*batch, rows, rows))
    one = apply(Broadcast((*batch, 1, 1)), constant(1, matrix.dtype))

    def iteration(scope: Scope, given: list[Value]) -> list[Value]:
        step, _, *states = (each.tensor for each in given)
        results = _eliminate(reshape(step, [1]), *states)
        return [given[1], *(Value(each, each.dtype, scope) for each in results)]

    states = [Value(each, each.dtype, node.scope) for each in (matrix, one)]
    return reshape(counted_loop(node, rows, states, iteration)[1].tensor, batch)
