"""Memory descriptors, and aligned allocation."""

import contextlib
import mmap
import re
from collections.abc import Sequence
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from primserve.native.engine import Engine
from primserve.native.library import (
    Handle,
    PrimitiveError,
    call,
    constant,
    create,
    ffi,
    lib,
    new,
    text,
)

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "s64": np.dtype(np.int64),
    "s32": np.dtype(np.int32),
    "s16": np.dtype(np.int16),
    "s8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "boolean": np.dtype(np.bool_),
    "f64": np.dtype(np.float64),
    "u64": np.dtype(np.uint64),
    "u32": np.dtype(np.uint32),
    "u16": np.dtype(np.uint16),
    # Arrays of `str`, which only the host works on. No primitive takes them.
    "string": np.dtype(object),
    "f8e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e4m3fnuz": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f8e5m2fnuz": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "f8e8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "f4e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "s4": np.dtype(ml_dtypes.int4),
    "u4": np.dtype(ml_dtypes.uint4),
    "s2": np.dtype(ml_dtypes.int2),
    "u2": np.dtype(ml_dtypes.uint2),
}
# The floats that are computed in f32.
FLOATS = ("f32", "bf16", "f16")
ALL_FLOATS = (*FLOATS, "f64")
COMPUTED_FLOATS = ("f32", "f64")
# Types that the library lacks, each with one that holds its values. Arrays give a value one byte.
SMALL_TYPES = {
    **dict.fromkeys(("f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz", "f8e8m0", "f4e2m1"), "f32"),
    **{"s4": "s8", "u4": "u8", "s2": "s8", "u2": "u8"},
}
# For each type that is only stored, the one that ops compute on.
WIDER_TYPES = {"bf16": "f32", "f16": "f32", **SMALL_TYPES}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_DESC_TYPE = ffi.typeof("ps_memory_desc_t *")
_SIMPLE_FORMATS = {
    number
    for number, name in ffi.typeof("ps_memory_format_t").elements.items()
    if lib.ps_x <= number < lib.ps_byte_panels and len(re.findall(r"\d+", name)) <= 1
}
_HUGE_PAGE = 2 << 20


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Our name for a NumPy type, or NumPy's own for one that we lack."""
    return _NAMES.get(dtype) or str(dtype)


def allocate(size: int) -> Array:
    """Allocates page-aligned bytes that are unmapped with the array. Large ones use huge pages."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    try:
        region = mmap.mmap(-1, max(size + slack, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise PrimitiveError(f"cannot allocate {size} bytes", "out_of_memory") from error
    block = np.frombuffer(region, np.uint8)
    if not slack:
        return block[:size]
    with contextlib.suppress(OSError, AttributeError):  # only a hint, which some systems lack
        region.madvise(mmap.MADV_HUGEPAGE)
    start = -block.ctypes.data % _HUGE_PAGE
    return block[start : start + size]


class MemoryDesc:
    """A tensor's type, shape and layout. To the library, a scalar has shape [1]."""

    def __init__(self, source: Any = None) -> None:
        self.pointer = new(_DESC_TYPE) if source is None else ffi.new(_DESC_TYPE, source[0])

    @classmethod
    def strided(cls, dtype: str, shape: Sequence[int], strides: Sequence[int] = ()) -> Self:
        """Strides count elements. Without them the layout is row-major."""
        return cls._init(lib.ps_memory_desc_init_by_strides, dtype, shape, strides or ffi.NULL)

    @classmethod
    def named(cls, dtype: str, shape: Sequence[int], layout: str = "any") -> Self:
        """A format of the C API, such as `nchw` or `OIhw8i8o`. With `any`, a primitive chooses."""
        return cls._init(lib.ps_memory_desc_init, dtype, shape, constant(layout))

    @classmethod
    def of(cls, array: Array) -> Self:
        """The type, shape and layout that an array has."""
        strides = [stride // array.itemsize for stride in array.strides]
        return cls.strided(dtype_name(array.dtype), array.shape, strides)

    @classmethod
    def _init(cls, function: Any, dtype: str, shape: Sequence[int], layout: Any) -> Self:
        desc = cls()
        call(function, desc.pointer, len(shape) or 1, shape or (1,), constant(dtype), layout)
        return desc

    def on(self, engine: Engine) -> Handle:
        """The memory primitive descriptor."""
        function = lib.ps_memory_primitive_desc_create
        return create("primitive_desc", function, self.pointer, engine.handle)

    def byte_size(self, engine: Engine) -> int:
        return int(lib.ps_memory_primitive_desc_get_size(self.on(engine)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pointer.dims[0 : self.pointer.ndims])

    @property
    def dtype(self) -> str:
        return text(lib.ps_dt2str(self.pointer.data_type))

    @property
    def strides(self) -> tuple[int, ...] | None:
        """In elements. None for a layout that strides alone do not describe."""
        blocking, rank = self.pointer.layout_desc.blocking, self.pointer.ndims
        is_plain = list(blocking.block_dims[0:rank]) == [1] * rank and not blocking.offset_padding
        is_plain &= self.pointer.format not in (lib.ps_hwio_s8s8, lib.ps_hwigo_s8s8)
        return tuple(blocking.strides[0][0:rank]) if is_plain else None

    @property
    def is_padded(self) -> bool:
        padded = self.pointer.layout_desc.blocking.padding_dims
        return any(padded[axis] > size for axis, size in enumerate(self.shape))

    @property
    def layout(self) -> str:
        """The axes as letters, outermost first: `acdb` is channels last, and `Ab16a` blocked."""
        blocking = self.pointer.layout_desc.blocking
        shape, strides, blocks = self.shape, blocking.strides[0], blocking.block_dims
        if sum(block > 1 for block in blocks) > 1:
            return text(lib.ps_fmt_tag2str(self.pointer.format))
        order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
        outer = "".join(chr(ord("A" if blocks[axis] > 1 else "a") + axis) for axis in order)
        return outer + "".join(f"{blocks[a]}{chr(ord('a') + a)}" for a in order if blocks[a] > 1)

    def __repr__(self) -> str:
        layout = "any" if self.pointer.format == lib.ps_any else self.layout
        return f"<{self.dtype} {list(self.shape)} {layout}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MemoryDesc) and self._bytes() == other._bytes()

    def __hash__(self) -> int:
        return hash(self._bytes())

    def _bytes(self) -> bytes:
        """The descriptor's bytes, without the format tag if the strides determine the layout."""
        copy = ffi.new(_DESC_TYPE, self.pointer[0])
        if copy.format in _SIMPLE_FORMATS:
            copy.format = lib.ps_blocked
        return bytes(ffi.buffer(copy))
