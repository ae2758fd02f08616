"""Writes the cffi declarations of the library as a Python module. The build runs this."""

import re
import sys
from pathlib import Path

import cffi

# What the Python package needs beyond the public header.
PRIVATE_HEADERS = [Path(__file__).parent / f"src/api/{name}.h" for name in ("program", "sampler")]


def declarations(header: str) -> str:
    """The header without what cffi cannot parse: conditional blocks, includes and the guard."""
    body = re.split(r"#define PRIMSERVE\w*_H\b", header)[1].rpartition("#endif")[0]
    return re.sub(r"^#if.*?^#endif|^#include[^\n]*", "", body, flags=re.DOTALL | re.MULTILINE)


if __name__ == "__main__":
    ffi = cffi.FFI()
    for path in (Path(sys.argv[1]), *PRIVATE_HEADERS):
        ffi.cdef(declarations(path.read_text(encoding="utf-8")))
    ffi.set_source("_declarations", None)
    ffi.emit_python_code(sys.argv[2])
