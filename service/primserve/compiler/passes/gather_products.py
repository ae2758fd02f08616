"""Looks up the results of a matmul, where one of its operands only repeats a few rows."""

from collections import Counter

import numpy as np

from primserve.compiler.passes.patterns import Pattern, matches
from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.ops.batch_gather import BatchGather
from primserve.graph.ops.binary import Add, Equal, Less, Minimum, Select
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather, Pad, Range
from primserve.graph.ops.layout import StaticReshape, StaticTranspose, reshape, transpose
from primserve.graph.ops.matmul import MatMul
from primserve.graph.tensor import Tensor, apply, constant

_HOT: Pattern = (Equal, "indices", "classes")
_ENCODINGS: list[Pattern] = [(TypeCast("f32"), _HOT), (Select, _HOT, 1, 0)]


def _counts_last_axis(classes: Tensor) -> bool:
    """Whether it is 0, 1, 2, ... along its last axis, and has no other."""
    if classes.dtype not in ("s32", "s64") or classes.shape[-1:] != (classes.size,):
        return False
    if classes.is_constant:
        return np.array_equal(classes.value.ravel(), np.arange(classes.value.size))
    source = classes.inputs[0] if isinstance(classes.op, StaticReshape) else classes
    return source.op == Range(classes.size)


def _of_one_hot(tensor: Tensor) -> Tensor | None:
    """The product of a one-hot encoding and a matrix is a row of the matrix."""
    x, weights, *bias = tensor.inputs
    if weights.rank != 2 or not all(each.is_constant for each in (weights, *bias)):
        return None
    for found in (found for encoding in _ENCODINGS for found in matches(x, encoding)):
        indices = found["indices"]
        fits = indices.shape == (*x.shape[:-1], 1) and _counts_last_axis(found["classes"])
        # In the product, a zero times an infinity in another row gives NaN.
        if fits and np.isfinite(weights.value).all():
            # An index of no class picks a last row of zeros.
            table = apply(Pad(0, 0, 1), weights, constant(0, "f32"))
            last, zero = (constant(each, indices.dtype) for each in (weights.shape[0], 0))
            rows = apply(Minimum(), indices, last)
            rows = apply(Select(), apply(Less(), indices, zero), last, rows)
            table = apply(Add(), table, *bias) if bias else table
            return apply(Gather(0), table, reshape(rows, x.shape[:-1]))
    return None


def _of_gathered(tensor: Tensor) -> Tensor | None:
    """Attention with relative positions multiplies each query by its own pick of a short table."""
    gathered: Pattern = (StaticTranspose((0, 2, 1)), (Gather(0), "table", "indices"))
    for found in matches(tensor, (MatMul, "x", gathered)):
        x, table, indices = found["x"], found["table"], found["indices"]
        if (x.rank, indices.rank) != (3, 2) or x.shape[0] != indices.shape[0]:
            return None
        if dims.estimate(table.shape[0]) <= dims.estimate(indices.shape[1]):
            return apply(BatchGather(2), apply(MatMul(), x, transpose(table, (1, 0))), indices)
    return None


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    if not isinstance(tensor.op, MatMul):
        return None
    return _of_one_hot(tensor) or _of_gathered(tensor)


def gather_products(graph: Graph) -> None:
    graph.rewrite(_rule)
