"""Tree ensembles, in both of ONNX's encodings."""

from typing import NamedTuple

import numpy as np

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx.maths import add, divide, equal, where
from primserve.formats.onnx.ml.attributes import (
    as_f32,
    check_lengths,
    converts_ml,
    feature_rows,
    listed,
    tensor_attribute,
)
from primserve.formats.onnx.ml.classes import best_label, class_labels, label_by_threshold
from primserve.formats.onnx.ml.scores import TRANSFORMS, both_classes, post_transform, transformed
from primserve.formats.onnx.ml.tree_tables import (
    AGGREGATES,
    LEAF,
    MEMBER,
    Weights,
    leaf_table,
    linked,
    with_sets,
)
from primserve.formats.onnx.node import Node
from primserve.graph.forest import Branches, Mode, check_range
from primserve.graph.ops.classical import TreeEnsemble
from primserve.graph.ops.indexing import Slice
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import DTYPES, Array

_MODES = {f"BRANCH_{mode.name}": mode.value for mode in Mode} | {"LEAF": LEAF}


class _Forest(NamedTuple):
    roots: Array
    branches: Branches
    leaves: int
    weights: Weights


def _scores(x: Tensor, forest: _Forest, targets: int, aggregate: str) -> Tensor:
    """The result has the type of x. A target that gets no value scores 0."""
    roots, branches, leaves, weights = forest
    name, _, unset = AGGREGATES[aggregate]
    check_range("features", branches.feature, 0, 2**31)
    values, first_targets = leaf_table(weights, leaves, targets, aggregate, DTYPES[x.dtype])
    thresholds = constant(branches.threshold, "f32")
    if not np.array_equal(thresholds.value, branches.threshold, equal_nan=True):
        thresholds = constant(branches.threshold, "f64")
    op = TreeEnsemble(targets, name)
    tables = constant(roots, "s32"), constant(np.stack(branches[:5], 1), "s32"), thresholds
    scores = apply(op, x, *tables, constant(values), constant(first_targets, "s32"))
    if unset:
        return where(equal(scores, unset), 0, scores)
    return divide(scores, max(len(roots), 1)) if aggregate == "AVERAGE" else scores


def _floats(node: Node, name: str) -> Array:
    """A list of f32, or since version 3 a tensor of doubles."""
    values, doubles = listed(node, name), tensor_attribute(node, f"{name}_as_tensor")
    if doubles is None:
        return values
    node.check.that(not values.size, f"expected either {name} or {name}_as_tensor")
    node.check.that(doubles.dtype.kind == "f", f"expected floats in {name}_as_tensor")
    return doubles


def _integers(node: Node, *names: str) -> dict[str, Array]:
    return {name: listed(node, name, "INTS") for name in names}


def _missing_is_true(node: Node, modes: Array) -> Array:
    given = listed(node, "nodes_missing_value_tracks_true", "INTS")
    if given.size:
        check_lengths(nodes_modes=modes, nodes_missing_value_tracks_true=given)
    return given != 0 if given.size else np.zeros(len(modes), bool)


