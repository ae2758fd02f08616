"""A stream of primitives that runs in one native call."""

from collections.abc import Callable, Sequence

import numpy as np

from primserve.native.library import PrimitiveError, check, create, ffi, lib
from primserve.native.memory import Array
from primserve.native.primitive import Primitive

# A run returns to Python this often, where Ctrl-C or a checkpoint can stop it. Each return may
# wait for the interpreter, so it should be rare beside the 5 ms of a thread switch.
_SLICE_SECONDS = 0.05


def _refuse(message: str) -> PrimitiveError:
    return PrimitiveError(message, "invalid_arguments")


class Plan:
    """Immutable, so many threads may run it at once, each on its own buffers."""

    def __init__(self, steps: Sequence[Primitive], bindings: Array) -> None:
        """`bindings` is an int64 table with the columns step, role, buffer and byte offset."""
        handles = [step.handle for step in steps]
        self._steps = list(steps)
        bindings = np.ascontiguousarray(bindings, np.int64).reshape(-1, 4)
        table = ffi.from_buffer("ps_binding_t[]", bindings)
        self._handle = create("plan", lib.ps_plan_create, len(steps), handles, len(table), table)
        self.scratchpad_size: int = lib.ps_plan_get_scratchpad_size(self._handle)
        self._buffer_sizes = [
            (index, lib.ps_plan_get_buffer_size(self._handle, index))
            for index in sorted(set(bindings[:, 2].tolist()))
        ]

    def run(
        self,
        buffers: Sequence[Array],
        scratchpad: Array,
        seconds: Array | None = None,
        checkpoint: Callable[[], None] | None = None,
    ) -> None:
        """Releases the GIL. The float64 array `seconds` receives the time of each step.

        A long run calls `checkpoint` between steps, and stops if that raises.
        """
        pointers, scratch = [*map(ffi.from_buffer, buffers)], ffi.from_buffer(scratchpad)
        for index, size in self._buffer_sizes:
            if index >= len(pointers):
                raise _refuse(f"the plan needs buffer {index}, but got only {len(pointers)}")
            if len(pointers[index]) < size:
                raise _refuse(f"buffer {index} needs {size} bytes, got {len(pointers[index])}")
        if len(scratch) < self.scratchpad_size:
            raise _refuse(f"the scratchpad needs {self.scratchpad_size} bytes, got {len(scratch)}")
        times, count = ffi.NULL, len(self._steps)
        if seconds is not None and len(times := ffi.from_buffer("double[]", seconds)) < count:
            raise _refuse(f"expected room for the seconds of {count} steps, got {len(times)}")

        step = ffi.new("size_t *")
        while True:
            status = lib.ps_plan_run_slice(
                self._handle, len(pointers), pointers, scratch, times, _SLICE_SECONDS, step
            )
            if status or step[0] == count:
                break
            if checkpoint:
                checkpoint()
        try:
            check(status, step[0])
        except PrimitiveError as error:
            error.primitive = self._steps[step[0]] if step[0] < count else None
            raise
