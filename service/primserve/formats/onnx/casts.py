"""ONNX's conversions. Unlike ours, they round toward zero, and integers wrap."""

import numpy as np

from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.maths import add, less, modulo, subtract, where
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.ratios import as_extents
from primserve.graph.ops.cast import TypeCast, widened
from primserve.graph.ops.eltwise import Ceil, Floor
from primserve.graph.tensor import Tensor, apply
from primserve.native import DTYPES, FLOATS

NARROW_INTEGERS = ("s32", "s16", "s8", "u8")


def cast(x: Tensor, dtype: str) -> Tensor:
    if dtype in (x.dtype, "boolean", *FLOATS):
        return widened(apply(TypeCast(dtype), x))
    if dtype in ("s32", "s64") and not x.is_constant and (known := as_extents(x, truncate=True)):
        x = known
    elif x.dtype == "f32":
        x = where(less(x, 0), apply(Ceil(), x), apply(Floor(), x))
    elif not np.can_cast(DTYPES[x.dtype], DTYPES[dtype]):
        limits = np.iinfo(DTYPES[dtype])
        x = modulo(subtract(apply(TypeCast("s64"), x), limits.min), 2**limits.bits)
        x = add(x, limits.min)
    return apply(TypeCast(dtype), x)


@converts("Cast", "CastLike")
def _cast(node: Node) -> Tensor:
    dtype = node.input_types[1] if node.optional(1) else dtype_of(node.attribute("to", 0))
    node.result_floats[0] = dtype
    return node[0] if dtype == node.input_types[0] else cast(node[0], dtype)
