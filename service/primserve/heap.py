"""The C library's heap, where that is glibc's, which keeps freed memory unless it is told not to."""

import ctypes
import platform

glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    if glibc:
        glibc.malloc_trim(0)
