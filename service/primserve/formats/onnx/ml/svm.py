"""Support vector machines, as LIBSVM defines them, and the distances that their kernels need."""

import math
from itertools import accumulate, combinations, pairwise

import numpy as np

from primserve.formats.onnx.maths import add, clip, less, maximum, multiply, subtract, where
from primserve.formats.onnx.ml.attributes import (
    check_lengths,
    converts_ml,
    feature_rows,
    listed,
    matrix,
)
from primserve.formats.onnx.ml.classes import best_label, class_labels
from primserve.formats.onnx.ml.linear import linear_scores
from primserve.formats.onnx.ml.scores import both_classes, post_transform, transformed
from primserve.formats.onnx.node import Node, converts
from primserve.graph.ops.binary import Power
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.classical import PairwiseCoupling
from primserve.graph.ops.eltwise import Exp, Sigmoid, Sqrt, Tanh
from primserve.graph.ops.indexing import Gather, Slice
from primserve.graph.ops.layout import Concat, reshape, transpose
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.reduction import ReduceSum
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import Array

# A distance that comes from a product is off by a few roundings of the squared norms. While gamma
# times those stays below this, f32 keeps the RBF kernel within 1e-5.
_LARGEST_F32_EXPONENT = 32

# LIBSVM keeps a pair's probability this far from 0 and 1.
_LEAST_PROBABILITY = 1e-7


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Between each row of a and each row of b, without a tensor of all their differences."""
    a_norms, b_norms = (apply(ReduceSum((1,), keep_dims=True), multiply(x, x)) for x in (a, b))
    products = apply(MatMul(), a, multiply(transpose(b, (1, 0)), -2))
    return maximum(add(add(products, transpose(b_norms, (1, 0))), a_norms), 0)


@converts("com.microsoft.CDist")
def _distances(node: Node) -> Tensor:
    a, b = (apply(TypeCast("f64"), node.ranked(index, 2, 2)) for index in range(2))
    squares = _squared_distances(a, b)
    is_squared = node.choice("metric", "sqeuclidean", "euclidean") == "sqeuclidean"
    return apply(TypeCast(node[0].dtype), squares if is_squared else apply(Sqrt(), squares))


def _radial(x: Tensor, vectors: Array, gamma: float) -> Tensor:
    # Distances are the same from any origin, and the norms are smallest from the vectors' mean.
    with np.errstate(all="ignore"):
        origin = vectors.mean(0)
        centred = vectors.astype(np.float64) - origin
        is_mild = gamma * np.square(centred).sum(1).max() <= _LARGEST_F32_EXPONENT
    dtype = x.dtype if is_mild else "f64"
    rows = subtract(apply(TypeCast(dtype), x), constant(origin, dtype))
    exponents = multiply(_squared_distances(rows, constant(centred, dtype)), -gamma)
    return apply(Exp(), apply(TypeCast(x.dtype), exponents))


def _kernel_values(node: Node, x: Tensor, count: int) -> Tensor:
    """The kernel function of each sample and each of `count` support vectors."""
    vectors = matrix("support_vectors", listed(node, "support_vectors"), count)
    node.check.equal("the number of features", x.shape[1], vectors.shape[1])
    kind = node.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    parameters = listed(node, "kernel_params").tolist() or [0, 0, 0]
    node.check.equal("the number of kernel_params", len(parameters), 3)
    gamma, offset, degree = parameters
    if kind == "RBF":
        return _radial(x, vectors, gamma)
    products = apply(MatMul(), x, constant(vectors.T, x.dtype))
    if kind == "LINEAR":
        return products
    shifted = add(multiply(products, gamma), offset)
    if kind == "SIGMOID":
        return apply(Tanh(), shifted)
    return apply(Power(), shifted, constant(degree, x.dtype))


def _without_vectors(node: Node, count: int) -> Tensor:
    """The scores of a model that has weights in place of support vectors."""
    node.ignore("kernel_type", "kernel_params", "support_vectors")
    weights = matrix("coefficients", listed(node, "coefficients"), count)
    return linear_scores(node, feature_rows(node), weights, listed(node, "rho")[:1])


@converts_ml("SVMRegressor")
def _regressor(node: Node) -> Tensor:
    post_transform(node)  # ONNX Runtime applies none
    if count := node.attribute("n_supports", 0):
        weights = matrix("coefficients", listed(node, "coefficients"), 1)
        kernels = _kernel_values(node, feature_rows(node), count)
        score = linear_scores(node, kernels, weights, listed(node, "rho"))
    else:
        score = _without_vectors(node, 1)
    return where(less(0, score), 1, -1) if node.flag("one_class") else score


def _columns(x: Tensor, columns: list[int]) -> Tensor:
    return apply(Gather(1), x, constant(columns, "s32"))


def _margins(node: Node, counts: list[int]) -> Tensor:
    """For each pair of classes i < j, a score that is positive where i wins."""
    classes, rho = len(counts), listed(node, "rho")
    node.check.that(classes > 1 and min(counts) >= 0, "expected vectors of two classes or more")
    node.check.equal("the length of rho", len(rho), math.comb(classes, 2))
    kernels = _kernel_values(node, feature_rows(node), sum(counts))
    # A class's vectors have a row of coefficients for each other class.
    weights = matrix("coefficients", listed(node, "coefficients"), classes - 1)
    node.check.equal("the coefficients in a row", weights.shape[1], sum(counts))
    if classes == 2:
        return linear_scores(node, kernels, weights, rho)
    sums = [
        linear_scores(node, apply(Slice(1, start, end), kernels), weights[:, start:end], rho[:0])
        for start, end in pairwise(accumulate(counts, initial=0))
    ]
    shares, pairs = apply(Concat(1), *sums), [*combinations(range(classes), 2)]
    first = _columns(shares, [i * (classes - 1) + j - 1 for i, j in pairs])
    second = _columns(shares, [j * (classes - 1) + i for i, j in pairs])
    return add(add(first, second), constant(rho))


def _votes(margins: Tensor, classes: int) -> Tensor:
    """How many pairs each class wins, less a number that is the same for all."""
    pairs = {pair: column for column, pair in enumerate(combinations(range(classes), 2))}
    contests = [(i, j) for i in range(classes) for j in range(classes) if i != j]
    outcomes = where(less(0, margins), 1, -1)
    outcomes = _columns(outcomes, [pairs[min(each), max(each)] for each in contests])
    wins = multiply(outcomes, constant([1 if i < j else -1 for i, j in contests], "f32"))
    return apply(ReduceSum((2,)), reshape(wins, (margins.shape[0], classes, classes - 1)))


@converts_ml("SVMClassifier")
def _classifier(node: Node) -> tuple[Tensor, Tensor]:
    labels, transform = class_labels(node, "classlabels_ints"), post_transform(node)
    counts = listed(node, "vectors_per_class", "INTS")
    slopes, offsets = listed(node, "prob_a"), listed(node, "prob_b")
    if not counts.any():
        scores = _without_vectors(node, len(labels))
        return best_label(labels, scores), transformed(scores, transform)
    check_lengths(classlabels=labels, vectors_per_class=counts)
    margins = _margins(node, counts.tolist())
    label = best_label(labels, _votes(margins, len(labels)))
    if slopes.size or offsets.size:
        check_lengths(rho=listed(node, "rho"), prob_a=slopes, prob_b=offsets)
        wins = apply(Sigmoid(), subtract(multiply(margins, constant(-slopes)), constant(offsets)))
        wins = clip(wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return label, transformed(apply(PairwiseCoupling(len(labels)), wins), transform)
    if len(labels) == 2:
        return label, both_classes(margins, transform, is_probability=transform != "NONE")
    return label, transformed(margins, transform)
