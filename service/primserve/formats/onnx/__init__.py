"""ONNX import. Each operator is rewritten onto the graph's own ops."""

from primserve.formats.onnx.importer import list_ops, read

__all__ = ["list_ops", "read"]
