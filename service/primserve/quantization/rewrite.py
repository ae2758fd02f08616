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
from primserve.graph.ops.indexing import Gather
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.pooling import Pool
from primserve.graph.ops.quantization import DEQUANTIZER, QuantizeByRange, quantizer
from primserve.graph.tensor import SMALL, Tensor, apply, apply_all, constant
from primserve.native import Array

# The minimum and maximum that calibration saw in each tensor.
Ranges = Mapping[Tensor, tuple[float, float]]

# With fewer weights, quantising a layer's input costs more time than int8 saves.
_LEAST_WEIGHTS = 128


def _weights_of(layer: Tensor) -> Tensor:
    return layer.inputs[0 if isinstance(layer.op, Gather) else 1]


def _could_be_int8(tensor: Tensor, is_static: bool) -> bool:
    if isinstance(tensor.op, Gather):
        # An embedding. A small table may hold positions or other exact values.
        table = _weights_of(tensor)
        return table.dtype == "f32" and table.rank > 1 and dims.estimate(table.size) > SMALL
    # Dynamic quantisation has a scale for each row, which a convolution cannot apply.
    is_gemm = isinstance(tensor.op, (MatMul, Convolution) if is_static else MatMul)
    return is_gemm and dims.estimate(_weights_of(tensor).size) >= _LEAST_WEIGHTS


def layers(graph: Graph, is_static: bool) -> list[Tensor]:
    """Returns the layers that could run in int8."""
    return [
        each
        for each in graph.tensors()
        if _could_be_int8(each, is_static)
        and _weights_of(each).is_constant
        and np.isfinite(_weights_of(each).value).all()
    ]


def rounded_inputs(graph: Graph, chosen: Collection[Tensor]) -> set[Tensor]:
    """The tensors whose ranges a static model needs."""
    gemms = (each for each in chosen if not isinstance(each.op, Gather))
    return _stored_as_int8(graph, chosen) | {each.inputs[0] for each in gemms}


def _before_activation(tensor: Tensor) -> Tensor:
    return tensor.inputs[0] if isinstance(tensor.op, ReLU | Clamp) else tensor


def _stored_as_int8(graph: Graph, chosen: Collection[Tensor]) -> set[Tensor]:
    """Returns the tensors that pass between int8 convolutions, and are int8 for all their readers.

    A transformer's residual stream has outliers, so a MatMul quantises only its own copy.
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


def _pair_sums(weights: Array, axis: int) -> Array:
    """Returns |sum| of each pair of weights that the int8 kernel multiplies in one instruction."""
    pairs = np.add.reduceat(weights, range(0, weights.shape[axis], 2), axis, np.float64)
    return np.abs(pairs)


def rounded_weights(layer: Tensor) -> Tensor:
    """Quantises weights symmetrically, with a scale for each output channel or table entry."""
    weights, op = _weights_of(layer), layer.op
    axis = op.axis if isinstance(op, Gather) else weights.rank - 1 if isinstance(op, MatMul) else 0
    others = tuple(each for each in range(weights.rank) if each != axis)
    values = weights.value  # each read loads them again
    reach = np.abs(values).max(others, keepdims=True)
    if not isinstance(op, Gather):
        # Scale so that no pair of weights sums to more than 128. That costs half a bit, and saves
        # the kernel the corrections that it needs where 16-bit sums could overflow.
        pairs = _pair_sums(values, axis - 1 if isinstance(op, MatMul) else 1)
        reach = np.maximum(reach, pairs.max(others, keepdims=True))
    steps = reach / np.float32(127)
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
    """Copies the graph with these layers quantised, dynamically if there are no ranges."""
    shared = _stored_as_int8(graph, weights) if ranges else set()
    copies = {each: each for each in graph.inputs}

    @cache
    def rounded(tensor: Tensor) -> Tensor:
        result = _rounded(copies[tensor], ranges[tensor] if ranges else None)
        name_results(f"{tensor.name}.int8", result)
        return result

    for tensor in graph.tensors():
        inputs = [rounded(each) if each in shared else copies[each] for each in tensor.inputs]
        if tensor in weights and isinstance(tensor.op, Gather):
            inputs[0] = replace(weights[tensor])
        elif tensor in weights:
            inputs[:2] = rounded(tensor.inputs[0]), replace(weights[tensor])
        copies.setdefault(tensor, replace(tensor, inputs=tuple(inputs)))
    outputs = {name: copies[each] for name, each in graph.outputs.items()}
    return replace(graph, outputs=outputs, binders=[copies[each] for each in graph.binders])
