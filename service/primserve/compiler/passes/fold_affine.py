"""Folds a constant scale or shift per channel into the weights and bias before it, or after it.

That takes care of batch normalisation, of a MatMul's bias, of a norm's gamma and beta, and of the
learned affine that some mobile networks have after each activation.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Add, Binary, Divide, Multiply, Subtract
from primserve.graph.ops.convolution import Convolution, ConvTranspose, Filtered
from primserve.graph.ops.layout import Broadcast, reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.normalization import LayerNorm, RMSNorm
from primserve.graph.tensor import Tensor, apply, constant

# Folding reorders the arithmetic, which is harmless only for moderate values. A huge scale could
# overflow the weights, and a huge shift is a mask, or is meant to round what it is added to.
_LARGEST_FOLDED = 2**20

# A shift that centres its input keeps the next layer's sums small, and so their rounding errors.
# Only one of the order of an activation moves past those sums.
_LARGEST_FORWARD_SHIFT = 4


class _Step(NamedTuple):
    """op(x, operand), where the operand is a moderate constant."""

    op: Binary
    x: Tensor
    operand: Tensor

    @property
    def is_scale(self) -> bool:
        return isinstance(self.op, Multiply | Divide)

    def per_channel(self, axis: int) -> Tensor | None:
        """The operand as a vector, if it varies along that axis of x alone."""
        x, operand = self.x, self.operand
        aligned = (1,) * (x.rank - operand.rank) + operand.shape
        if not isinstance(x.shape[axis], int) or operand.size != aligned[axis]:
            return None
        size = np.abs(operand.value)
        least = 1 / _LARGEST_FOLDED if isinstance(self.op, Divide) else 0
        if not ((least <= size) & (size <= _LARGEST_FOLDED)).all():
            return None
        return apply(Broadcast((x.shape[axis],)), reshape(operand, [operand.size]))


def _steps(tensor: Tensor) -> Iterator[_Step]:
    if isinstance(op := tensor.op, Add | Subtract | Multiply | Divide):
        for x, operand in (tensor.inputs, tensor.inputs[::-1])[: 1 + op.commutes]:
            if operand.is_constant and x.shape == tensor.shape:
                yield _Step(type(op)(), x, operand)


def _scaled_filters(op: Binary, weights: Tensor, groups: int, axis: int, vector: Tensor) -> Tensor:
    """Axis 0 of the weights has the channels of all groups, and axis 1 those of one group."""
    grouped = reshape(weights, (groups, weights.shape[0] // groups, *weights.shape[1:]))
    spread = (groups, 1, -1) if axis else (groups, -1, 1)
    scaled = apply(op, grouped, reshape(vector, spread + (1,) * (weights.rank - 2)))
    return reshape(scaled, weights.shape)


def _fold_back(step: _Step) -> Tensor | None:
    op = step.x.op
    if not isinstance(op, Convolution | ConvTranspose | MatMul | LayerNorm | RMSNorm):
        return None
    x, *parameters = step.x.inputs
    vector = step.per_channel(1 if isinstance(op, Filtered) else -1)
    # A shift changes only the bias, so the weights need not be constant.
    if vector is None or not all(each.is_constant for each in parameters[not step.is_scale :]):
        return None
    zeros = constant(np.zeros(vector.value.shape), "f32")
    if isinstance(op, LayerNorm | RMSNorm):
        parameters = parameters or [constant(zeros.value + 1)]
    if isinstance(op, RMSNorm):
        return apply(op, x, apply(step.op, parameters[0], vector)) if step.is_scale else None
    if isinstance(op, LayerNorm):
        op = replace(op, use_affine=True)
    weights, bias, *_ = *parameters, zeros
    if step.is_scale and isinstance(op, Filtered):
        axis = int(isinstance(op, ConvTranspose))
        weights = _scaled_filters(step.op, weights, op.groups, axis, vector)
    elif step.is_scale:
        weights = apply(step.op, weights, vector)
    return apply(op, x, weights, apply(step.op, bias, vector))


def _shifted_bias(layer: Tensor, step: _Step, shift: Tensor) -> Tensor | None:
    """The bias that stands for a shift of a convolution's input."""
    op, (_, weights, *bias) = layer.op, layer.inputs
    assert isinstance(op, Convolution)
    # Padding is not shifted. Without a scale before it, the shift may have been exact.
    is_rounded = any(each.is_scale for each in _steps(step.x))
    is_padded = any(each != 0 for each in op.pads_begin + op.pads_end)
    if is_padded or not is_rounded or np.abs(shift.value).max() > _LARGEST_FORWARD_SHIFT:
        return None
    outputs, inputs, *_ = dims.static(weights.shape)
    filters = weights.value.reshape(op.groups, outputs // op.groups, inputs, -1)
    if not np.isfinite(filters).all():
        return None
    sums = (filters.sum(3, np.float64) * shift.value.reshape(op.groups, 1, inputs)).sum(2)
    old = bias[0] if bias else constant(0, "f32")
    return apply(step.op, old, constant(sums.ravel(), "f32"))


def _fold_forward(layer: Tensor, uses: Counter[Tensor]) -> Tensor:
    op = layer.op
    assert isinstance(op, Convolution)
    while all(each.is_constant for each in layer.inputs[1:]) and uses[layer.inputs[0]] == 1:
        x, weights, *bias = layer.inputs
        step = next(_steps(x), None)
        if step is None or (vector := step.per_channel(1)) is None:
            break
        if step.is_scale:
            weights = _scaled_filters(step.op, weights, op.groups, 1, vector)
        elif shifted := _shifted_bias(layer, step, vector):
            bias = [shifted]
        else:
            break
        layer = apply(op, step.x, weights, *bias)
    return layer


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    if isinstance(tensor.op, Convolution):
        return _fold_forward(tensor, uses)
    folded = (_fold_back(step) for step in _steps(tensor) if uses[step.x] == 1)
    return next(filter(None, folded), None)


def fold_affine(graph: Graph) -> None:
    graph.rewrite(_rule)
