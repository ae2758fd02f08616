"""Builds attention for every operator that has it, in the form that the compiler fuses.

Queries, keys and values are [batch, heads, tokens, size]. A mask or a bias broadcasts to the
scores, which are [batch, heads, queries, keys].
"""

import math
from functools import partial, reduce
from typing import NamedTuple

from primserve.formats.onnx.maths import Value, add, as_tensor, divide, less, multiply, where
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.ops.binary import GreaterEqual, Minimum
from primserve.graph.ops.eltwise import Sqrt, Tanh
from primserve.graph.ops.indexing import Range, Slice
from primserve.graph.ops.layout import Broadcast, Concat, move_axis, reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.softmax import SoftMax
from primserve.graph.tensor import Tensor, apply


def split_heads(check: Checks, x: Tensor, heads: Dim) -> Tensor:
    """Of x [batch, tokens, heads * size]."""
    check.that(x.rank == 3, f"expected a batch, tokens and channels, got {x}")
    check.at_least("the number of heads", heads, 1)
    return move_axis(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, size = x.shape
    return reshape(move_axis(x, 1, 2), (batch, tokens, heads * size))


def split_last(x: Tensor, *sizes: Dim) -> list[Tensor]:
    """Cuts the last axis into parts, as of queries, keys and values that lie side by side."""
    return [apply(Slice(-1, sum(sizes[:i]), sum(sizes[: i + 1])), x) for i in range(len(sizes))]


def after_past(past: Tensor | None, new: Tensor) -> Tensor:
    return apply(Concat(2), past, new) if past else new


def per_sequence(x: Tensor, batch: Dim) -> Tensor:
    """One value for each sequence, shaped to broadcast to the scores."""
    return reshape(x, (batch, 1, 1, 1))


def key_positions(count: Dim) -> Tensor:
    return reshape(apply(Range(count)), (1, 1, 1, count))


def query_positions(count: Dim, first: Value) -> Tensor:
    """Where the queries lie among the keys. `first` is a size, or is `per_sequence`."""
    return add(reshape(apply(Range(count)), (1, 1, count, 1)), as_tensor(first, "s64"))


def at_least(a: Tensor, b: Tensor) -> Tensor:
    return apply(GreaterEqual(), a, b)


def window(queries: Tensor, keys: Dim, left: int, right: int) -> list[Tensor]:
    """The masks that keep keys up to so far from each query's position. Negative is unbounded."""
    masks = [at_least(key_positions(keys), add(queries, -left))] if left >= 0 else []
    return masks + ([less(key_positions(keys), add(queries, right + 1))] if right >= 0 else [])


def as_bias(masks: list[Tensor], filler: float = -math.inf) -> Tensor | None:
    """0 where all of the boolean masks are set, and `filler` elsewhere."""
    return where(reduce(partial(apply, Minimum()), masks), 0.0, filler) if masks else None


class Attended(NamedTuple):
    """The result, and the scores at each step."""

    result: Tensor
    scaled: Tensor
    capped: Tensor
    biased: Tensor
    weights: Tensor


def _for_each_query_head(check: Checks, x: Tensor, queries: Tensor) -> Tensor:
    """Repeats each head of the keys or values for its group of query heads."""
    check.that(x.rank == 4, f"expected a batch, heads, tokens and channels, got {x}")
    (batch, heads, *_), (_, own, *rest) = queries.shape, x.shape
    check.at_least("the number of key and value heads", own, 1)
    check.equal("the batch of the keys and values", x.shape[0], batch)
    if own == heads:
        return reshape(x, (batch, own, *rest))
    check.equal(f"query heads in whole groups for {own} key heads", heads, heads // own * own)
    groups = apply(Broadcast((batch, own, heads // own, *rest)), reshape(x, (batch, own, 1, *rest)))
    return reshape(groups, (batch, heads, *rest))


def attend(
    check: Checks,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *biases: Tensor | None,
    scale: float | None = None,
    softcap: float = 0,
    sink: Tensor | None = None,
) -> Attended:
    """`scale` defaults to 1 / sqrt(size). A `sink` is one more score, of a key without a value."""
    check.that(queries.rank == 4, f"expected a batch, heads, tokens and channels, got {queries}")
    keys, values = (_for_each_query_head(check, each, queries) for each in (keys, values))
    products, size = apply(MatMul(transpose_b=True), queries, keys), queries.shape[3]
    if scale is None and isinstance(size, dims.Expr):
        scaled = divide(products, apply(Sqrt(), as_tensor(size, "f32")))
    else:
        scaled = multiply(products, max(dims.estimate(size), 1) ** -0.5 if scale is None else scale)
    capped = multiply(apply(Tanh(), divide(scaled, softcap)), softcap) if softcap > 0 else scaled
    biased = capped
    for bias in filter(None, biases):
        check.stretches(bias.shape, scaled.shape)
        biased = add(biased, bias)
    biased = reshape(biased, scaled.shape)
    if sink:
        scores = apply(Concat(3), biased, apply(Broadcast((*biased.shape[:3], 1)), sink))
        weights = apply(Slice(3, 0, biased.shape[3]), apply(SoftMax(3), scores))
    else:
        weights = apply(SoftMax(3), biased)
    return Attended(apply(MatMul(), weights, values), scaled, capped, biased, weights)
