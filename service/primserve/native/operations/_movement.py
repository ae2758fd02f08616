"""Operations that copy."""

from primserve.native.engine import Engine
from primserve.native.library import create, lib
from primserve.native.memory import MemoryDesc
from primserve.native.primitive import Primitive

__all__ = ["concat", "reorder"]


def reorder(engine: Engine, *, src: MemoryDesc, dst: MemoryDesc) -> Primitive:
    function = lib.ps_reorder_primitive_desc_create
    return Primitive(create("primitive_desc", function, src.on(engine), dst.on(engine)))


def concat(engine: Engine, *, dst: MemoryDesc, axis: int, **inputs: MemoryDesc) -> Primitive:
    """The inputs are `input:0`, `input:1` and so on."""
    sources = [inputs[f"input:{index}"].on(engine) for index in range(len(inputs))]
    function = lib.ps_concat_primitive_desc_create
    return Primitive(create("primitive_desc", function, dst.pointer, len(sources), axis, sources))
