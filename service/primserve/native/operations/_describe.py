"""Fills in operation descriptors."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from primserve.native.library import call, ffi, lib, new
from primserve.native.memory import MemoryDesc

Sizes = Sequence[int]

INFERENCE: int = lib.ps_forward_inference
ZEROS: int = lib.ps_padding_zero


@cache
def _desc_type(kind: str) -> Any:
    return ffi.typeof(f"ps_{kind}_desc_t *")


def describe(kind: str, function: Any, *arguments: Any) -> Any:
    desc = new(_desc_type(kind))
    pointers = [
        ffi.NULL if each is None else each.pointer if isinstance(each, MemoryDesc) else each
        for each in arguments
    ]
    call(function, desc, *pointers)
    return desc
