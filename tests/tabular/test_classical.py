"""Linear models, support vector machines and preprocessing, against ONNX Runtime."""

import math

import numpy as np
import pytest

import primserve
from tests.support import assert_close, normal
from tests.tabular.models import check, one_node, run, strings


def floats(*shape, seed=1):
    return normal(*shape, seed=seed).ravel().tolist()


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize(("scores", "classes"), [(1, 2), (2, 2), (4, 4)])
def test_linear_models(tmp_path, transform, scores, classes):
    model = {"coefficients": floats(scores, 6), "intercepts": floats(scores)}
    model["post_transform"] = transform
    check(tmp_path, one_node("LinearRegressor", targets=scores, **model), x=normal(20, 6))
    classifier = one_node("LinearClassifier", 2, classlabels_strings=[*"dcba"][:classes], **model)
    for dtype in (np.float32, np.float64, np.int64):
        check(tmp_path, classifier, x=(3 * normal(20, 6)).astype(dtype))


def machine(kernel, vectors, rows):
    return {
        "kernel_type": kernel,
        "kernel_params": [0.2, 0.5, 3.0],
        "support_vectors": floats(vectors, 5),
        "coefficients": floats(rows, vectors, seed=2),
    }


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("counts", [[3, 4], [2, 3, 1, 4]])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_support_vector_classifiers(tmp_path, kernel, counts, has_probabilities):
    pairs = math.comb(len(counts), 2)
    model = machine(kernel, sum(counts), len(counts) - 1) | {"rho": floats(pairs)}
    if has_probabilities:
        model |= {"prob_a": [-0.5] * pairs, "prob_b": floats(pairs, seed=3)}
    labels = [9, 4, 6, 0][: len(counts)]
    classifier = one_node(
        "SVMClassifier", 2, vectors_per_class=counts, classlabels_ints=labels, **model
    )
    check(tmp_path, classifier, x=normal(30, 5))


@pytest.mark.parametrize("one_class", [0, 1])
def test_support_vector_regressors(tmp_path, one_class):
    common = {"rho": [0.1], "one_class": one_class}
    regressor = one_node("SVMRegressor", n_supports=7, **machine("RBF", 7, 1), **common)
    check(tmp_path, regressor, x=normal(30, 5))
    linear = one_node("SVMRegressor", coefficients=floats(5), kernel_params=[0.0] * 3, **common)
    check(tmp_path, linear, x=normal(30, 5))


def test_the_radial_kernel_keeps_its_digits_on_unscaled_features(tmp_path):
    vectors, weights = normal(7, 5) * 1000 + 5000, normal(7)
    x = vectors + normal(7, 5, seed=1)
    model = {"support_vectors": vectors.ravel().tolist(), "coefficients": weights.tolist()}
    model |= {"kernel_type": "RBF", "kernel_params": [0.25, 0.0, 0.0], "rho": [0.0]}
    (found,) = run(tmp_path, one_node("SVMRegressor", n_supports=7, **model), x=x)
    distances = np.square(x[:, None].astype(float) - vectors).sum(2)
    assert_close(found, np.exp(-0.25 * distances) @ weights[:, None])


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(tmp_path, metric):
    check(tmp_path, lambda b, x: b.CDist(x, normal(9, 4, seed=1), metric=metric), x=normal(6, 4))


WITH_GAPS = np.float32([[1, np.nan, -3], [0, 0, 0], [-1, -2, -3], [np.nan, 4, 0]])


