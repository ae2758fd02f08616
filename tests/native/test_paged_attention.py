"""Paged attention against NumPy, and its promise that a token's bits depend on nothing else."""

import numpy as np
import pytest

from primserve import ModelError
from primserve.graph.ops.paged_attention import PAGE_TOKENS, kv_cache_type
from primserve.native import Engine, MemoryDesc, PrimitiveError, operations
from tests.support import assert_close, load_network, network, normal, op

SCALE = 0.3
# Ranks among the implementations, of which 0 is the best.
PORTABLE, REFERENCE = -2, -1


class Cache:
    """One layer's pages, full of NaN and in a random order, for sequences of `most` tokens."""

    def __init__(self, sequences, most, groups, size, dtype):
        width = -(-most // PAGE_TOKENS)
        pages = np.random.default_rng(0).permutation(sequences * width)
        self.tables = pages.reshape(sequences, width).astype(np.int32)
        self.past = np.zeros(sequences, np.int32)
        self.pages = np.full((pages.size, groups, 2, PAGE_TOKENS, size), np.nan, dtype)

    def step(self, texts, lengths, *, threads=1, window=0, rank=0):
        """Gives the next `lengths` tokens of each (q, k, v) to the implementation of this rank."""
        spans = [slice(past, past + count) for past, count in zip(self.past, lengths, strict=True)]
        q, k, v = (
            np.concatenate([text[i][span] for text, span in zip(texts, spans, strict=True)])
            for i in range(3)
        )
        y = np.empty_like(q)
        arrays = {"queries": q, "keys": k, "values": v, "dst": y}
        arrays = {name: each.swapaxes(0, 1)[None] for name, each in arrays.items()}
        arrays |= {"lengths": np.int32(lengths), "past_lengths": self.past}
        arrays |= {"page_tables": self.tables, "kv_cache": self.pages}
        descs = {name: MemoryDesc.of(each) for name, each in arrays.items()}
        options = {"scale": SCALE, "softmax": "softmax_accurate", "window": (window - 1, 0)}
        primitive = operations.attention(Engine(threads), **descs, **options)
        [*primitive.implementations()][rank].execute(**arrays)
        self.past += arrays["lengths"]
        return y


def text(tokens, heads, groups, size, seed=0):
    counts = (heads, groups, groups)
    return [normal(tokens, count, size, seed=3 * seed + i) for i, count in enumerate(counts)]


def causal_attention(q, k, v, dtype, window=0):
    group, largest = q.shape[1] // k.shape[1], np.finfo(dtype).max
    k, v = (each.clip(-largest, largest).astype(dtype).repeat(group, 1) for each in (k, v))
    distance = np.arange(len(q))[:, None] - np.arange(len(q))
    seen = (distance >= 0) & (distance < (window or len(q)))
    scores = np.where(seen, SCALE * q.astype(float).swapaxes(0, 1) @ k.transpose(1, 2, 0), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v.swapaxes(0, 1)).swapaxes(0, 1)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("window", [0, 1, 40])
def test_implementations_agree_with_numpy_and_read_each_others_pages(dtype, window):
    own, cache = text(80, 4, 2, 6), Cache(1, 80, 2, 6, dtype)
    steps = [(35, 0), (1, REFERENCE), (1, PORTABLE), (9, REFERENCE), (33, PORTABLE), (1, 0)]
    found = [cache.step([own], [count], window=window, rank=rank) for count, rank in steps]
    assert_close(np.concatenate(found), causal_attention(*own, dtype, window), 1e-6)


@pytest.mark.parametrize(
    ("heads", "groups", "size", "dtype", "window", "rank"),
    [
        (9, 3, 64, "f2", 0, 0),
        (2, 2, 80, "f4", 0, 0),
        (7, 1, 128, "f2", 300, 0),
        (4, 2, 22, "f4", 270, 0),
        (5, 1, 30, "f2", 0, PORTABLE),
    ],
)
def test_a_token_has_the_same_bits_however_it_comes(heads, groups, size, dtype, window, rank):
    tokens, random, options = 800, np.random.default_rng(size), {"window": window, "rank": rank}
    other, own = (text(tokens, heads, groups, size, seed) for seed in (1, 2))
    whole = Cache(1, tokens, groups, size, dtype).step([own], [tokens], **options)
    assert_close(whole, causal_attention(*own, dtype, window), 2e-6)
    cache, found = Cache(2, tokens, groups, size, dtype), []
    while cache.past[1] < tokens:
        lengths = np.minimum(random.choice([0, 1, 1, 1, 2, 7, 33, 90], 2), tokens - cache.past)
        both = cache.step([other, own], lengths, threads=int(random.choice([1, 2, 5])), **options)
        found.append(both[lengths[0] :])
    assert np.concatenate(found).tobytes() == whole.tobytes()


@pytest.mark.parametrize("rank", [0, PORTABLE, REFERENCE])
def test_f16_rounds_to_nearest_and_saturates(rank):
    halves = np.arange(0, 0x7C00, 13, dtype=np.uint16).view("f2").astype("f4")
    ties = halves + np.spacing(halves.astype("f2")).astype("f4") / 2
    v = np.concatenate([halves, -ties, ties * 1.0001, [1e9, -np.inf, np.nan]], dtype="f4")
    own = [np.zeros((1, 1, v.size), "f4")] * 2 + [v[None, None]]
    found = Cache(1, 1, 1, v.size, "f2").step([own], [1], rank=rank)
    np.testing.assert_array_equal(found.ravel(), v.clip(-65504, 65504).astype("f2"))


@pytest.mark.parametrize("rank", [0, REFERENCE])
@pytest.mark.parametrize(
    ("page", "past", "message"),
    [
        (4, 0, "sequence 1 names page 4, but the KV cache has 4"),
        (-1, 0, "sequence 1 names page -1"),
        (0, 60, "sequence 1 has 65 tokens, but its page table has room for 64"),
        (0, -9, "a past length of -9"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(rank, page, past, message):
    cache = Cache(2, 64, 1, 4, "f4")
    cache.tables[1, 0], cache.past[1] = page, past
    with pytest.raises(PrimitiveError, match=message):
        cache.step([text(70, 1, 1, 4)] * 2, [5, 5], rank=rank)
    assert np.isnan(cache.pages).all()


def layer(folder, *ops, cache="cache"):
    inputs = {"x": ["tokens", 1, 4], "lengths": ("s32", [1]), "past": ("s32", [1])}
    inputs |= {"tables": ("s32", [1, 1]), "cache": ("f16", kv_cache_type(1, 2, 1, 4, "f16").shape)}
    attention = op("PagedAttention", f"x x x lengths past tables {cache}", layer=1, scale=SCALE)
    return load_network(folder, network(inputs, *ops, attention))


def test_a_model_writes_its_own_layer_of_an_f16_cache(tmp_path):
    model, x = layer(tmp_path), normal(5, 1, 4)
    cache = np.zeros(kv_cache_type(1, 2, 1, 4, "f16").shape, "f2")
    inputs = {"tables": [[0]], "cache": cache}
    first = model.run({"x": x[:3], "lengths": [3], "past": [0], **inputs})["y"]
    second = model.run({"x": x[3:], "lengths": [2], "past": [3], **inputs})["y"]
    assert_close(np.concatenate([first, second]), causal_attention(x, x, x, "f2"), 1e-3)
    assert not cache[:, 0].any()


def test_the_cache_must_be_an_input(tmp_path):
    with pytest.raises(ModelError, match="must be an input of the model"):
        layer(tmp_path, op("Abs", "cache", "copy"), cache="copy")
