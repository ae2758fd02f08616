"""A stream of primitives with symbolic sizes, which one native call turns into a plan."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from primserve.native.library import check, create, ffi, lib
from primserve.native.plan import Plan
from primserve.native.primitive import Primitive
from primserve.native.recording import Recorder

# In place of a size that has more than 64 bits.
TOO_WIDE = -(2**63)

Rows = Sequence[Sequence[int]]


class Reshaped(Plan):
    """`sizes` has the value of each of its program's sizes."""

    def __init__(self, handle: Any, sizes: Any, program: "NativeProgram") -> None:
        self._adopt(handle, program.step_count, program.buffers)
        self.sizes = sizes
        self.arena_size: int = sizes[len(sizes) - 1]

    def primitive(self, step: int) -> Primitive:
        return Primitive(create("primitive_desc", lib.ps_program_describe_step, self._handle, step))


class NativeProgram:
    """Immutable. The tables are those of `ps_program_t`, in native/src/api/program.h."""

    def __init__(
        self,
        recorder: Recorder,
        steps: Sequence[int],
        sizes: Rows,
        conditions: Sequence[int],
        slots: Rows,
        bindings: Rows,
    ) -> None:
        self.step_count, self.buffers = len(steps), sorted({row[2] for row in bindings})
        self._program = program = ffi.new("ps_program_t *")
        self._referenced = [*recorder.referenced.values()]
        tables = {
            "sizes": sizes,
            "conditions": [conditions],
            "operands": recorder.operands,
            "calls": recorder.calls,
            "recipes": recorder.recipes,
            "steps": [steps],
            "slots": slots,
            "bindings": bindings,
        }
        for name, rows in tables.items():
            item = ffi.typeof(getattr(program, name)).item
            words = np.fromiter(chain.from_iterable(rows), np.int64)
            self._referenced.append(table := ffi.from_buffer(ffi.getctype(item, "[]"), words))
            setattr(program, name, table)
            if hasattr(program, f"n{name}"):
                setattr(program, f"n{name}", len(table))

    def reshape(self, free: Sequence[int], earlier: Reshaped | None = None) -> Reshaped:
        """`earlier` lends the primitives that stay the same. An error's `step` may be None."""
        plan, failed = ffi.new("ps_plan_t *"), ffi.new("int64_t *", -1)
        sizes = ffi.new("int64_t[]", self._program.nsizes + 1)
        lent = (earlier._handle, earlier.sizes) if earlier else (ffi.NULL, ffi.NULL)
        status = lib.ps_program_reshape(plan, self._program, free, sizes, *lent, failed)
        check(status, failed[0] if failed[0] >= 0 else None)
        return Reshaped(ffi.gc(plan[0], lib.ps_plan_destroy), sizes, self)
