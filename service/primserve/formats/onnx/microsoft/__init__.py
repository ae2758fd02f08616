"""Converters for com.microsoft, the operators that ONNX Runtime's tools write.

Each is spelled out in the ops that a plain export would have, so the same passes speed up both.
"""

from primserve.formats.onnx.microsoft import (  # noqa: F401
    attention,
    blocks,
    decoders,
    layers,
    norms,
    quantized,
)
