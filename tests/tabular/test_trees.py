"""Tree ensembles: against a plain walk through the file's own lists, and against ONNX Runtime."""

import operator
import os
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import primserve
from tests.support import load_network, network, normal, op
from tests.tabular.models import MODES, check, leaf_weights, one_node, random_trees, run, save_model

TESTS = dict(
    zip(
        MODES,
        (operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne),
        strict=True,
    )
)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def edges(dtype):
    """The values at which a comparison can go wrong, and their neighbours."""
    limits = np.finfo(dtype)
    values = np.array(
        [0, 0.1, 1, limits.smallest_subnormal, limits.tiny, limits.max, np.inf], dtype
    )
    with np.errstate(over="ignore"):
        values = np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, 0)])
    return np.concatenate([values, -values, np.array([np.nan, -np.nan], dtype)])


def walked(attributes, x):
    """The sum of a single target for each row."""
    names = ["treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids"]
    columns = [attributes[f"nodes_{name}"] for name in (*names, "missing_value_tracks_true")]
    nodes = {(tree, own): rest for tree, own, *rest in zip(*columns, strict=True)}
    leaves = zip(attributes["target_treeids"], attributes["target_nodeids"], strict=True)
    weights = dict(zip(leaves, attributes["target_weights"], strict=True))

    def weight(row, tree, own=0):
        feature, mode, threshold, if_true, if_false, missing = nodes[tree, own]
        if mode == "LEAF":
            return weights[tree, own]
        passes = TESTS[mode](row[feature], threshold) or (missing and np.isnan(row[feature]))
        return weight(row, tree, if_true if passes else if_false)

    return [[sum(weight(row, tree) for tree in set(columns[0]))] for row in x.tolist()]


@pytest.mark.parametrize("threshold_type", [np.float32, np.float64])
@pytest.mark.parametrize("input_type", [np.float32, np.float64])
def test_every_mode_is_exact_at_thresholds_and_on_missing_values(
    tmp_path, input_type, threshold_type
):
    random = np.random.default_rng(0)
    thresholds = np.concatenate([edges(np.float32), edges(threshold_type)])
    nodes, leaves = random_trees(random, 300, 3, thresholds, MODES, most_branches=4)
    nodes |= leaf_weights("target", leaves, lambda _: [0], lambda: random.integers(1000))
    x = random.choice(np.concatenate([edges(np.float32), edges(input_type)]), (150, 3))
    expected = walked(nodes, x)
    if threshold_type is np.float64:
        nodes["nodes_values_as_tensor"] = np.array(nodes.pop("nodes_values"))
    (found,) = run(tmp_path, one_node("TreeEnsembleRegressor", n_targets=1, **nodes), x=x)
    assert found.tolist() == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_membership(tmp_path, dtype):
    random = np.random.default_rng(1)
    sets = [random.integers(-20, 20, size) / dtype(10) for size in (0, 1, 2, 3, 17, 40)]
    count, missing = len(sets), [0, 1, 1, 0, 1, 0]
    ensemble = one_node(
        "TreeEnsemble",
        n_targets=count,
        tree_roots=range(count),
        nodes_modes=np.full(count, 6, np.uint8),
        nodes_splits=np.zeros(count, dtype),
        nodes_featureids=[0] * count,
        nodes_truenodeids=range(count),
        nodes_falsenodeids=[count] * count,
        nodes_trueleafs=[1] * count,
        nodes_falseleafs=[1] * count,
        nodes_missing_value_tracks_true=missing,
        leaf_targetids=[*range(count), 0],
        leaf_weights=np.array([1] * count + [0], dtype),
        membership_values=np.concatenate([[*each, np.nan] for each in sets]).astype(dtype),
    )
    values = (np.arange(-21, 22) / dtype(10)).astype(dtype)
    x = np.concatenate([values, np.nextafter(values, 9), np.array([np.nan], dtype)])[:, None]
    expected = np.hstack([np.isin(x, each.astype(dtype)) for each in sets])
    expected[-1] = missing
    (found,) = run(tmp_path, ensemble, version=5, x=x)
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, expected)


def forest(prefix, targets, low=-1, trees=9, seed=2):
    random = np.random.default_rng(seed)
    nodes, leaves = random_trees(random, trees, 5, normal(50), MODES[:4])
    return nodes | leaf_weights(prefix, leaves, targets, lambda: random.uniform(low, 1) / trees)


def rows(count=40):
    x = normal(count, 5)
    return np.where(x > 1.3, np.float32("nan"), x)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(
    "targets", [lambda _: [0, 1, 2, 3], lambda tree: [tree % 4], lambda tree: [3, tree % 3]]
)
def test_aggregates(tmp_path, aggregate, targets):
    attributes = {"aggregate_function": aggregate, "base_values": [0.5, -1.0, 2.0, 0.25]}
    regressor = one_node(
        "TreeEnsembleRegressor", n_targets=4, **attributes, **forest("target", targets)
    )
    check(tmp_path, regressor, x=rows())


