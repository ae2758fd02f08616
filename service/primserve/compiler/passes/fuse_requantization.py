"""Keeps activations in int8 from one primitive to the next.

Arithmetic and pooling absorb the Dequantize before them, and a Quantize is fused into its producer.
"""

from collections import Counter

from primserve.compiler.passes.arrange_quantization import is_per_tensor
from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Arithmetic
from primserve.graph.ops.fused import Quantized, unwrapped
from primserve.graph.ops.pooling import AvgPool, MaxPool
from primserve.graph.ops.quantization import (
    DEQUANTIZER,
    INT8_TYPES,
    DynamicDequantize,
    DynamicQuantize,
    parameter_roles,
)
from primserve.graph.tensor import Tensor


def _reading_int8(tensor: Tensor, sides: tuple[str, ...]) -> Tensor | None:
    sources, rest = tensor.inputs[: len(sides)], tensor.inputs[len(sides) :]
    if not all(each.op == DEQUANTIZER and is_per_tensor(each) for each in sources):
        return None
    integers = [each.inputs[0] for each in sources]
    if integers[0].dtype != integers[-1].dtype:
        return None
    named = {
        role: parameter
        for side, each in zip(sides, sources, strict=True)
        for role, parameter in zip(parameter_roles(side, 2), each.inputs[1:], strict=False)
    }
    inputs = (*integers, *rest, *named.values())
    return Tensor(Quantized(tensor.op, tuple(named)), inputs, "f32", tensor.shape)


def _writing_int8(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    producer, *parameters = tensor.inputs
    base = unwrapped(producer.op)
    reads_int8 = base is not producer.op and producer.inputs[0].dtype in INT8_TYPES
    if (
        uses[producer] != 1
        or not is_per_tensor(tensor)
        or not (reads_int8 or isinstance(base, Arithmetic))
    ):
        return None
    op = Quantized(producer.op, parameter_roles("dst", len(parameters)))
    return Tensor(op, (*producer.inputs, *parameters), tensor.dtype, tensor.shape, producer.name)


def _fuse(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    base = unwrapped(tensor.op)
    if isinstance(base, DynamicQuantize):
        return _writing_int8(tensor, uses)
    if isinstance(base, Arithmetic):
        return _reading_int8(tensor, ("src", "src_1"))
    # With a negative scale, the largest integer would stand for the smallest value.
    if type(base) in (AvgPool, MaxPool) and tensor.inputs[0].op == DEQUANTIZER:
        return (
            _reading_int8(tensor, ("src",))
            if (tensor.inputs[0].inputs[1].scalar or 0) > 0
            else None
        )
    return None


def _decompose(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    """Replaces a Quantize or Dequantize by plain arithmetic, where that is faster.

    Constants then fold, and per-channel scales avoid the slow reference implementation.
    """
    if isinstance(tensor.op, DynamicQuantize | DynamicDequantize) and (
        tensor.inputs[0].is_constant or not is_per_tensor(tensor)
    ):
        return tensor.op.decomposed(*tensor.inputs)
    return None


def fuse_requantization(graph: Graph) -> None:
    if any(tensor.dtype in INT8_TYPES for tensor in graph.tensors()):
        graph.rewrite(_fuse)
        graph.rewrite(_decompose)
