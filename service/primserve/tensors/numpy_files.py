""".npy and .npz. Unlike `numpy.load`, reading never takes a header's word for what to allocate."""

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Mapping
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from primserve.errors import InputError
from primserve.formats.values import in_numpy_type
from primserve.native import Array

NPY_MAGIC, NPZ_MAGIC = npy.MAGIC_PREFIX, b"PK"


def read_npy(data: bytes) -> Array:
    file = io.BytesIO(data)
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        if dtype.kind not in "biuf":
            raise InputError(f"expected a .npy file of numbers, got one of {dtype}")
        expected, found = math.prod(shape) * dtype.itemsize, len(data) - file.tell()
        if expected != found:
            raise InputError(
                f"expected {expected} bytes for a .npy file of shape {list(shape)}, got {found}"
            )
        values = np.frombuffer(data, dtype, offset=file.tell())
        return values.reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
        raise InputError(f"the .npy file is cut off or malformed: {error}") from None


def read_npz(data: bytes, check_size: Callable[[int], None] | None = None) -> dict[str, Array]:
    """`check_size` is told the unpacked size first, and may refuse it."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if check_size:
                check_size(sum(member.file_size for member in members))
            arrays: dict[str, Array] = {}
            for member in members:
                name = member.filename.removesuffix(".npy")
                if name in arrays:
                    raise InputError(f"the .npz file holds {name!r} twice")
                # zipfile cannot stop its other methods at a given size.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise InputError("expected a .npz file that is stored or deflated")
                with archive.open(member) as file:
                    arrays[name] = read_npy(file.read(member.file_size))
            return arrays
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise InputError(f"the .npz file is cut off or malformed: {error}") from None


def write_npy(array: Array) -> bytes:
    np.save(file := io.BytesIO(), in_numpy_type(array))
    return file.getvalue()


def write_npz(arrays: Mapping[str, Array]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", write_npy(array))
    return file.getvalue()
