"""Primitives, and their execution on NumPy arrays."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

from primserve.native.engine import Engine
from primserve.native.library import Handle, check, constant, create, fetch, ffi, lib, text
from primserve.native.memory import Array, MemoryDesc


@lru_cache(1024)
def role(name: str) -> int:
    """The number of an argument: `src`, `src_1`, `dst`, ..., `input:3` or `post_op:0`.

    In a chain, `2/weights` are the weights of stage 2.
    """
    stage, _, name = name.rpartition("/")
    base, _, index = name.partition(":")
    macro = {"input": "MULTIPLE_SRC", "post_op": "POST_OP_SRC"}.get(base) or base.upper()
    return int(
        getattr(lib, f"PS_ARG_{macro}") + int(index or 0) + int(stage or 0) * lib.PS_ARG_STAGE
    )


class PostOp(NamedTuple):
    """`sum`, or an eltwise or binary algorithm. A binary one reads the argument `post_op:INDEX`."""

    algorithm: str
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def is_binary(self) -> bool:
        return self.algorithm.startswith("binary")


PostOps = Sequence[tuple[PostOp, MemoryDesc | None]]


def _attributes(post_ops: PostOps, live_rows: MemoryDesc | None) -> Handle:
    chain = create("post_ops", lib.ps_post_ops_create)
    for (algorithm, alpha, beta), operand in post_ops:
        if algorithm == "sum":
            check(lib.ps_post_ops_append_sum(chain, 1.0))
        elif operand is None:
            check(lib.ps_post_ops_append_eltwise(chain, 1.0, constant(algorithm), alpha, beta))
        else:
            check(lib.ps_post_ops_append_binary(chain, constant(algorithm), operand.pointer))
    attributes = create("primitive_attr", lib.ps_primitive_attr_create)
    check(lib.ps_primitive_attr_set_post_ops(attributes, chain))
    if live_rows:
        check(lib.ps_primitive_attr_set_live_rows(attributes, live_rows.pointer))
    return attributes


class Primitive:
    """One implementation of an operation, with its layouts fixed."""

    def __init__(self, desc: Handle) -> None:
        self.desc = desc
        self.handle = create("primitive", lib.ps_primitive_create, desc, ffi.NULL, ffi.NULL)

    @classmethod
    def best(
        cls,
        engine: Engine,
        op_desc: Any,
        post_ops: PostOps = (),
        live_rows: MemoryDesc | None = None,
    ) -> Self:
        attributes = _attributes(post_ops, live_rows) if post_ops or live_rows else ffi.NULL
        function = lib.ps_primitive_desc_create_v2
        return cls(create("primitive_desc", function, op_desc, attributes, engine.handle, ffi.NULL))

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
        return MemoryDesc(lib.ps_primitive_desc_query_memory_d(self._memory_desc(name)))

    def execute(self, **arrays: Array) -> None:
        """Each array must hold its argument in the layout that `argument` gives."""
        arguments = []
        for name, array in arrays.items():
            desc = self._memory_desc(name)
            memory = create("primitive", lib.ps_primitive_create, desc, ffi.NULL, ffi.NULL)
            check(lib.ps_memory_set_data_handle(memory, ffi.cast("void *", array.ctypes.data)))
            arguments.append((role(name), memory))
        stream = create("stream", lib.ps_stream_create, lib.ps_eager)
        check(lib.ps_primitive_execute(self.handle, stream, len(arguments), arguments))

    def _memory_desc(self, name: str) -> Handle:
        return self._query("const_ps_primitive_desc_t", "exec_arg_pd", role(name))

    def _query(self, c_type: str, what: str, index: int = 0) -> Any:
        question = constant(f"query_{what}")
        return fetch(c_type, lib.ps_primitive_desc_query, self.desc, question, index)
