"""A classifier's classes: the label that it predicts, and the names of its scores."""

import numpy as np

from primserve.errors import ModelError
from primserve.formats.onnx.maths import less
from primserve.formats.onnx.ml.attributes import converts_ml, listed
from primserve.formats.onnx.node import Node
from primserve.formats.onnx.schema import messages
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.reduction import TopK
from primserve.graph.tensor import Tensor, apply, apply_all, constant
from primserve.native import Array

# Exporters put these between a classifier's scores and the model's output.
_KEEP_COLUMNS = ("Identity", "Cast", "Normalizer")


def class_labels(node: Node, integers: str) -> Array:
    """`integers` is the operator's name for the attribute of integer labels."""
    strings, numbers = (
        listed(node, "classlabels_strings", "STRINGS"),
        listed(node, integers, "INTS"),
    )
    if bool(strings.size) == bool(numbers.size):
        raise ModelError(f"expected either classlabels_strings or {integers}")
    return strings if strings.size else numbers


def _labels_at(labels: Array, column: Tensor) -> Tensor:
    indices = apply(TypeCast("s64"), reshape(column, column.shape[:1]))
    is_index = np.array_equal(labels, np.arange(len(labels)))
    return indices if is_index else apply(Gather(), constant(labels), indices)


def best_label(labels: Array, scores: Tensor) -> Tensor:
    """The first of those with the highest score."""
    return _labels_at(labels, apply_all(TopK(1, axis=1), scores)[1])


def label_by_threshold(labels: Array, score: Tensor, threshold: float) -> Tensor:
    """The second of two labels where a column of scores exceeds the threshold."""
    return _labels_at(labels, less(threshold, score))


@converts_ml("ZipMap")
def _zip_map(node: Node) -> Tensor:
    """The scores stay a tensor, and `labels_of_outputs` gives the keys of the maps."""
    scores, labels = node.ranked(0, 1, 2), class_labels(node, "classlabels_int64s")
    node.check.equal("the number of scores for the labels", scores.shape[-1], len(labels))
    return reshape(scores, (1, len(labels))) if scores.rank == 1 else scores


def labels_of_outputs(graph: messages.GraphProto) -> dict[str, list[str]]:
    """The classes of each output that has a column for each."""
    found: dict[str, list[str]] = {}
    for node in graph.node:
        if node.op_type in _KEEP_COLUMNS and node.input and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
        # Without probabilities, the scores of an SVM belong to pairs of classes.
        has_pairs = node.op_type == "SVMClassifier" and not any(
            each.name == "prob_a" and each.floats for each in node.attribute
        )
        if node.domain != "ai.onnx.ml" or has_pairs:
            continue
        for name in node.output[node.op_type != "ZipMap" :]:
            for each in node.attribute:
                if each.name.startswith("classlabels_") and (each.strings or each.ints):
                    texts = [text.decode(errors="replace") for text in each.strings]
                    found[name] = texts or [*map(str, each.ints)]
    return {each.name: found[each.name] for each in graph.output if each.name in found}
