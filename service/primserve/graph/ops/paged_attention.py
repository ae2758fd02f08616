"""A decoder's attention, which keeps its keys and values in the pages of a KV cache."""

from dataclasses import dataclass, replace

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import Op, TensorType, register
from primserve.graph.ops.packed import attention_type, heads_first
from primserve.graph.tensor import Tensor, check_dtype
from primserve.graph.view import View
from primserve.native import operations

# PS_PAGE_TOKENS. It is part of the cache's shape, so saved models depend on it.
PAGE_TOKENS = 32


def kv_cache_type(pages: Dim, layers: Dim, kv_heads: Dim, head_size: Dim, dtype: str) -> TensorType:
    """The type of one array for all layers. The inside of a page is in the kernels' own layout."""
    return TensorType(dtype, (pages, layers, kv_heads, 2, PAGE_TOKENS, head_size))


@register
@dataclass(frozen=True)
class PagedAttention(Op):
    """Of queries, keys, values, lengths, past lengths, page tables and a KV cache: causal attention

    The first three are [tokens, heads, size], and hold the new tokens of all sequences end to end.
    Keys and values may have fewer heads, which neighbouring query heads share. For each sequence,
    the s32 lengths count its new tokens and those in the cache, and a row of the page tables names
    its pages of 32 tokens. The cache is an input of the model, f32 or f16 [pages, layers, key
    heads, 2, 32, size], to which the new keys and values are written in place. A query sees the
    last `window` keys, its own included, or all if that is 0.
    """

    layer: int
    scale: float
    window: int = 0

    arity = (7, 7)
    written_inputs = (6,)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        queries, keys, values, lengths, past_lengths, page_tables, cache = inputs
        check_dtype("f32", queries, keys, values)
        check_dtype("s32", lengths, past_lengths, page_tables)
        ranks = [each.rank for each in inputs]
        check.that(ranks == [3, 3, 3, 1, 1, 2, 6], f"unsuitable ranks in {list(inputs)}")
        result = attention_type(check, queries, keys, values)
        check.same_shape(values, keys)
        check.same_shape(past_lengths, lengths)
        check.equal("the number of page tables", page_tables.shape[0], lengths.shape[0])
        check.that(cache.dtype in ("f32", "f16"), f"a KV cache is f32 or f16, got {cache}")
        (layers,) = dims.static(cache.shape[1:2])
        _, kv_heads, size = keys.shape
        check.same_shape(cache, kv_cache_type(cache.shape[0], layers, kv_heads, size, cache.dtype))
        check.that(0 <= self.layer < layers, f"the KV cache has no layer {self.layer}")
        check.that(0 <= self.window < 2**31, f"a window cannot have {self.window} keys")
        return result

    def lower(self, to: Lowering, result: Tensor) -> View:
        queries, keys, values, lengths, past_lengths, page_tables, cache = result.inputs
        whole = to.view(cache)
        is_input = whole.buffer.kind == "input" and whole.is_dense() and whole.offset == 0
        Checks().that(is_input, "the KV cache must be an input of the model")
        # With the layer in the view's offset, all layers run the same primitive.
        one = whole.sliced(1, self.layer, 1)
        shape, strides = ((each[0], *each[2:]) for each in (one.shape, one.strides))
        dst = to.empty(result)
        to.call(
            result,
            operations.attention,
            # The lengths are data, so this counts only what equally long prompts need.
            flops=2 * result.size * result.shape[0] // dims.maximum(lengths.shape[0], 1),
            scale=self.scale,
            softmax="softmax_accurate",
            window=(self.window - 1, 0),
            queries=heads_first(to.contiguous(queries, 2)),
            keys=heads_first(to.contiguous(keys, 2)),
            values=heads_first(to.contiguous(values, 2)),
            lengths=to.dense(lengths),
            past_lengths=to.dense(past_lengths),
            page_tables=to.dense(page_tables),
            kv_cache=replace(one, shape=shape, strides=strides),
            dst=heads_first(dst),
        )
        return dst
