"""ONNX import. Each operator is rewritten onto the graph's own ops."""

from primserve.formats.onnx.importer import read_onnx

__all__ = ["read_onnx"]
