"""Runs a 1x1 convolution on the smaller side of an upsampling or of an average pooling.

One mixes only channels and the other only pixels, and both are linear, so they commute.
"""

from collections import Counter
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, pairwise

from primserve.graph import dims
from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Add
from primserve.graph.ops.convolution import Convolution
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import Concat
from primserve.graph.ops.pooling import AvgPool
from primserve.graph.ops.resampling import Interpolate
from primserve.graph.tensor import Tensor, apply

# Resizing or pooling one more value takes about as long as this many multiply-adds.
_FEWEST_CHANNELS = 48


def _is_pointwise(tensor: Tensor) -> bool:
    if not isinstance(op := tensor.op, Convolution):
        return False
    weights = tensor.inputs[1]
    is_unit = {op.groups, *op.strides, *weights.shape[2:]} == {1}
    return is_unit and {*op.pads_begin, *op.pads_end} == {0} and weights.is_constant


def _is_much_smaller(small: Tensor, large: Tensor) -> bool:
    return 2 * dims.estimate(small.size) <= dims.estimate(large.size)


def _pool_first(tensor: Tensor, pool: AvgPool, uses: Counter[Tensor]) -> Tensor | None:
    (layer,) = tensor.inputs
    # The zeros of any padding would get the bias.
    if not _is_pointwise(layer) or uses[layer] != 1 or {*pool.pads_begin, *pool.pads_end} != {0}:
        return None
    x, weights, *bias = layer.inputs
    if not _is_much_smaller(tensor, layer) or dims.estimate(weights.shape[0]) < _FEWEST_CHANNELS:
        return None
    return apply(layer.op, apply(pool, x), weights, *bias)


def _upsample_last(layer: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    """The input may join upsampled parts with others, as the neck of a detector does."""
    x, weights, *bias = layer.inputs
    parts = x.inputs if x.op == Concat(1) else (x,)
    upsampled = [
        type(part.op) is Interpolate
        and uses[part] == uses[x] == 1
        and dims.estimate(part.shape[1]) >= _FEWEST_CHANNELS
        and _is_much_smaller(part.inputs[0], part)
        for part in parts
    ]
    if not any(upsampled) or not all(isinstance(part.shape[1], int) for part in parts):
        return None
    bounds = pairwise(accumulate(dims.static(part.shape[1] for part in parts), initial=0))
    filters = [apply(Slice(1, *each), weights) for each in bounds]
    terms = []
    if rest := [index for index, is_moved in enumerate(upsampled) if not is_moved]:
        joined = (apply(Concat(1), *(each[i] for i in rest)) for each in (parts, filters))
        terms.append(apply(layer.op, *joined, *bias))
    for part, own, is_moved in zip(parts, filters, upsampled, strict=True):
        if is_moved:
            small = apply(layer.op, part.inputs[0], own, *([] if terms else bias))
            terms.append(apply(part.op, small))
    # The join has required the parts' sizes to be equal, though their expressions may differ.
    return reduce(partial(apply, Add()), (replace(term, shape=layer.shape) for term in terms))


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    if isinstance(tensor.op, AvgPool):
        return _pool_first(tensor, tensor.op, uses)
    return _upsample_last(tensor, uses) if _is_pointwise(tensor) else None


def shrink_pointwise(graph: Graph) -> None:
    graph.rewrite(_rule)
