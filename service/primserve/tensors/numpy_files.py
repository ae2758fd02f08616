""".npy and .npz. Unlike `numpy.load`, reading never takes a header's word for what to allocate."""

import io
import math
import shutil
import sys
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from primserve.errors import InputError
from primserve.formats.values import in_numpy_type
from primserve.ledger import Charge, OverBudgetError
from primserve.native import Array

NPY_MAGIC, NPZ_MAGIC = npy.MAGIC_PREFIX, b"PK"

# zipfile makes an object of about this size for each entry of a directory, and these begin so.
_ENTRY_BYTES, _ENTRY_MAGIC = 1024, b"PK\1\2"

# What zipfile reads at a time. A larger read is copied several times.
_READ_BYTES = 256 * 1024
# What NumPy writes at a time.
_NUMPY_WRITE_BYTES = 16 * 2**20


def _read_header(file: io.BytesIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    except Exception as error:  # a header is Python source, and its parser fails in many ways
        raise InputError(f"the .npy file is cut off or malformed: {error}") from None


def read_npy(data: bytes) -> Array:
    # NumPy refuses a header of more than 10,000 bytes, but only once it has copied it.
    shape, fortran_order, dtype = _read_header(file := io.BytesIO(data[: 2**14]))
    if dtype.kind not in "biufUS":
        raise InputError(f"expected a .npy file of numbers or fixed-width text, got one of {dtype}")
    try:
        expected, found = math.prod(shape) * dtype.itemsize, len(data) - file.tell()
        if expected != found or min(shape, default=0) < 0:
            raise InputError(
                f"expected {expected} bytes for a .npy file of shape {list(shape)}, got {found}"
            )
        values = np.frombuffer(data, dtype, offset=file.tell())
        # NumPy would make broken strings of numbers that are no characters.
        if dtype.kind == "U" and values.view(f"{dtype.str[0]}u4").max(initial=0) > sys.maxunicode:
            raise InputError("the .npy file's text is not valid UTF-32")
        return values.reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"the .npy file is malformed: {error}") from None


def read_npz(data: bytes, charge: Charge, max_size: float) -> dict[str, Array]:
    charge.grow(data.count(_ENTRY_MAGIC) * _ENTRY_BYTES)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if (size := sum(member.file_size for member in members)) > max_size:
                limit = f"the limit of {max_size} bytes (--max-body-size)"
                cause = f"the unpacked .npz file needs {size} bytes, more than {limit}"
                raise OverBudgetError(cause, permanent=True)
            charge.grow(size)
            arrays: dict[str, Array] = {}
            for member in members:
                name = member.filename.removesuffix(".npy")
                if name in arrays:
                    raise InputError(f"the .npz file holds {name!r} twice")
                # zipfile cannot stop its other methods at a given size.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise InputError("expected a .npz file that is stored or deflated")
                with archive.open(member) as file:
                    shutil.copyfileobj(file, unpacked := io.BytesIO(), _READ_BYTES)
                arrays[name] = read_npy(unpacked.getvalue())
            return arrays
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        ValueError,
        RuntimeError,
        OverflowError,
    ) as error:
        raise InputError(f"the .npz file is cut off or malformed: {error}") from None


def memory_to_write(array: Array) -> int:
    """The file, and the copies that NumPy makes on the way."""
    stored = in_numpy_type(np.empty(0, array.dtype)).dtype
    if array.dtype.hasobject:
        stored = np.dtype((str, max(map(len, array.flat), default=0)))
    size = array.size * stored.itemsize
    return size + size * (stored != array.dtype) + min(size, _NUMPY_WRITE_BYTES)


def _storable(array: Array) -> Array:
    """Strings all get the width of the longest, since objects would need a pickle."""
    return array.astype(str) if array.dtype.hasobject else in_numpy_type(array)


def write_npy(array: Array) -> bytes:
    np.save(file := io.BytesIO(), _storable(array))
    return file.getvalue()


def write_npz(arrays: Mapping[str, Array]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array))
    return file.getvalue()
