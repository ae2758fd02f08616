"""The oracles of decision trees, tables of keys, and pairwise coupling."""

import torch

from tests.graph.oracles import Case, oracle

COMPARISONS = (torch.le, torch.lt, torch.ge, torch.gt, torch.eq, torch.ne)


def s32(values):
    return torch.tensor(values, dtype=torch.int32)


@oracle("TreeEnsemble")
def _trees(name, dice):
    count, leaves, width, targets = 9, 6, dice.pick(1, 2), 3
    x, thresholds = dice.tensor([5, 4]).round(), dice.tensor([count]).round()
    values = dice.tensor([leaves, width])
    first_targets = dice.ints(0, targets - width, leaves)

    def child(parent):
        return dice.pick(*range(-leaves, 0), *range(parent + 1, count))

    branches = [[*dice.ints(0, 3, 1), i % 6, child(i), child(i), 0] for i in range(count)]
    roots, y = [child(-1) for _ in range(4)], torch.zeros(len(x), targets, dtype=torch.double)
    for row, sums in zip(x, y, strict=True):
        for at in roots:
            while at >= 0:
                feature, mode, if_true, if_false, _ = branches[at]
                at = if_true if COMPARISONS[mode](row[feature], thresholds[at]) else if_false
            sums[first_targets[~at] :][:width] += values[~at].detach()
    inputs = [x, s32(roots), s32(branches), thresholds, values, s32(first_targets)]
    return Case(inputs, {"targets": targets}, [y], first_fixed=1)


@oracle("Lookup")
def _lookup(name, dice):
    x, keys = dice.tensor(dice.shape(0)).round(), dice.tensor([4]).detach().round().unique()
    matches = torch.cat([x[..., None] == keys, torch.ones(*x.shape, 1, dtype=torch.bool)], -1)
    return Case([x, keys], {}, [matches.int().argmax(-1).int()], first_fixed=1)


@oracle("PairwiseCoupling")
def _coupling(name, dice):
    """Algorithm 2 of Wu, Lin and Weng as their paper has it, with LIBSVM's rule for stopping."""
    k = dice.pick(2, 3, 5)
    x, rows = dice.rounded(dice.tensor([3, k * (k - 1) // 2]).div(2).sigmoid()), []
    for wins in x.detach():
        r, (i, j) = torch.zeros(k, k, dtype=torch.double), torch.triu_indices(k, k, 1)
        r[i, j], r[j, i] = wins, 1 - wins
        q, p = r.square().sum(0).diag() - r * r.T, torch.full([k], 1 / k, dtype=torch.double)
        while (q @ p - p @ q @ p).abs().max() >= 0.005 / k:
            for t in range(k):
                p[t] += (p @ q @ p - q[t] @ p) / q[t, t]
                p /= p.sum()
        rows.append(p)
    return Case([x], {"classes": k}, [torch.stack(rows)])
