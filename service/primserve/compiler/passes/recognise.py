"""Finds the ops that exporters spell out as arithmetic."""

import math
from collections import Counter
from dataclasses import replace
from itertools import permutations

from primserve.compiler.passes.patterns import Pattern, factors, matches, near, scaled
from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Add, Divide, Multiply, NotEqual, Select, Subtract
from primserve.graph.ops.eltwise import GELU, Erf, Pow, Reciprocal, Sigmoid, Sqrt, Swish, Tanh
from primserve.graph.ops.normalization import LayerNorm, RMSNorm
from primserve.graph.ops.reduction import ReduceMean
from primserve.graph.ops.softmax import SoftMax
from primserve.graph.tensor import Tensor, apply


def _is_multiple(tensor: Tensor, number: float, x: Tensor) -> bool:
    (total, base), (own, own_base) = scaled(tensor), scaled(x)
    return base is own_base and near(total, number * own)


def _is_tanh_argument(tensor: Tensor, x: Tensor) -> bool:
    """sqrt(2 / pi) (x + 0.044715 x^3)"""
    number, inner = scaled(tensor)
    for found in matches(inner, (Add, "x", "term"), {"x": x}):
        weight, cube = scaled(found["term"])
        is_cube = factors(cube) == (1, [x] * 3) or (cube.op, cube.inputs) == (Pow(3.0), (x,))
        if is_cube and near(weight, 0.044715) and near(number, math.sqrt(2 / math.pi)):
            return True
    return False


def _gelu(tensor: Tensor) -> Tensor | None:
    number, tensors = factors(tensor)
    if len(tensors) != 2 or not near(number, 0.5):
        return None
    for x, gate in permutations(tensors):
        if any(
            _is_multiple(m["u"], math.sqrt(0.5), x) for m in matches(gate, (Add, (Erf, "u"), 1))
        ):
            return apply(GELU(), x)
        if any(_is_tanh_argument(m["u"], x) for m in matches(gate, (Add, (Tanh, "u"), 1))):
            return apply(GELU("gelu_tanh"), x)
    return None


def _swish(tensor: Tensor) -> Tensor | None:
    for found in matches(tensor, (Multiply, "x", (Sigmoid, "x"))):
        return apply(Swish(), found["x"])
    return None


def _layer_norm(tensor: Tensor) -> Tensor | None:
    if not isinstance(tensor.op, Divide):
        return None
    mean = ReduceMean((tensor.rank - 1,), keep_dims=True)
    centred: Pattern = (Subtract, "x", (mean, "x"))
    for square in ((Pow(2.0), centred), (Multiply, centred, centred)):
        for found in matches(tensor, (Divide, centred, (Sqrt, (Add, (mean, square), "epsilon")))):
            if (epsilon := found["epsilon"].scalar) is not None:
                return apply(
                    LayerNorm(use_affine=False, keep_stats=False, epsilon=epsilon), found["x"]
                )
    return None


def _rms_norm(tensor: Tensor) -> Tensor | None:
    mean = ReduceMean((tensor.rank - 1,), keep_dims=True)
    for square in ((Pow(2.0), "x"), (Multiply, "x", "x")):
        power: Pattern = (Add, (mean, square), "epsilon")
        root: Pattern = (Sqrt, power)
        inverses: list[Pattern] = [(Divide, 1, root), (Reciprocal, root), (Pow(-0.5), power)]
        for form in ((Divide, "x", root), *((Multiply, "x", each) for each in inverses)):
            for found in matches(tensor, form):
                if (epsilon := found["epsilon"].scalar) is not None:
                    return apply(RMSNorm(epsilon=epsilon), found["x"])
    return None


def _softmax_without_nan(tensor: Tensor) -> Tensor | None:
    for found in matches(tensor, (Select, (NotEqual, "y", "y"), 0, "y")):
        if isinstance(softmax := found["y"].op, SoftMax):
            return apply(replace(softmax, mode="inf_as_zero"), *found["y"].inputs)
    return None


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    if tensor.dtype != "f32" or not isinstance(tensor.op, Multiply | Divide | Select):
        return None
    finders = (_gelu, _swish, _layer_norm, _rms_norm, _softmax_without_nan)
    found = next(filter(None, (each(tensor) for each in finders)), None)
    # A scalar of higher rank would have changed the shape.
    return found if found and found.shape == tensor.shape else None


def recognise(graph: Graph) -> None:
    graph.rewrite(_rule)
