"""Checks the branches of decision trees, and packs them as the tree primitive reads them."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from primserve.errors import ModelError
from primserve.native import Array

# A row takes at most one step for each branch, unless trees share branches. Then a small file can
# ask for trees times branches steps, so sharing may multiply the work by no more than this.
_MOST_SHARING = 16

# Below the key of every number.
_LOWEST_KEY = -(2**31)


class Mode(IntEnum):
    """How a branch compares a feature with its threshold. The numbers are ONNX's."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5


class Branches(NamedTuple):
    """A column for each field. A child is the index of a branch, or ~i for leaf i."""

    feature: Array
    mode: Array
    if_true: Array
    if_false: Array
    # Whether NaN passes the test. It passes NEQ in any case.
    missing_is_true: Array
    threshold: Array

    def joined(self, other: "Branches") -> "Branches":
        return Branches(*map(np.concatenate, zip(self, other, strict=True)))


def check_range(what: str, values: Array, start: int, stop: float) -> None:
    if (outside := values[(values < start) | (values >= stop)]).size:
        raise ModelError(f"expected {what} from {start} to {stop - 1}, got {outside[0]}")


def _without_equal_or_missing(branches: Branches) -> Branches:
    """No one interval of keys holds just a number and NaN, so such a test takes two branches."""
    both = np.flatnonzero((branches.mode == Mode.EQ) & (branches.missing_is_true != 0))
    count, result = len(branches.mode), branches.joined(Branches(*(c[both] for c in branches)))
    result.mode[both], result.threshold[both] = Mode.LEQ, np.inf
    result.if_true[both], result.if_false[both] = np.arange(len(both)) + count, result.if_true[both]
    result.missing_is_true[both] = result.missing_is_true[count:] = 0
    return result


def _parents_first(roots: Array, branches: Branches) -> Array:
    """An order of the branches in which each tree stays together. It refuses a cycle."""
    count = len(branches.mode)
    # All leaves count as one more branch, which never has its turn.
    children = np.stack([branches.if_true, branches.if_false])
    children[children < 0] = count
    unplaced = np.bincount(children.ravel(), minlength=count + 1)
    unplaced[count] += 1
    ready, order = np.flatnonzero(unplaced == 0)[::-1].tolist(), []
    parents_left, (if_true, if_false) = unplaced.tolist(), children.tolist()
    while ready:
        order.append(branch := ready.pop())
        for child in (if_false[branch], if_true[branch]):
            parents_left[child] -= 1
            if not parents_left[child]:
                ready.append(child)
    if len(order) < count:
        raise ModelError("the branches of a tree form a cycle")

    depths = [0] * (count + 1)
    for branch in reversed(order):
        depths[branch] = 1 + max(depths[if_true[branch]], depths[if_false[branch]])
    if (steps := np.array(depths)[roots[roots >= 0]].sum()) > _MOST_SHARING * count + len(roots):
        raise ModelError(
            f"the trees share {count} branches so often that a row takes {steps} steps"
        )
    return np.array(order, np.int64)


def cuts_of(thresholds: Array) -> Array:
    """A table in which the rank of an f64 tells how it compares with each threshold."""
    numbers = thresholds[~np.isnan(thresholds)].astype(np.float64)
    with np.errstate(over="ignore", under="ignore"):
        return np.unique(np.concatenate([numbers, np.nextafter(numbers, -np.inf), [np.inf]]))


def _as_f32(branches: Branches) -> Array:
    """Thresholds with which every f32 compares as it does with the given ones."""
    exact, mode = branches.threshold, branches.mode
    with np.errstate(all="ignore"):
        near = exact.astype(np.float32)
        below = np.where(near > exact, np.nextafter(near, -np.inf), near)
        above = np.where(near < exact, np.nextafter(near, np.inf), near)
    same = np.where(near == exact, near, np.nan)
    return np.asarray(np.choose(mode, [below, above, above, below, same, same]))


def _keys(numbers: Array, cuts: Array | None) -> Array:
    if cuts is not None:
        return np.searchsorted(cuts, numbers).astype(np.int64)
    bits = numbers.astype(np.float32).view(np.int32).astype(np.int64)
    return np.where(bits < 0, _LOWEST_KEY - bits, bits)


def _intervals(branches: Branches, cuts: Array | None) -> tuple[Array, Array]:
    """The first and last key that passes each test. An interval may wrap around."""
    thresholds = _as_f32(branches) if cuts is None else branches.threshold
    key, (infinity,) = _keys(thresholds, cuts), _keys(np.array([np.inf]), cuts)
    nan, mode = infinity + 1, branches.mode
    bottom = np.where(branches.missing_is_true, nan, _LOWEST_KEY)
    top = np.where(branches.missing_is_true, nan, infinity)
    low = np.choose(mode, [bottom, bottom, key, key + 1, key, key + 1])
    high = np.choose(mode, [key, key - 1, top, top, key, key - 1])
    # No number passes a test against NaN, or is greater than infinity.
    never = np.isnan(thresholds) | ((mode == Mode.GT) & (key == infinity))
    low[never], high[never] = bottom[never], _LOWEST_KEY
    always = never & (mode == Mode.NEQ)
    low[always], high[always] = _LOWEST_KEY, nan
    return low, high


def pack_nodes(roots: Array, branches: Branches, targets: Array, cuts: Array | None) -> Array:
    """The roots, and then the two children of each branch, as `ps_tree_node_t`.

    `targets` has each leaf's first target. With `cuts`, a feature's key is its rank among them.
    A child that several branches share is repeated, but its own children are not.
    """
    check_range("modes", branches.mode, 0, len(Mode))
    for children in (roots, branches.if_true, branches.if_false):
        check_range("children", children, -len(targets), len(branches.mode))
    branches = _without_equal_or_missing(branches)
    order = _parents_first(roots, branches)
    first_child = np.empty_like(order)
    first_child[order] = len(roots) + 2 * np.arange(len(order))
    low, high = _intervals(branches, cuts)
    # The leaves come last and in reverse, where the negative indices find them.
    records = np.zeros((len(order) + len(targets), 4), np.int32)
    records[: len(order)] = np.stack([branches.feature, low, high - low, first_child], 1)
    leaves = records[len(order) :][::-1]
    leaves[:, 0], leaves[:, 1], leaves[:, 2] = targets, np.arange(len(targets)), -1
    pairs = np.stack([branches.if_true[order], branches.if_false[order]], 1)
    return np.take(records, np.concatenate([roots, pairs.ravel()]), axis=0)
