"""glibc's heap, which keeps freed memory until it is told not to. Other heaps are left alone."""

import ctypes
import platform

glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    if glibc:
        glibc.malloc_trim(0)
