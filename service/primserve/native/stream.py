"""Streams of primitives that are bound to their memories."""

from collections.abc import Callable
from typing import Any

from primserve.native.library import PrimitiveError, check, create, ffi, lib
from primserve.native.primitive import Primitive


class Stream:
    """An eager stream runs primitives in `submit`, a lazy one in `wait`.

    It keeps them, their memories and their arrays alive. One thread may use it at a time.
    """

    def __init__(self, *, lazy: bool = False) -> None:
        self._handle = create("stream", lib.ps_stream_create, lib.ps_lazy if lazy else lib.ps_eager)
        self._primitives: list[Primitive] = []

    def submit(self, *primitives: Primitive) -> None:
        """Takes results of `Primitive.bind`, until the first `wait`."""
        self._primitives += primitives
        self._run(lib.ps_stream_submit, len(primitives), [each.handle for each in primitives])

    def wait(self) -> None:
        self._run(lib.ps_stream_wait, 1)

    def rerun(self) -> None:
        """Repeats everything on the memories' current arrays. Needs a `wait` before and after."""
        self._run(lib.ps_stream_rerun)

    def _run(self, function: Callable[..., int], *arguments: Any) -> None:
        failed = ffi.new("ps_primitive_t *")
        try:
            check(function(self._handle, *arguments, failed))
        except PrimitiveError as error:
            error.primitive = next((p for p in self._primitives if p.handle == failed[0]), None)
            raise
