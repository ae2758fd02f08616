"""Turns ONNX's lists of nodes, weights and sets into the tables of the op `TreeEnsemble`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from primserve.errors import ModelError
from primserve.graph.forest import Branches, Mode, check_range
from primserve.ledger import ledger
from primserve.native import Array

# The modes that ONNX has beside those of the op.
MEMBER, LEAF = 6, -1

# In the order of TreeEnsemble's numbers: the op's aggregate, its function, and its first value.
AGGREGATES: dict[str, tuple[Literal["sum", "min", "max"], np.ufunc, float]] = {
    "AVERAGE": ("sum", np.add, 0),
    "SUM": ("sum", np.add, 0),
    "MIN": ("min", np.minimum, np.inf),
    "MAX": ("max", np.maximum, -np.inf),
}

# Every leaf has room for the widest span of targets. Exporters fill it, or give each leaf one
# target, so a large table that would be emptier than this comes from a broken file.
_AMPLE_VALUES, _MOST_VALUES_PER_WEIGHT = 2**24, 256


class Weights(NamedTuple):
    """A column for each field."""

    leaf: Array
    target: Array
    value: Array


def linked(
    trees: Array, ids: Array, is_branch: Array
) -> tuple[Array, Callable[[Array, Array], Array]]:
    """Each tree's first node, and a function from the ids of trees and nodes to their children.

    Both give a branch as its index among the branches, and leaf i as ~i.
    """

    def names(tree_ids: Array, node_ids: Array) -> Array:
        for each in (tree_ids, node_ids):
            check_range("ids of trees and nodes", each, 0, 2**31)
        return np.asarray(tree_ids << 31 | node_ids)

    if not len(ids):
        raise ModelError("the ensemble has no nodes")
    numbers = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    known, places, counts = np.unique(names(trees, ids), return_index=True, return_counts=True)
    if (repeated := places[counts > 1]).size:
        raise ModelError(f"tree {trees[repeated[0]]} has node {ids[repeated[0]]} twice")

    def find(tree_ids: Array, node_ids: Array) -> Array:
        wanted = names(tree_ids, node_ids)
        found = np.searchsorted(known, wanted).clip(max=len(known) - 1)
        if (absent := np.flatnonzero(known[found] != wanted)).size:
            raise ModelError(f"tree {tree_ids[absent[0]]} has no node {node_ids[absent[0]]}")
        return np.asarray(numbers[places[found]])

    return numbers[np.sort(np.unique(trees, return_index=True)[1])], find


def leaf_table(
    weights: Weights, leaves: int, targets: int, aggregate: str, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    """The values of each leaf for a span of targets, and the first target of that span."""
    check_range("the number of targets", np.array([targets]), 1, 2**31)
    check_range("targets", weights.target, 0, targets)
    first = np.full(leaves, targets - 1)
    np.minimum.at(first, weights.leaf, weights.target)
    width = 1 + int((weights.target - first[weights.leaf]).max(initial=0))
    if leaves * width > max(_AMPLE_VALUES, _MOST_VALUES_PER_WEIGHT * len(weights.value)):
        raise ModelError(f"{len(weights.value)} weights are spread over {leaves} x {width} values")
    first = first.clip(max=targets - width)
    _, combine, unset = AGGREGATES[aggregate]
    values = ledger.array(leaves * width * dtype.itemsize, np.full, (leaves, width), unset, dtype)
    with np.errstate(all="ignore"):
        places = weights.leaf, weights.target - first[weights.leaf]
        combine.at(values, places, weights.value.astype(dtype))
    return values, first


def with_sets(branches: Branches, members: Array) -> Branches:
    """Replaces each test of membership by a binary search. NaN ends each set of `members`."""
    owners, ends = np.flatnonzero(branches.mode == MEMBER), np.flatnonzero(np.isnan(members))
    if len(ends) != len(owners):
        raise ModelError(f"expected {len(owners)} sets in membership_values, got {len(ends)}")
    added: list[tuple[Any, ...]] = []

    def search(owner: tuple[Any, ...], values: list[float]) -> tuple[Any, ...]:
        feature, _, if_true, if_false, missing, _ = owner
        if len(values) < 2:
            return feature, Mode.EQ, if_true, if_false, missing, (*values, np.nan)[0]
        half = len(values) // 2
        added.extend([search(owner, values[:half]), search(owner, values[half:])])
        left = len(branches.mode) + len(added) - 2
        # Whichever way NaN goes here, it meets a test for equality that decides.
        return feature, Mode.LT, left, left + 1, False, values[half]

    for index, start, end in zip(owners, [0, *(ends[:-1] + 1)], ends, strict=True):
        owner = tuple(column[index] for column in branches)
        root = search(owner, np.unique(members[start:end]).tolist())
        for column, value in zip(branches, root, strict=True):
            column[index] = value
    columns = zip(*added, strict=True)
    return branches.joined(Branches._make(map(np.array, columns))) if added else branches
