"""Folds a constant scale or shift per channel into the weights and bias before it.

That takes care of batch normalisation, of a MatMul's bias, and of a norm's gamma and beta.
"""

from collections import Counter
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Add, Multiply
from primserve.graph.ops.convolution import Convolution
from primserve.graph.ops.layout import Broadcast, reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.normalization import LayerNorm, RMSNorm
from primserve.graph.tensor import Tensor, apply, constant

# Folding reorders the arithmetic, which is harmless only for moderate values. A huge scale could
# overflow the weights, and a huge shift is a mask, or is meant to round what it is added to.
_LARGEST_FOLDED = 2**20


def _per_channel(operand: Tensor, layer: Tensor, axis: int) -> Tensor | None:
    """The operand as a vector, if it is a moderate constant that varies along the axis alone."""
    channels = layer.shape[axis]
    aligned = (1,) * (layer.rank - operand.rank) + operand.shape
    if not operand.is_constant or not isinstance(channels, int) or operand.size != aligned[axis]:
        return None
    if not (np.abs(operand.value) <= _LARGEST_FOLDED).all():
        return None
    return apply(Broadcast((channels,)), reshape(operand, [operand.size]))


def _absorb(layer: Tensor, operand: Tensor, is_scale: bool) -> Tensor | None:
    op = layer.op
    if not isinstance(op, Convolution | MatMul | LayerNorm | RMSNorm):
        return None
    x, *parameters = layer.inputs
    vector = _per_channel(operand, layer, 1 if isinstance(op, Convolution) else -1)
    # A shift changes only the bias, so the weights need not be constant.
    if vector is None or not all(each.is_constant for each in parameters[not is_scale :]):
        return None
    if isinstance(op, RMSNorm):
        return (
            apply(op, x, reduce(partial(apply, Multiply()), parameters, vector))
            if is_scale
            else None
        )
    zeros = constant(np.zeros(vector.value.shape), "f32")
    if isinstance(op, LayerNorm):
        op, parameters = replace(op, use_affine=True), parameters or [constant(zeros.value + 1)]
    weights, bias, *_ = *parameters, zeros
    if not is_scale:
        return apply(op, x, weights, apply(Add(), bias, vector))
    trailing = (1,) * (weights.rank - 1) if isinstance(op, Convolution) else ()
    weights = apply(Multiply(), weights, reshape(vector, vector.shape + trailing))
    return apply(op, x, weights, apply(Multiply(), bias, vector))


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    if not isinstance(tensor.op, Add | Multiply):
        return None
    for layer, operand in (tensor.inputs, tensor.inputs[::-1]):
        fits = uses[layer] == 1 and layer.shape == tensor.shape
        if fits and (folded := _absorb(layer, operand, isinstance(tensor.op, Multiply))):
            return folded
    return None


def fold_affine(graph: Graph) -> None:
    graph.rewrite(_rule)
