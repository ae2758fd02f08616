"""The oracle of attention over packed sequences."""

import torch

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
