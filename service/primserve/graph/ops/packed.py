"""Attention over sequences that lie end to end, with no padding."""

from dataclasses import dataclass

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import Op, TensorType, register
from primserve.graph.tensor import Tensor, check_dtype
from primserve.graph.view import View
from primserve.native import operations


def heads_first(view: View) -> View:
    return view.transposed((1, 0, 2)).with_rank(4)


def attention_type(check: Checks, queries: Tensor, keys: Tensor, values: Tensor) -> TensorType:
    """Checks that three tensors [tokens, heads, size] suit each other, and gives the result's."""
    heads, groups = dims.static((queries.shape[1], keys.shape[1]))
    check.that(groups and heads % groups == 0, f"{groups} key heads do not divide {heads}")
    tokens = queries.shape[0]
    check.same_shape(keys, TensorType("f32", (tokens, groups, queries.shape[2])))
    check.same_shape(values, TensorType("f32", (tokens, groups, values.shape[2])))
    return TensorType("f32", (tokens, heads, values.shape[2]))


@register
@dataclass(frozen=True)
class PackedAttention(Op):
    """Of queries, keys and values [tokens, heads, size], and s32 lengths: attention by sequence

    Tokens left over after the lengths are one more sequence. Keys and values may have fewer heads,
    which neighbouring query heads share. A query sees window_left keys before its own and
    window_right after it, where -1 means all. An optional bias [heads, 2 R + 1] adds entry R + d to
    the score of a key that lies d after the query, or the nearest entry.
    """

    scale: float
    window_left: int = -1
    window_right: int = -1

    arity = (4, 5)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        queries, keys, values, lengths, *bias = inputs
        check_dtype("f32", queries, keys, values, *bias)
        check_dtype("s32", lengths)
        ranks = [each.rank for each in inputs]
        check.that(ranks == [3, 3, 3, 1, 2][: len(ranks)], f"unsuitable ranks in {list(inputs)}")
        result = attention_type(check, queries, keys, values)
        heads = result.shape[1]
        for each in bias:
            rows, entries = dims.static(each.shape)
            check.that(rows == heads and entries % 2, f"expected [{heads}, 2 R + 1], got {each}")
        for side in (self.window_left, self.window_right):
            check.that(-1 <= side < 2**31, f"a window cannot have a side of {side}")
        return result

    def lower(self, to: Lowering, result: Tensor) -> View:
        queries, keys, values, lengths, *bias = result.inputs
        # The lengths are data, so the operations are counted as if they were all equal.
        seen = result.shape[0] // dims.maximum(lengths.shape[0], 1)
        if min(self.window_left, self.window_right) >= 0:
            seen = dims.minimum(seen, self.window_left + 1 + self.window_right)
        dst = to.empty(result)
        to.call(
            result,
            operations.attention,
            flops=2 * seen * (queries.size + result.size),
            scale=self.scale,
            softmax="softmax_accurate",
            window=(self.window_left, self.window_right),
            queries=heads_first(to.contiguous(queries, 2)),
            keys=heads_first(to.contiguous(keys, 2)),
            values=heads_first(to.contiguous(values, 2)),
            lengths=to.dense(lengths),
            bias=heads_first(to.dense(bias[0]).with_rank(3)) if bias else None,
            dst=heads_first(dst),
        )
        return dst