@pytest.mark.parametrize("targets", [1, 2])
def test_a_leaf_with_two_weights_for_one_target(tmp_path, targets):
    trees = forest("target", lambda _: [0, targets - 1, 0])
    check(tmp_path, one_node("TreeEnsembleRegressor", n_targets=targets, **trees), x=rows())
    trees = forest("class", lambda _: [0, 0]) | {"classlabels_int64s": [0, 1]}
    check(tmp_path, one_node("TreeEnsembleClassifier", 2, **trees), x=rows())


@pytest.mark.parametrize("transform", [*TRANSFORMS, "PROBIT"])
@pytest.mark.parametrize("targets", [1, 3])
def test_transforms_of_a_regressor(tmp_path, transform, targets):
    trees = forest("target", lambda _: range(min(targets, 2)), low=0)
    regressor = one_node(
        "TreeEnsembleRegressor", n_targets=targets, post_transform=transform, **trees
    )
    check(tmp_path, regressor, tolerance=2e-4 if transform == "PROBIT" else 1e-5, x=rows())


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("low", [-1, 0])
@pytest.mark.parametrize(
    ("target", "base"), [(0, []), (0, [0.1]), (0, [-0.1]), (0, [0.1, 0.0]), (1, [])]
)
def test_two_classes_with_one_score(tmp_path, transform, low, target, base):
    attributes = forest("class", lambda _: [target], low) | ({"base_values": base} if base else {})
    classifier = one_node(
        "TreeEnsembleClassifier",
        2,
        classlabels_int64s=[7, 5],
        post_transform=transform,
        **attributes,
    )
    check(tmp_path, classifier, x=rows())


def test_two_classes_with_a_score_each_predict_the_higher(tmp_path):
    trees = forest("class", lambda _: [0, 1], low=0)
    classifier = one_node("TreeEnsembleClassifier", 2, classlabels_int64s=[7, 5], **trees)
    label, scores = run(tmp_path, classifier, x=rows())
    assert label.tolist() == [5 if second > first else 7 for first, second in scores]
    assert set(label) == {5, 7}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [3, 1, 2]}, {"classlabels_strings": ["ö", "", "a b"]}]
)
def test_many_classes_with_a_zip_map(tmp_path, labels, dtype):
    trees = forest("class", lambda tree: [tree % 3]) | {"post_transform": "SOFTMAX"}

    def classify(b, x):
        label, scores = b.TreeEnsembleClassifier(x, outputs=2, **labels, **trees)
        return label, b.ZipMap(scores, **labels)

    check(tmp_path, classify, x=(normal(40, 5) * 2).astype(dtype))


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(tmp_path):
    trees = forest("target", lambda _: [0, 1], trees=600)
    x = rows(700)
    path = save_model(tmp_path, one_node("TreeEnsembleRegressor", n_targets=2, **trees), {"x": x})
    (whole,) = primserve.load(path, 1).run({"x": x}).values()
    model = primserve.load(path, 3)
    for part in (np.s_[:], np.s_[:0], np.s_[5:6], np.s_[3:10], np.s_[100:365]):
        np.testing.assert_array_equal(*model.run({"x": x[part]}).values(), whole[part])


def chain(depth, trees=1):
    """Branch i gives leaf i to the values up to i. All the trees are this one."""
    return one_node(
        "TreeEnsemble",
        n_targets=1,
        tree_roots=[0] * trees,
        nodes_modes=np.zeros(depth, np.uint8),
        nodes_splits=np.arange(depth, dtype=np.float32),
        nodes_featureids=[0] * depth,
        nodes_truenodeids=range(depth),
        nodes_falsenodeids=range(1, depth + 1),
        nodes_trueleafs=[1] * depth,
        nodes_falseleafs=[0] * (depth - 1) + [1],
        leaf_targetids=[0] * (depth + 1),
        leaf_weights=np.arange(depth + 1, dtype=np.float32),
    )


def test_a_deep_tree_takes_memory_in_proportion_to_its_nodes(tmp_path):
    depth, x = 20_000, np.float32([[-1], [7.5], [19_999], [1e9]])
    path = save_model(tmp_path, chain(depth), {"x": x}, version=5)
    tracemalloc.start()
    model = primserve.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.memory["weights"] < 40 * depth
    assert peak < 1000 * depth
    (found,) = model.run({"x": x}).values()
    assert found.ravel().tolist() == [0, 8, 19_999, depth]


def test_trees_that_share_their_branches_too_often_are_refused(tmp_path):
    assert run(tmp_path, chain(50, trees=3), version=5, x=np.float32([[9]]))[0] == 27
    with pytest.raises(primserve.ModelError, match="share 2000 branches so often"):
        run(tmp_path, chain(2000, trees=2000), version=5, x=np.float32([[9]]))


def test_branches_that_join_again_are_not_copied(tmp_path):
    """As a tree this would have 2^200 leaves."""
    depth = 200
    nodes = {
        "nodes_treeids": [0] * (depth + 1),
        "nodes_nodeids": range(depth + 1),
        "nodes_featureids": [0] * (depth + 1),
        "nodes_modes": ["BRANCH_EQ"] * depth + ["LEAF"],
        "nodes_values": [1.0] * (depth + 1),
        "nodes_truenodeids": range(1, depth + 2),
        "nodes_falsenodeids": range(1, depth + 2),
    }
    nodes |= leaf_weights("target", [(0, depth)], lambda _: [0], lambda: 4)
    regressor = one_node("TreeEnsembleRegressor", n_targets=1, **nodes)
    assert run(tmp_path, regressor, x=np.float32([[1], [2]]))[0].tolist() == [[4], [4]]


