"""The oracles of attention over packed sequences, and of rotary embedding."""

import torch
from torch.nn import functional

from tests.graph.oracles import Case, oracle


@oracle("PackedAttention")
def _packed_attention(name, dice):
    lengths, groups, size = dice.ints(0, 9, dice.pick(1, 4)), dice.pick(1, 2), dice.pick(2, 5)
    tokens, heads = sum(lengths) + dice.pick(1, 3), groups * dice.pick(1, 3)
    q, k, v = (dice.tensor([tokens, count, size]) for count in (heads, groups, groups))
    left, right = dice.pick(-1, 0, 2), dice.pick(-1, 0, 3)
    bias = [dice.tensor([heads, 5])] * dice.flip()
    results = []
    for a, b, c in zip(
        *(t.split([*lengths, tokens - sum(lengths)]) for t in (q, k, v)), strict=True
    ):
        distance = torch.arange(len(a)) - torch.arange(len(a))[:, None]
        mask = torch.zeros(heads, len(a), len(a), dtype=torch.double)
        mask += sum(each[:, distance.clamp(-2, 2) + 2] for each in bias)
        mask[:, (distance < -left) & (left >= 0) | (distance > right) & (right >= 0)] = -torch.inf
        b, c = (each.repeat_interleave(heads // groups, 1) for each in (b, c))
        weights = (0.25 * torch.einsum("qhd,khd->hqk", a, b) + mask).softmax(-1)
        results.append(torch.einsum("hqk,khd->qhd", weights, c))
    inputs = [q, k, v, torch.tensor(lengths, dtype=torch.int32), *bias]
    attrs = {"scale": 0.25, "window_left": left, "window_right": right}
    return Case(inputs, attrs, [torch.cat(results)], 3)


@oracle("PagedAttention")
def _paged_attention(name, dice):
    """With an empty cache. tests/native/test_paged_attention.py fills one step by step."""
    lengths, groups, size = (
        [*dice.ints(0, 40, dice.pick(1, 2)), 2],
        dice.pick(1, 2),
        dice.pick(2, 5),
    )
    tokens, heads, window = sum(lengths), groups * dice.pick(1, 3), dice.pick(0, 1, 7)
    q, k, v = (dice.tensor([tokens, count, size]) for count in (heads, groups, groups))
    results = []
    for parts in zip(*(t.split(lengths) for t in (q, k, v)), strict=True):
        distance = torch.arange(len(parts[0]))[:, None] - torch.arange(len(parts[0]))
        seen = (distance >= 0) & (distance < (window or tokens))
        heads_first = (each.transpose(0, 1) for each in parts)
        y = functional.scaled_dot_product_attention(*heads_first, seen, scale=0.25, enable_gqa=True)
        results.append(y.transpose(0, 1))
    counts = torch.tensor(lengths, dtype=torch.int32)
    tables = torch.arange(2 * len(lengths), dtype=torch.int32).flip(0).reshape(-1, 2)
    cache = torch.full([2 * len(lengths), 2, groups, 2, 32, size], torch.nan)
    attrs = {"layer": dice.pick(0, 1), "scale": 0.25, "window": window}
    return Case([q, k, v, counts, counts * 0, tables, cache], attrs, [torch.cat(results)], 3)


@oracle("RotaryEmbedding")
def _rotary_embedding(name, dice):
    rows, pairs, interleaved = dice.shape(0, 3), dice.pick(1, 3, 20), dice.flip()
    x, angles = dice.tensor([*rows, 2 * pairs + dice.pick(0, 3)]), [*dice.stretching(rows), pairs]
    cos, sin = dice.tensor(angles), dice.tensor(angles)
    axis = -1 if interleaved else -2
    parts = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs))
    turned = torch.complex(*parts.unbind(axis)) * torch.complex(cos, sin)
    y = torch.stack([turned.real, turned.imag], axis).flatten(-2)
    return Case(
        [x, cos, sin], {"interleaved": interleaved}, [torch.cat([y, x[..., 2 * pairs :]], -1)]
    )
