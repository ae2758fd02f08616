"""Memories: NumPy arrays that the library reads and writes in place."""

from typing import Self

import numpy as np

from primserve.native.engine import Engine
from primserve.native.library import Handle, PrimitiveError, check, create, ffi, lib
from primserve.native.memory import DTYPES, Array, MemoryDesc, allocate


def _misfit(array: Array, desc: MemoryDesc, size: int) -> str | None:
    """Why the array cannot hold a tensor of `size` bytes."""
    dtype = DTYPES[desc.dtype]
    is_bytes = array.dtype == np.uint8 and array.ndim == 1 and array.flags.c_contiguous
    if array.dtype != dtype and not is_bytes:
        return f"its type is {array.dtype}"
    if array.ctypes.data % dtype.itemsize:
        return "it is not aligned"
    if is_bytes and array.nbytes >= size:
        return None
    is_flat = array.flags.c_contiguous and array.nbytes == size
    if array.shape != desc.shape or (array.ndim == 1 and is_flat):
        return None if is_flat else f"its shape is {list(array.shape)}, in {array.nbytes} bytes"
    strides = desc.strides
    agrees = strides is not None and all(
        dim == 1 or step == stride * dtype.itemsize
        for dim, step, stride in zip(array.shape, array.strides, strides, strict=True)
    )
    return None if agrees or size == 0 else "its layout differs, so it needs a reorder"


class Memory:
    """A tensor that lives in a NumPy array, which is never copied.

    The array has the descriptor's type, and either its shape and strides, or another shape that
    is contiguous and has exactly its size. A long enough array of bytes fits any descriptor.
    Without an array, the memory makes one of zeros.
    """

    def __init__(self, engine: Engine, desc: MemoryDesc, array: Array | None = None) -> None:
        self._adopt(desc.on(engine))
        self.array = self._zeros() if array is None else array

    @classmethod
    def _over(cls, memory_desc: Handle, array: Array, name: str, *, is_output: bool) -> Self:
        memory = cls.__new__(cls)
        memory._adopt(memory_desc)
        memory._is_output = is_output
        memory._set(array, name)
        return memory

    @property
    def array(self) -> Array:
        """Setting it changes the data of every primitive that is bound to this memory."""
        return self._array

    @array.setter
    def array(self, array: Array) -> None:
        self._set(array, "the memory")

    def _adopt(self, memory_desc: Handle) -> None:
        self.desc = MemoryDesc(lib.ps_primitive_desc_query_memory_d(memory_desc))
        self._size: int = lib.ps_memory_primitive_desc_get_size(memory_desc)
        self._handle = create("primitive", lib.ps_primitive_create, memory_desc, ffi.NULL, ffi.NULL)
        self._is_output = False

    def _zeros(self) -> Array:
        dtype, block, strides = DTYPES[self.desc.dtype], allocate(self._size), self.desc.strides
        if strides is None or self._size == 0:
            return block.view(dtype).reshape(self.desc.shape if self._size == 0 else -1)
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(self.desc.shape, dtype, block, strides=steps)

    def _set(self, array: Array, name: str) -> None:
        if not isinstance(array, np.ndarray):
            misfit: str | None = f"it is a {type(array).__name__}"
        elif not array.flags.writeable and (self._is_output or self.desc.is_padded):
            misfit = "it is read-only"  # and the library clears the padding even of an input
        else:
            misfit = _misfit(array, self.desc, self._size)
        if misfit:
            message = f"{name} needs an array for {self.desc} of {self._size} bytes, but {misfit}"
            raise PrimitiveError(message, "invalid_arguments")
        check(lib.ps_memory_set_data_handle(self._handle, ffi.cast("void *", array.ctypes.data)))
        self._array = array
