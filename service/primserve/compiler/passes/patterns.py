"""A small language for finding subgraphs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from primserve.graph.op import Op
from primserve.graph.ops.binary import Binary, Divide, Multiply
from primserve.graph.tensor import Tensor

# A name captures a tensor, and must be the same one each time. A number is a scalar constant.
# A tuple is an op, or a class of op, followed by patterns for its inputs.
Pattern = str | float | tuple[Any, ...]
Captures = dict[str, Tensor]


def near(value: float | None, expected: float) -> bool:
    """Whether the values are equal, apart from one or two roundings to f32."""
    return value is not None and math.isclose(value, expected, rel_tol=1e-6)


def matches(tensor: Tensor, pattern: Pattern, found: Captures | None = None) -> Iterator[Captures]:
    """Each way in which the pattern fits. The inputs of a commutative op fit in either order."""
    found = found or {}
    if isinstance(pattern, str):
        if found.get(pattern, tensor) is tensor:
            yield {**found, pattern: tensor}
    elif not isinstance(pattern, tuple):
        if near(tensor.scalar, pattern):
            yield found
    elif _is(tensor.op, pattern[0]) and len(tensor.inputs) == len(pattern) - 1:
        yield from _all_match(tensor.inputs, pattern[1:], found)
        if isinstance(tensor.op, Binary) and tensor.op.commutes:
            yield from _all_match(tensor.inputs[::-1], pattern[1:], found)


def _is(op: Op, wanted: Op | type[Op]) -> bool:
    return isinstance(op, wanted) if isinstance(wanted, type) else op == wanted


def _all_match(
    tensors: Sequence[Tensor], patterns: Sequence[Pattern], found: Captures
) -> Iterator[Captures]:
    if not tensors:
        yield found
        return
    for more in matches(tensors[0], patterns[0], found):
        yield from _all_match(tensors[1:], patterns[1:], more)


def factors(tensor: Tensor, depth: int = 2) -> tuple[float, list[Tensor]]:
    """Splits nested multiplications into one scalar factor and a list of tensors."""
    if (value := tensor.scalar) is not None:
        return value, []
    if depth and isinstance(tensor.op, Multiply):
        (a, left), (b, right) = (factors(each, depth - 1) for each in tensor.inputs)
        return a * b, left + right
    if depth and isinstance(tensor.op, Divide) and (divisor := tensor.inputs[1].scalar):
        number, tensors = factors(tensor.inputs[0], depth - 1)
        return number / divisor, tensors
    return 1.0, [tensor]


def scaled(tensor: Tensor) -> tuple[float, Tensor]:
    """Returns the product of a tensor's scalar factors, and the tensor without them."""
    total = 1.0
    while True:
        number, tensors = factors(tensor, 1)
        if len(tensors) != 1 or tensors[0] is tensor or tensors[0].shape != tensor.shape:
            return total, tensor
        total, tensor = total * number, tensors[0]
