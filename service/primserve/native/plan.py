"""A stream of primitives that runs in one native call."""

from collections.abc import Callable, Sequence

from primserve.native.library import PrimitiveError, check, create, ffi, lib
from primserve.native.memory import Array
from primserve.native.primitive import Primitive


class Plan:
    """Immutable, so many threads may run it at once, each on its own buffers."""

    def __init__(self, steps: Sequence[Primitive], bindings: Array) -> None:
        """`bindings` is an int64 table with the columns step, role, buffer and byte offset."""
        handles = [step.handle for step in steps]
        self._steps = list(steps)
        table = ffi.from_buffer("ps_binding_t[]", bindings)
        self._handle = create("plan", lib.ps_plan_create, len(steps), handles, len(table), table)
        self.scratchpad_size: int = lib.ps_plan_get_scratchpad_size(self._handle)

    def run(
        self,
        buffers: Sequence[Array],
        scratchpad: Array,
        seconds: Array | None = None,
        checkpoint: Callable[[], None] | None = None,
    ) -> None:
        """Releases the GIL. The float64 array `seconds` receives the time of each step."""
        pointers = [ffi.from_buffer(buffer) for buffer in buffers]
        times = ffi.NULL if seconds is None else ffi.from_buffer("double[]", seconds)
        failed = ffi.new("size_t *", len(self._steps))
        scratch = ffi.from_buffer(scratchpad)
        status = lib.ps_plan_run(self._handle, len(pointers), pointers, scratch, times, failed)
        has_step = failed[0] < len(self._steps)
        try:
            check(status, failed[0] if has_step else 0)
        except PrimitiveError as error:
            error.primitive = self._steps[failed[0]] if has_step else None
            raise
