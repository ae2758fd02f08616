"""Linear models."""

from primserve.formats.onnx.maths import add
from primserve.formats.onnx.ml.attributes import as_f32, converts_ml, feature_rows, listed, matrix
from primserve.formats.onnx.ml.classes import best_label, class_labels, label_by_threshold
from primserve.formats.onnx.ml.scores import both_classes, post_transform, transformed
from primserve.formats.onnx.node import Node
from primserve.graph.ops.matmul import MatMul
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import Array


def linear_scores(node: Node, x: Tensor, weights: Array, intercepts: Array) -> Tensor:
    """`weights` has a row for each score."""
    node.check.equal("the number of features", x.shape[1], weights.shape[1])
    node.check.equal("the number of intercepts", len(intercepts), len(weights), 1, 0)
    scores = apply(MatMul(), x, constant(weights.T, x.dtype))
    return as_f32(add(scores, constant(intercepts, x.dtype)) if intercepts.size else scores)


@converts_ml("LinearRegressor")
def _linear_regressor(node: Node) -> Tensor:
    weights = matrix("coefficients", listed(node, "coefficients"), node.attribute("targets", 1))
    scores = linear_scores(node, feature_rows(node), weights, listed(node, "intercepts"))
    return transformed(scores, post_transform(node))


@converts_ml("LinearClassifier")
def _linear_classifier(node: Node) -> tuple[Tensor, Tensor]:
    node.ignore("multi_class")  # how the model was trained
    labels, intercepts = class_labels(node, "classlabels_ints"), listed(node, "intercepts")
    weights = matrix("coefficients", listed(node, "coefficients"), len(intercepts) or len(labels))
    scores = linear_scores(node, feature_rows(node), weights, intercepts)
    transform = post_transform(node)
    if (len(weights), len(labels)) == (1, 2):
        return label_by_threshold(labels, scores, 0), both_classes(scores, transform, True)
    node.check.equal("the number of labels", len(labels), len(weights))
    return best_label(labels, scores), transformed(scores, transform)
