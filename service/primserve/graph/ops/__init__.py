"""The ops, by family. Importing this package fills the registry."""

from primserve.graph.ops import (  # noqa: F401
    activation_gradients,
    binary,
    convolution,
    eltwise,
    indexing,
    layout,
    markers,
    matmul,
    normalization,
    normalization_gradients,
    pooling,
    prelu,
    quantization,
    recurrent,
    reduction,
    resampling,
)