STUMP = {
    "n_targets": 1,
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [1, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_LT", "LEAF"]}, "form a cycle"),
        ({"nodes_falsenodeids": [3, 0, 0]}, "tree 0 has no node 3"),
        ({"nodes_nodeids": [0, 1, 1]}, "tree 0 has node 1 twice"),
        ({"nodes_featureids": [2, 0, 0]}, "number of features: expected at least 3, got 2"),
        ({"nodes_featureids": [2**32, 0, 0]}, "expected features from 0"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "'BRANCH' is not supported"),
        ({"nodes_values": [0.5]}, "nodes_modes has 3 values, but nodes_values has 1"),
        ({"target_ids": [0, 1]}, "expected targets from 0 to 0, got 1"),
        ({"target_treeids": [0, 1]}, "tree 1 has no node 2"),
        ({"n_targets": 2**30, "target_nodeids": [1, 1], "target_ids": [0, 2**30 - 1]}, "spread"),
        ({"base_values": [1.0, 2.0]}, "number of base_values"),
    ],
)
def test_malformed_trees_are_refused(tmp_path, change, message):
    with pytest.raises(primserve.ModelError, match=message):
        run(tmp_path, one_node("TreeEnsembleRegressor", **STUMP | change), x=normal(1, 2))


def tables(**changes):
    return {
        "roots": np.int32([0, -1]),
        "branches": np.int32([[0, 0, 1, -1, 0], [1, 4, -2, -3, 1]]),
        "thresholds": np.float32([0.5, 2]),
        "values": np.float32([[1], [10], [100]]),
        "first_targets": np.int32([0, 1, 1]),
    } | changes


def load_tables(folder, constants):
    ensemble = op("TreeEnsemble", " ".join(["x", *constants]), targets=2)
    return load_network(folder, network({"x": ["rows", 2]}, ensemble, **constants))


def test_the_op_in_network_json(tmp_path):
    x = np.float32([[1, 2], [0.5, 2], [0.5, np.nan], [0, 3]])
    found = load_tables(tmp_path, tables()).run({"x": x})["y"]
    assert found.tolist() == [[2, 0], [1, 10], [1, 10], [1, 100]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"roots": np.int32([2])}, "expected children from -3 to 1, got 2"),
        ({"branches": np.int32([[0, 0, 1, -4, 0]] * 2)}, "expected children from -3 to 1, got -4"),
        ({"branches": np.int32([[0, 0, 1, -1, 0], [0, 0, 0, -1, 0]])}, "form a cycle"),
        ({"branches": np.int32([[0, 6, -1, -1, 0]] * 2)}, "expected modes from 0 to 5"),
        ({"branches": np.int32([[-1, 0, -1, -1, 0]] * 2)}, "expected features from 0"),
        ({"first_targets": np.int32([0, 0, 2])}, "expected first targets from 0 to 1"),
        ({"thresholds": np.float32([1])}, r"must be \[1, 5\]"),
    ],
)
def test_malformed_tables_are_refused(tmp_path, change, message):
    with pytest.raises(primserve.ModelError, match=message):
        load_tables(tmp_path, tables(**change))


fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)),
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

NUMBERS = st.integers(-4, 8) | st.sampled_from([2**31 - 1, -(2**31)])
EDITS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), NUMBERS), min_size=1, max_size=3)


def runs_or_is_refused(load, width):
    """Any other exception fails the test, and so does a crash or a hang."""
    with suppress(primserve.ModelError, primserve.InputError):
        results = load().run({"x": normal(3, width)})
        assert all(len(each) == 3 for each in results.values())


@fuzz
@given(EDITS, st.sampled_from([1, 2**32]), st.booleans())
def test_fuzzed_onnx_trees(tmp_path_factory, edits, scale, cuts_list):
    attributes = forest("class", lambda tree: [tree % 2], trees=2) | {"classlabels_int64s": [0, 1]}
    lists = [each for each in attributes.values() if type(each[0]) is int]
    for which, place, number in edits:
        values = lists[which % len(lists)]
        values[place % len(values)] = number * scale
    if cuts_list and edits[0][2] == 0:
        values.pop()
    inputs = {"x": normal(3, 5)}
    classifier = one_node("TreeEnsembleClassifier", 2, **attributes)
    path = save_model(tmp_path_factory.getbasetemp() / "trees", classifier, inputs)
    runs_or_is_refused(lambda: primserve.load(path), 5)


@fuzz
@given(EDITS)
def test_fuzzed_network_trees(tmp_path_factory, edits):
    constants = tables()
    for which, place, number in edits:
        values = [*constants.values()][which % len(constants)]
        values.flat[place % values.size] = number
    runs_or_is_refused(lambda: load_tables(tmp_path_factory.getbasetemp(), constants), 2)
