"""A stream of primitives that runs in one native call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from primserve.native.library import Handle, PrimitiveError, check, create, ffi, lib
from primserve.native.memory import Array
from primserve.native.primitive import Primitive

# A run returns to Python this often, where Ctrl-C or a checkpoint can stop it. Each return may
# wait for the interpreter, so it should be rare beside the 5 ms of a thread switch.
_SLICE_SECONDS = 0.05

# The bytes of an array, which it keeps alive. Adding a number gives an address within them.
Pointer = Any
pointer_to: Callable[[Array], Pointer] = ffi.from_buffer

# Looked up once, since a small model's whole run takes microseconds.
_NULL, _STEP_TYPE, _new, _run_slice = (
    ffi.NULL,
    ffi.typeof("size_t *"),
    ffi.new,
    lib.ps_plan_run_slice,
)


def _refuse(message: str) -> PrimitiveError:
    return PrimitiveError(message, "invalid_arguments")


class FinishedRun(NamedTuple):
    """A plan that has just run, with all that it takes to run it again."""

    plan: "Plan"
    pointers: list[Pointer]
    scratch: Pointer
    outputs: list[Array]


class Plan:
    """Immutable, so many threads may run it at once, each on its own buffers."""

    def __init__(self, steps: Sequence[Primitive], bindings: Array) -> None:
        """`bindings` is an int64 table with the columns step, role, buffer and byte offset."""
        handles = [step.handle for step in steps]
        self._steps = list(steps)
        bindings = np.ascontiguousarray(bindings, np.int64).reshape(-1, 4)
        table = ffi.from_buffer("ps_binding_t[]", bindings)
        handle = create("plan", lib.ps_plan_create, len(steps), handles, len(table), table)
        self._adopt(handle, len(steps), sorted(set(bindings[:, 2].tolist())))

    def primitive(self, step: int) -> Primitive:
        return self._steps[step]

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
        if len(scratch := pointer_to(scratchpad)) < self.scratchpad_size:
            raise _refuse(f"the scratchpad needs {self.scratchpad_size} bytes, got {len(scratch)}")
        self.run_on_pointers([*map(pointer_to, buffers)], scratch, seconds, checkpoint)

    def run_on_pointers(
        self,
        pointers: list[Pointer],
        scratch: Pointer,
        seconds: Array | None,
        checkpoint: Callable[[], None] | None,
    ) -> None:
        """For a caller that keeps its pointers between runs, and has checked its scratchpad."""
        given, count, times = len(pointers), self._step_count, _NULL
        for index, size in self._buffer_sizes:
            if index >= given:
                raise _refuse(f"the plan needs buffer {index}, but got only {given}")
            if len(pointers[index]) < size:
                raise _refuse(f"buffer {index} needs {size} bytes, got {len(pointers[index])}")
        if seconds is not None and len(times := ffi.from_buffer("double[]", seconds)) < count:
            raise _refuse(f"expected room for the seconds of {count} steps, got {len(times)}")

        step = _new(_STEP_TYPE)
        while not (
            status := _run_slice(
                self._handle, given, pointers, scratch, times, _SLICE_SECONDS, step
            )
        ):
            if step[0] == count:
                return
            if checkpoint:
                checkpoint()
        try:
            check(status, step[0])
        except PrimitiveError as error:
            error.primitive = self.primitive(step[0]) if step[0] < count else None
            raise

    def _adopt(self, handle: Handle, step_count: int, buffers: Sequence[int]) -> None:
        self._handle, self._step_count = handle, step_count
        self.scratchpad_size: int = lib.ps_plan_get_scratchpad_size(handle)
        self._buffer_sizes = [(i, lib.ps_plan_get_buffer_size(handle, i)) for i in buffers]
