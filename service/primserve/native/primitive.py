"""Primitives, and their execution on NumPy arrays."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from primserve.native.attributes import Attributes, PostOps, attribute_handle
from primserve.native.binding import Memory
from primserve.native.engine import Engine
from primserve.native.library import (
    Handle,
    PrimitiveError,
    check,
    constant,
    create,
    fetch,
    ffi,
    lib,
    text,
)
from primserve.native.memory import Array, MemoryDesc


@lru_cache(1024)
def role(name: str) -> int:
    """The number of an argument: `src`, `src_1`, `dst`, ..., `input:3` or `post_op:0`.

    In a chain, `2/weights` are the weights of stage 2.
    """
    for kind in ("scales", "zero_points"):
        if name.endswith(f"_{kind}"):
            return role(name.removesuffix(f"_{kind}")) + role(kind)
    if found := re.fullmatch(r"(?:(\d+)/)?(\w+)(?::(\d+))?", name):
        stage, base, index = found.groups("0")
        macro = {"input": "MULTIPLE_SRC", "post_op": "POST_OP_SRC"}.get(base) or base.upper()
        if (number := getattr(lib, f"PS_ARG_{macro}", None)) is not None:
            return int(number + int(index) + int(stage) * lib.PS_ARG_STAGE)
    raise PrimitiveError(f"no argument is called {name!r}", "invalid_arguments")


class Primitive:
    """One implementation of an operation, with its layouts fixed."""

    def __init__(self, desc: Handle) -> None:
        self.desc = desc
        self.handle = create("primitive", lib.ps_primitive_create, desc, ffi.NULL, ffi.NULL)
        self._memories: list[Memory] = []  # the handle of a bound primitive does not own them

    @classmethod
    def best(
        cls,
        engine: Engine,
        op_desc: Any,
        post_ops: PostOps = (),
        live_rows: MemoryDesc | None = None,
        attributes: Attributes | None = None,
    ) -> Self:
        is_plain = not (post_ops or live_rows or attributes)
        handle = ffi.NULL if is_plain else attribute_handle(post_ops, live_rows, attributes)
        function = lib.ps_primitive_desc_create_v2
        return cls(create("primitive_desc", function, op_desc, handle, engine.handle, ffi.NULL))

    def implementations(self) -> Iterator[Self]:
        """This one, and all that the library ranks below it."""
        function = lib.ps_primitive_desc_iterator_create_from
        iterator = create("primitive_desc_iterator", function, self.desc)
        while (desc := lib.ps_primitive_desc_iterator_fetch(iterator)) != ffi.NULL:
            yield type(self)(ffi.gc(desc, lib.ps_primitive_desc_destroy))
            lib.ps_primitive_desc_iterator_next(iterator)

    @property
    def kind(self) -> str:
        return text(lib.ps_prim_kind2str(self._query("ps_primitive_kind_t", "primitive_kind")))

    @property
    def implementation(self) -> str:
        return text(self._query("const char *", "impl_info_str"))

    def argument(self, name: str) -> MemoryDesc:
        """The layout in which the primitive takes an argument."""
        return MemoryDesc(lib.ps_primitive_desc_query_memory_d(self._memory_desc(name)))

    def execute(self, **tensors: Array | Memory) -> None:
        """Runs at once, without the GIL. `Memory` says which arrays fit an argument."""
        stream = create("stream", lib.ps_stream_create, lib.ps_eager)
        try:
            memories = {
                name: self._memory(name, self._clearable(name, t)) for name, t in tensors.items()
            }
            arguments = [(role(name), memory._handle) for name, memory in memories.items()]
            check(lib.ps_primitive_execute(self.handle, stream, len(arguments), arguments))
        except PrimitiveError as error:
            error.primitive = self
            raise

    def bind(self, **tensors: Array | Memory) -> Self:
        """A copy that holds its arguments, for a `Stream`."""
        memories = {self._memory_desc(name): self._memory(name, t) for name, t in tensors.items()}
        if missing := [d for d in self._inputs + self._outputs if d not in memories]:
            desc = MemoryDesc(lib.ps_primitive_desc_query_memory_d(missing[0]))
            raise PrimitiveError(f"{self.kind} also needs a tensor {desc}", "invalid_arguments")
        inputs = [(memories[desc]._handle, 0) for desc in self._inputs]
        outputs = [memories[desc]._handle for desc in self._outputs]
        bound = type(self)(self.desc)
        bound.handle = create("primitive", lib.ps_primitive_create, self.desc, inputs, outputs)
        bound._memories = list(memories.values())
        return bound

    @cached_property
    def _inputs(self) -> list[Handle]:
        return self._side("input")

    @cached_property
    def _outputs(self) -> list[Handle]:
        return self._side("output")

    def _side(self, side: str) -> list[Handle]:
        count = self._query("int", f"num_of_{side}s_s32")
        return [self._query("const_ps_primitive_desc_t", f"{side}_pd", i) for i in range(count)]

    def _clearable(self, name: str, tensor: Array | Memory) -> Array | Memory:
        """Copies a read-only input if the library is going to clear its padding."""
        if not isinstance(tensor, np.ndarray) or tensor.flags.writeable:
            return tensor
        is_input = self._memory_desc(name) not in self._outputs
        return tensor.copy() if is_input and self.argument(name).is_padded else tensor

    def _memory(self, name: str, tensor: Array | Memory) -> Memory:
        desc = self._memory_desc(name)
        is_output = desc in self._outputs
        if not isinstance(tensor, Memory):
            return Memory._over(desc, tensor, name, is_output=is_output)
        if is_output and not tensor.array.flags.writeable:
            raise PrimitiveError(f"{name} is read-only", "invalid_arguments")
        tensor._is_output |= is_output
        return tensor

    def _memory_desc(self, name: str) -> Handle:
        desc = lib.ps_primitive_desc_query_pd(self.desc, lib.ps_query_exec_arg_pd, role(name))
        if desc == ffi.NULL:
            raise PrimitiveError(f"this {self.kind} has no argument {name!r}", "not_required")
        return desc

    def _query(self, c_type: str, what: str, index: int = 0) -> Any:
        question = constant(f"query_{what}")
        return fetch(c_type, lib.ps_primitive_desc_query, self.desc, question, index)
