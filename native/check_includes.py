"""Fails if a native source includes a header of a higher layer, or of another primitive family."""

import re
import sys
from pathlib import Path

LAYERS = ["simd", "kernels", "core", "platform", "tensor", "gemm", "primitives", "api"]
SOURCES = Path(__file__).parent / "src"


def allows(source: Path, header: Path) -> bool:
    if len(header.parts) > 2 and source.parts[0] != "api":
        return header.parent == source.parent
    return LAYERS.index(header.parts[0]) <= LAYERS.index(source.parts[0])


faults = [
    f"{path}: may not include {header}"
    for path in sorted(SOURCES.rglob("*.*"))
    for header in re.findall(r'#include "(.+/.+)"', path.read_text())
    if not allows(path.relative_to(SOURCES), Path(header))
]
sys.exit("\n".join(faults) or None)
