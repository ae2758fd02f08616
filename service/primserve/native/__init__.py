"""The native library as Python objects. No other package uses cffi."""

from primserve.native import operations
from primserve.native.engine import Engine, PrimitiveInfo, Version, version
from primserve.native.library import MAX_POST_OPS, MAX_RANK, PrimitiveError
from primserve.native.memory import DTYPES, Array, MemoryDesc, allocate, dtype_name
from primserve.native.plan import Plan
from primserve.native.primitive import PostOp, Primitive, role

__all__ = [
    "DTYPES",
    "MAX_POST_OPS",
    "MAX_RANK",
    "Array",
    "Engine",
    "MemoryDesc",
    "Plan",
    "PostOp",
    "Primitive",
    "PrimitiveError",
    "PrimitiveInfo",
    "Version",
    "allocate",
    "dtype_name",
    "operations",
    "role",
    "version",
]
