"""The ops, by family. Importing this package fills the registry."""

from primserve.graph.ops import (
    binary,
    eltwise,
    indexing,
    layout,
    matmul,
    normalization,
    reduction,
    window,
)

__all__ = [
    "binary",
    "eltwise",
    "indexing",
    "layout",
    "matmul",
    "normalization",
    "reduction",
    "window",
]
