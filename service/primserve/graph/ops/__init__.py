"""The ops, by family. Importing this package fills the registry."""

from primserve.graph.ops import (  # noqa: F401
    activation_gradients,
    binary,
    cast,
    convolution,
    convolution_gradients,
    eltwise,
    indexing,
    layout,
    markers,
    matmul,
    normalization,
    normalization_gradients,
    pooling,
    pooling_gradients,
    prelu,
    quantization,
    recurrent,
    reduction,
    resampling,
    softmax,
)
