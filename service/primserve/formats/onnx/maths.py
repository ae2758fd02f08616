"""Short names for arithmetic in converters. A number or a size takes the tensor's type."""

from functools import partial

import numpy as np

from primserve.errors import UnsupportedError
from primserve.graph.dims import Dim, Expr
from primserve.graph.op import Op
from primserve.graph.ops import binary
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather, Range
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import DTYPES

Value = Tensor | Dim | float


def as_tensor(value: Value, dtype: str) -> Tensor:
    if isinstance(value, Expr):
        return apply(TypeCast(dtype), constant(np.array(value, object)))
    if isinstance(value, float) and DTYPES[dtype].kind in "iub" and not value.is_integer():
        raise UnsupportedError(f"arithmetic of {dtype} with the number {value:g} is not supported")
    return value if isinstance(value, Tensor) else constant(value, dtype)


def _alike(*values: Value) -> list[Tensor]:
    dtype = next((each.dtype for each in values if isinstance(each, Tensor)), "f32")
    return [as_tensor(each, dtype) for each in values]


def _binary(op: Op, a: Value, b: Value) -> Tensor:
    return apply(op, *_alike(a, b))


add = partial(_binary, binary.Add())
subtract = partial(_binary, binary.Subtract())
multiply = partial(_binary, binary.Multiply())
divide = partial(_binary, binary.Divide())
modulo = partial(_binary, binary.Mod())
maximum = partial(_binary, binary.Maximum())
minimum = partial(_binary, binary.Minimum())
equal = partial(_binary, binary.Equal())
less = partial(_binary, binary.Less())


def clip(x: Tensor, low: Value, high: Value) -> Tensor:
    return minimum(maximum(x, low), high)


def where(condition: Tensor, a: Value, b: Value) -> Tensor:
    return apply(binary.Select(), condition, *_alike(a, b))


def within(indices: Tensor, size: Dim) -> Tensor:
    """The indices as s64. A run is refused unless they all lie in [0, size)."""
    indices = apply(TypeCast("s64"), indices)
    # A gather checks its indices, but would count a negative one from the end.
    outside = minimum(indices, -size - 1)
    return apply(Gather(0), apply(Range(size)), where(less(indices, 0), outside, indices))
