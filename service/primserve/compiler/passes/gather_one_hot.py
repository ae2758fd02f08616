"""Turns the product of a one-hot encoding and a matrix into a lookup of the matrix's rows."""

from collections import Counter

import numpy as np

from primserve.compiler.passes.patterns import Pattern, matches
from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Add, Equal, Less, Minimum, Select
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather, Pad, Range
from primserve.graph.ops.layout import StaticReshape, reshape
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


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    if not isinstance(tensor.op, MatMul):
        return None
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


def gather_one_hot(graph: Graph) -> None:
    graph.rewrite(_rule)
