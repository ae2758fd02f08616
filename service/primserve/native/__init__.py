"""The library of primitives as Python objects, on NumPy arrays: see docs/library.md.

The names in `__all__` are public. No other package uses cffi.
"""

from primserve.native import operations
from primserve.native.attributes import Attributes, PostOp
from primserve.native.binding import Memory
from primserve.native.engine import Engine, PrimitiveInfo, Version, set_verbose, version
from primserve.native.library import MAX_POST_OPS, MAX_RANK, PrimitiveError
from primserve.native.memory import (
    ALL_FLOATS,
    COMPUTED_FLOATS,
    DTYPES,
    FLOATS,
    SMALL_TYPES,
    WIDER_TYPES,
    Array,
    MemoryDesc,
    allocate,
    dtype_name,
)
from primserve.native.plan import Plan
from primserve.native.primitive import Primitive, role
from primserve.native.stream import Stream

__all__ = [
    "ALL_FLOATS",
    "COMPUTED_FLOATS",
    "DTYPES",
    "FLOATS",
    "MAX_POST_OPS",
    "MAX_RANK",
    "SMALL_TYPES",
    "WIDER_TYPES",
    "Array",
    "Attributes",
    "Engine",
    "Memory",
    "MemoryDesc",
    "Plan",
    "PostOp",
    "Primitive",
    "PrimitiveError",
    "PrimitiveInfo",
    "Stream",
    "Version",
    "allocate",
    "dtype_name",
    "operations",
    "role",
    "set_verbose",
    "version",
]
