"""Finds the ops that exporters spell out as arithmetic."""

import math
from collections import Counter
from dataclasses import replace
from itertools import permutations

from primserve.compiler.passes.patterns import Pattern, factors, matches, near, scaled
from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Add, Divide, Multiply, NotEqual, Select, Subtract
from primserve.graph.ops.eltwise import (
    GELU,
    Clamp,
    Erf,
    HardSigmoid,
    HardSwish,
    Mish,
    Pow,
    Reciprocal,
    ScaledSwish,
    Sigmoid,
    SoftPlus,
    Sqrt,
    Swish,
    Tanh,
)
from primserve.graph.ops.normalization import LayerNorm, RMSNorm
from primserve.graph.ops.reduction import ReduceMean
from primserve.graph.ops.softmax import SoftMax
from primserve.graph.tensor import Tensor, apply


def _is_multiple(tensor: Tensor, number: float, x: Tensor) -> bool:
    (total, base), (own, own_base) = scaled(tensor), scaled(x)
    return base is own_base and near(total, number * own)


def _is_power(tensor: Tensor, weight: float, x: Tensor, exponent: int) -> bool:
    """Whether it is weight x^exponent, with the factors in any order."""
    number, power = scaled(tensor)
    if (power.op, power.inputs) == (Pow(float(exponent)), (x,)):
        return near(number, weight)
    products = (factors(power, depth) for depth in (exponent - 1, exponent))
    return any(near(number * more, weight) and each == [x] * exponent for more, each in products)


def _is_tanh_argument(tensor: Tensor, x: Tensor) -> bool:
    """sqrt(2 / pi) (x + 0.044715 x^3)"""
    number, inner = scaled(tensor)
    for found in matches(inner, (Add, "x", "term"), {"x": x}):
        if near(number, math.sqrt(2 / math.pi)) and _is_power(found["term"], 0.044715, x, 3):
            return True
    # The same with x factored out.
    for linear, rest in permutations(inner.inputs) if isinstance(inner.op, Multiply) else ():
        if number and _is_multiple(linear, math.sqrt(2 / math.pi) / number, x):
            terms = (found["term"] for found in matches(rest, (Add, 1, "term")))
            return any(_is_power(term, 0.044715, x, 2) for term in terms)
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
    for found in matches(tensor, (Multiply, "x", (Sigmoid, "u"))):
        x, (alpha, sources) = found["x"], factors(found["u"], 1)
        if found["u"] is x:
            return apply(Swish(), x)
        if sources == [x]:
            return apply(ScaledSwish(alpha), x)
    return None


def _mish(tensor: Tensor) -> Tensor | None:
    for found in matches(tensor, (Multiply, "x", (Tanh, (SoftPlus, "x")))):
        return apply(Mish(), found["x"])
    return None


def _hard_gate(tensor: Tensor) -> Tensor | None:
    """Hard sigmoid and hard swish, which older exporters write with ReLU6(x + 3) / 6."""
    for depth in (1, 2):
        number, tensors = factors(tensor, depth)
        for gate, *rest in permutations(tensors) if len(tensors) < 3 else ():
            sources = [m["x"] for m in matches(gate, (Clamp(0, 6), (Add, "x", 3)))]
            whole = near(number, 1 / 6)
            if isinstance(op := gate.op, HardSigmoid) and rest:
                sources = [*gate.inputs]
                whole = number == 1 and near(op.alpha, 1 / 6) and op.beta == 0.5
            if whole and sources and rest in ([], sources):
                return apply(HardSwish() if rest else HardSigmoid(1 / 6, 0.5), *sources)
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
    finders = (_gelu, _swish, _mish, _hard_gate, _layer_norm, _rms_norm, _softmax_without_nan)
    found = next(filter(None, (each(tensor) for each in finders)), None)
    # A scalar of higher rank would have changed the shape.
    return found if found and found.shape == tensor.shape else None


def recognise(graph: Graph) -> None:
    graph.rewrite(_rule)
