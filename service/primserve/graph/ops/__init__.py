"""The ops, by family. Importing this package fills the registry."""

from primserve.graph.ops import (
    binary,
    deconvolution,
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
    "deconvolution",
    "eltwise",
    "indexing",
    "layout",
    "matmul",
    "normalization",
    "reduction",
    "window",
]