def _forest_by_ids(node: Node, prefix: str) -> _Forest:
    """The older encoding, which names a node by its tree's id and its own."""
    node.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
    try:
        modes = np.fromiter(map(_MODES.__getitem__, listed(node, "nodes_modes", "STRINGS")), int)
    except KeyError as error:
        raise UnsupportedError(f"the mode {error} is not supported") from None
    names = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    nodes = _integers(node, *(f"nodes_{name}" for name in names))
    entries = _integers(node, *(f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids")))
    thresholds, values = _floats(node, "nodes_values"), _floats(node, f"{prefix}_weights")
    check_lengths(nodes_modes=modes, nodes_values=thresholds, **nodes)
    check_lengths(**entries, **{f"{prefix}_weights": values})
    trees, ids, features, if_true, if_false = nodes.values()
    *places, targets = entries.values()

    is_branch = modes != LEAF
    roots, find = linked(trees, ids, is_branch)
    children = (find(trees[is_branch], each[is_branch]) for each in (if_true, if_false))
    missing, tests = _missing_is_true(node, modes), (features[is_branch], modes[is_branch])
    branches = Branches._make((*tests, *children, missing[is_branch], thresholds[is_branch]))
    # No walk ends at a branch, so any weights that it has cannot count.
    at_leaf = (owners := find(*places)) < 0
    weights = Weights(~owners[at_leaf], targets[at_leaf], values[at_leaf])
    return _Forest(roots, branches, len(modes) - len(branches.mode), weights)


def _with_base(node: Node, scores: Tensor, base: Array) -> Tensor:
    node.check.equal("the number of base_values", len(base), scores.shape[1], 0)
    return as_f32(add(scores, constant(base, scores.dtype)) if base.size else scores)


@converts_ml("TreeEnsembleRegressor")
def _regressor(node: Node) -> Tensor:
    aggregate = node.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    forest, targets = _forest_by_ids(node, "target"), node.attribute("n_targets", 0)
    if targets == 1:
        # ONNX Runtime keeps only a leaf's first weight, and skl2onnx's decision paths rely on it.
        first = np.unique(forest.weights.leaf, return_index=True)[1]
        check_range("targets", forest.weights.target, 0, targets)
        forest = forest._replace(weights=Weights._make(each[first] for each in forest.weights))
    scores = _scores(feature_rows(node), forest, targets, aggregate)
    return transformed(_with_base(node, scores, _floats(node, "base_values")), post_transform(node))


@converts_ml("TreeEnsembleClassifier")
def _classifier(node: Node) -> tuple[Tensor, Tensor]:
    labels, forest = class_labels(node, "classlabels_int64s"), _forest_by_ids(node, "class")
    x, base, transform = feature_rows(node), _floats(node, "base_values"), post_transform(node)
    weighted = np.unique(forest.weights.target).tolist()
    # Exporters give two classes a single score. It is a probability if no weight is negative.
    is_binary = len(labels) == 2 and len(weighted) == 1
    is_probability = not (forest.weights.value < 0).any()
    threshold = 0.5 if is_probability else 0
    if is_binary and weighted == [0] and len(base) < 2:
        score = _with_base(node, _scores(x, forest, 1, "SUM"), base)
        label = label_by_threshold(labels, score, threshold)
        return label, both_classes(score, transform, is_probability)
    base = np.append(base, np.zeros(len(labels) - 1, base.dtype)) if len(base) == 1 else base
    scores = _with_base(node, _scores(x, forest, len(labels), "SUM"), base)
    if is_binary:
        score = apply(Slice(1, weighted[0], weighted[0] + 1), scores)
        return label_by_threshold(labels, score, threshold), transformed(scores, transform)
    return best_label(labels, scores), transformed(scores, transform)


def _numbers(node: Node, name: str, kinds: str = "f") -> Array:
    values = tensor_attribute(node, name)
    if values is None or values.dtype.kind not in kinds:
        raise ModelError(f"expected a tensor of {'floats' if kinds == 'f' else 'integers'}: {name}")
    return values.astype(np.float64 if kinds == "f" else np.int64)


def _children(node: Node, side: str, modes: Array, leaves: int) -> Array:
    lists = _integers(node, f"nodes_{side}nodeids", f"nodes_{side}leafs")
    check_lengths(nodes_modes=modes, **lists)
    indices, is_leaf = lists.values()
    check_range("leaves", indices[is_leaf != 0], 0, leaves)
    check_range("nodes", indices[is_leaf == 0], 0, len(modes))
    return np.where(is_leaf, ~indices, indices)


@converts_ml("TreeEnsemble")
def _ensemble(node: Node) -> Tensor:
    node.ignore("nodes_hitrates")
    modes, splits = _numbers(node, "nodes_modes", "iu"), _numbers(node, "nodes_splits")
    features, roots, targets = _integers(
        node, "nodes_featureids", "tree_roots", "leaf_targetids"
    ).values()
    values = _numbers(node, "leaf_weights")
    check_lengths(nodes_modes=modes, nodes_splits=splits, nodes_featureids=features)
    check_lengths(leaf_weights=values, leaf_targetids=targets)
    check_range("modes", modes, 0, MEMBER + 1)
    check_range("roots", roots, 0, len(modes))
    if_true, if_false = (_children(node, side, modes, len(values)) for side in ("true", "false"))
    branches = Branches(features, modes, if_true, if_false, _missing_is_true(node, modes), splits)
    if (modes == MEMBER).any():
        branches = with_sets(branches, _numbers(node, "membership_values"))
    node.ignore("membership_values")

    forest = _Forest(roots, branches, len(values), Weights(np.arange(len(values)), targets, values))
    aggregate = [*AGGREGATES][node.choice("aggregate_function", 1, 0, 2, 3)]
    scores = _scores(feature_rows(node), forest, node.attribute("n_targets", 0), aggregate)
    return transformed(scores, TRANSFORMS[node.choice("post_transform", *range(len(TRANSFORMS)))])
