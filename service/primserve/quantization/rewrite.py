"""Puts Quantize and Dequantize around chosen layers. The compiler makes int8 primitives of them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from primserve.graph import dims
from primserve.graph.graph import Graph, name_results
from primserve.graph.ops.binary import Add
from primserve.graph.ops.convolution import Convolution
from primserve.graph.ops.eltwise import Clamp, ReLU
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.pooling import Pool
from primserve.graph.ops.quantization import DEQUANTIZER, QuantizeByRange, quantizer
from primserve.graph.tensor import Tensor, apply, apply_all, constant

# The least and the most that calibration saw of each tensor.
Ranges = Mapping[Tensor, tuple[float, float]]

# Fewer weights than this save less than it costs to quantise their input.
_LEAST_WEIGHTS = 128


def layers(graph: Graph, is_static: bool) -> list[Tensor]:
    """Those that could be int8. A convolution has no rows, so its scale must be a fixed one."""
    return [
        each
        for each in graph.tensors()
        if (isinstance(each.op, MatMul) or (is_static and isinstance(each.op, Convolution)))
        and each.inputs[1].is_constant
        and dims.estimate(each.inputs[1].size) >= _LEAST_WEIGHTS
        and np.isfinite(each.inputs[1].value).all()
    ]


def _before_activation(tensor: Tensor) -> Tensor:
    return tensor.inputs[0] if isinstance(tensor.op, ReLU | Clamp) else tensor


def stored_as_bytes(graph: Graph, chosen: Collection[Tensor]) -> set[Tensor]:
    """The tensors that all their readers get rounded: what passes between int8 convolutions.

    A transformer's residual stream has outliers, so a MatMul rounds only its own copy.
    """
    convolutions = {each for each in chosen if isinstance(each.op, Convolution)}
    found = {each.inputs[0] for each in convolutions}
    for tensor in reversed(graph.tensors()):
        step = _before_activation(tensor)
        if tensor in found and isinstance(step.op, Add | Pool):
            sources = set(step.inputs)
            if all(each in found or _before_activation(each) in convolutions for each in sources):
                found |= sources
    return found - set(graph.outputs.values())


def rounded_weights(layer: Tensor) -> Tensor:
    """Symmetric, with a scale for each output channel."""
    weights = layer.inputs[1]
    axis = weights.rank - 1 if isinstance(layer.op, MatMul) else 0
    others = tuple(each for each in range(weights.rank) if each != axis)
    steps = np.abs(weights.value).max(others, keepdims=True) / np.float32(127)
    scales = constant(np.where(steps < np.finfo(np.float32).tiny, 1, steps), "f32")
    result = apply(DEQUANTIZER, constant(apply(quantizer("s8"), weights, scales).value), scales)
    name_results(weights.name, result)
    return result


def _rounded(x: Tensor, span: tuple[float, float] | None) -> Tensor:
    if span is None:
        return apply(DEQUANTIZER, *apply_all(QuantizeByRange(-1), x))
    low, high = min(span[0], 0), max(span[1], 0)
    scale = (high - low) / 255 or 1
    parameters = constant(scale, "f32"), constant(round(-low / scale), "u8")
    return apply(DEQUANTIZER, apply(quantizer("u8"), x, *parameters), *parameters)


def rewritten(
    graph: Graph, weights: Mapping[Tensor, Tensor], ranges: Ranges | None = None
) -> Graph:
    """A copy, in which these layers have these weights. Without ranges, each row finds its own."""
    shared = stored_as_bytes(graph, weights) if ranges else set()
    copies = {each: each for each in graph.inputs}

    @cache
    def rounded(tensor: Tensor) -> Tensor:
        result = _rounded(copies[tensor], ranges[tensor] if ranges else None)
        name_results(f"{tensor.name}.int8", result)
        return result

    for tensor in graph.tensors():
        inputs = [rounded(each) if each in shared else copies[each] for each in tensor.inputs]
        if tensor in weights:
            inputs[:2] = rounded(tensor.inputs[0]), replace(weights[tensor])
        copies.setdefault(tensor, replace(tensor, inputs=tuple(inputs)))
    return Graph(
        graph.inputs, {name: copies[each] for name, each in graph.outputs.items()}, graph.name
    )