@pytest.mark.parametrize(
    ("node", "x"),
    [
        (one_node("Scaler", offset=floats(3), scale=floats(3, seed=2)), WITH_GAPS),
        (one_node("Scaler", offset=[1e9], scale=[2.0]), np.float64([[1e9 + 1, 1e9]])),
        (one_node("Scaler", offset=[1.0], scale=[0.5]), np.int64([[4, 7]])),
        *((one_node("Normalizer", norm=norm), WITH_GAPS[1:3]) for norm in ("MAX", "L1", "L2")),
        (one_node("Normalizer", norm="L2"), np.int64([[3, 4]])),
        (
            one_node("Imputer", imputed_value_floats=floats(3), replaced_value_float=np.nan),
            WITH_GAPS,
        ),
        (one_node("Imputer", imputed_value_floats=[7.0]), WITH_GAPS),
        (
            one_node("Imputer", imputed_value_int64s=[5, 6], replaced_value_int64=-1),
            np.int64([[-1, 2], [3, -1]]),
        ),
        (one_node("Binarizer", threshold=-2.0), WITH_GAPS[1:3]),
        (one_node("OneHotEncoder", cats_int64s=[5, -1, 2, 2**40]), np.int64([[2, 3], [2**40, 5]])),
        (one_node("OneHotEncoder", cats_int64s=[0, 1, 1]), np.float32([1.7, -0.5, 9])),
        (one_node("OneHotEncoder", cats_strings=["b", "", "é"]), strings([["é"], ["x"], [""]])),
        (
            one_node("CategoryMapper", cats_strings=[*"abb"], cats_int64s=[4, 5, 6]),
            strings([*"bxa"]),
        ),
        (
            one_node("CategoryMapper", cats_strings=[*"abc"], cats_int64s=[4, 5, 5]),
            np.int64([5, 0, 4]),
        ),
        (lambda b, x: b.ArrayFeatureExtractor(x, np.int64([[2], [0]])), WITH_GAPS),
        (lambda b, x: b.ArrayFeatureExtractor(x, np.int64([1])), strings([[*"ab"], [*"cd"]])),
        (lambda b, x: b.FeatureVectorizer(x, x, x, inputdimensions=[2, 3, 5]), WITH_GAPS),
    ],
)
def test_preprocessing(tmp_path, node, x):
    check(tmp_path, node, x=x)


COLUMNS = {
    "strings": (["x", "", "x", "ü"], strings(["ü", "x", "y", ""])),
    "int64s": ([2**62 + 1, -3, -3, 0], np.int64([2**62, 2**62 + 1, -3, 0])),
    "floats": ([0.1, np.nan, 0.1, 0.0], np.float32([np.nan, 0.1, 1e-45, 0])),
}


@pytest.mark.parametrize("keys", COLUMNS)
@pytest.mark.parametrize("values", COLUMNS)
def test_label_encoder(tmp_path, keys, values):
    lists = {f"keys_{keys}": COLUMNS[keys][0], f"values_{values}": COLUMNS[values][0][::-1]}
    check(tmp_path, one_node("LabelEncoder", **lists), version=4, x=COLUMNS[keys][1])


def test_the_first_version_of_label_encoder(tmp_path):
    encoder = one_node("LabelEncoder", classes_strings=[*"abc"], default_string="?")
    check(tmp_path, encoder, version=1, x=strings([*"cxa"]))
    check(tmp_path, encoder, version=1, x=np.int64([2, 3, -1]))


@pytest.mark.parametrize(
    ("categories", "x", "message"),
    [
        ({"cats_int64s": [1, 2]}, np.int64([1, 7]), "7 is not among the 2 known values"),
        ({"cats_strings": ["a"]}, strings(["a", "A"]), "'A' is not among the 1 known values"),
    ],
)
def test_an_unknown_category_can_fail_the_run(tmp_path, categories, x, message):
    with pytest.raises(primserve.InputError, match=message):
        run(tmp_path, one_node("OneHotEncoder", zeros=0, **categories), x=x)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (one_node("Scaler", offset=[0.0, 1.0], scale=[1.0]), "as offset has it: expected 2, got 3"),
        (one_node("LinearRegressor", coefficients=[1.0] * 4), "features: expected 4, got 3"),
        (one_node("LinearRegressor", coefficients=[1.0] * 3, targets=2), "in 2 rows, got 3 values"),
        (one_node("LinearClassifier", 2, coefficients=[1.0] * 3), "either classlabels_strings or"),
        (one_node("LabelEncoder", keys_strings=["a"], values_int64s=[1]), "keys are string, but"),
        (one_node("LabelEncoder", keys_floats=[1.0], values_int64s=[1, 2]), "values has 2"),
        (one_node("ZipMap", classlabels_int64s=[0, 1]), "scores for the labels"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(tmp_path, node, message):
    with pytest.raises(primserve.ModelError, match=message):
        run(tmp_path, node, x=WITH_GAPS)
