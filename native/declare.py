"""Writes the cffi declarations of primserve.h as a Python module. The build runs this."""

import re
import sys
from pathlib import Path

import cffi


def declarations(header: str) -> str:
    """The header without what cffi cannot parse: conditional blocks, includes and the guard."""
    body = header.partition("#define PRIMSERVE_H")[2].rpartition("#endif")[0]
    return re.sub(r"^#if.*?^#endif|^#include[^\n]*", "", body, flags=re.DOTALL | re.MULTILINE)


if __name__ == "__main__":
    ffi = cffi.FFI()
    ffi.cdef(declarations(Path(sys.argv[1]).read_text(encoding="utf-8")))
    ffi.set_source("_declarations", None)
    ffi.emit_python_code(sys.argv[2])
