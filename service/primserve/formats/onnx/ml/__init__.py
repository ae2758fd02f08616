"""The domain ai.onnx.ml. Where its specification is vague, ONNX Runtime's behaviour decides."""

from primserve.formats.onnx.ml import linear, preprocessing, svm, trees  # noqa: F401
from primserve.formats.onnx.ml.classes import labels_of_outputs

__all__ = ["labels_of_outputs"]
