"""Runs a compiled graph: its native stages in order, and the host ops between them."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from primserve.compiler.program import Program
from primserve.compiler.stages import Binding, HostCall, Schedule
from primserve.errors import InputError, ModelError
from primserve.graph import dims
from primserve.graph.dims import Expr
from primserve.graph.op import Op
from primserve.graph.ops.control import ControlOp
from primserve.graph.ops.host import HostOp
from primserve.graph.tensor import Extents
from primserve.ledger import ledger
from primserve.native import DTYPES, Array
from primserve.runtime.plan import Checkpoint, PlanCache, StepProfile, unmet_constraint

# For all the loops of one run. Real ones take a step for each token, frame or detection. A loop
# without end reaches this in a few seconds.
MOST_ITERATIONS = 250_000


@dataclass(slots=True)
class Run:
    """What the graphs of one run of a model share."""

    plans: Mapping[Program, PlanCache]
    # Stands for the model in the pool of workspaces.
    user: object
    checkpoint: Checkpoint | None
    # If the run is profiled, the steps of each stage so far, by the stage's identity.
    profile: dict[int, list[StepProfile]] | None = None
    iterations: int = 0

    def record(self, stage: object, steps: list[StepProfile]) -> None:
        """The steps of a loop's body add up over its iterations."""
        assert self.profile is not None
        for index, earlier in enumerate(self.profile.get(id(stage), ())):
            steps[index] = replace(
                steps[index],
                flops=steps[index].flops + earlier.flops,
                milliseconds=steps[index].milliseconds + earlier.milliseconds,
            )
        self.profile[id(stage)] = steps


def _evaluated(value: Any, sizes: Mapping[str, int]) -> Any:
    if type(value) is tuple:
        return tuple(_evaluated(each, sizes) for each in value)
    return dims.evaluate(value, sizes) if isinstance(value, Expr) else value


class Frame:
    """One run of one graph."""

    __slots__ = ("_run", "sizes")

    def __init__(self, run: Run, sizes: dict[str, int]) -> None:
        self._run, self.sizes = run, sizes

    def execute(self, schedule: Schedule, inputs: Sequence[Any]) -> list[Any]:
        slots = [*inputs, *schedule.initial]
        for stage in schedule.stages:
            work, values = stage.work, [slots[each] for each in stage.reads]
            if isinstance(work, Program):
                values = self._run_native(work, values)
            elif isinstance(work, HostCall):
                values = self._run_host(work, values)
            elif failure := unmet_constraint(work, self.sizes):
                raise InputError(failure)
            for index, slot in enumerate(stage.writes):
                slots[slot] = values[index]
            for slot in stage.frees:
                slots[slot] = None
        return [slots[each] for each in schedule.outputs]

    def call(self, body: Schedule, values: Sequence[Any]) -> list[Any]:
        frame = Frame(self._run, self.sizes.copy())
        frame._bind(body.bindings, values)
        return frame.execute(body, values)

    def iterate(self, ahead: int = 0) -> None:
        run = self._run
        run.iterations += 1
        if run.iterations + ahead > MOST_ITERATIONS:
            raise InputError(f"the loops of a run may take at most {MOST_ITERATIONS} iterations")
        self.checkpoint()

    def checkpoint(self) -> None:
        if self._run.checkpoint:
            self._run.checkpoint()

    def _bind(self, bindings: Sequence[Binding], values: Sequence[Array]) -> None:
        for index, axis, name in bindings:
            size = values[index].shape[axis]
            if self.sizes.setdefault(name, size) != size:
                raise InputError(f"{name} is both {self.sizes[name]} and {size}")

    def _run_native(self, program: Program, inputs: list[Array]) -> list[Array]:
        run = self._run
        plan = run.plans[program].get(self.sizes)
        if run.profile is None:
            return plan.run(inputs, run.user, run.checkpoint)
        seconds = np.zeros(len(program.steps))
        outputs = plan.run(inputs, run.user, run.checkpoint, seconds)
        run.record(program, plan.describe(seconds))
        return outputs

    def _run_host(self, call: HostCall, inputs: list[Any]) -> list[Any]:
        op, started = call.op, time.perf_counter()
        try:
            if isinstance(op, HostOp):
                results = list(op.run(self, call.results, *inputs))
            else:
                results = [self._fold(op, call, inputs)]
            self._bind(call.bindings, results)
        except (InputError, ModelError) as error:
            raise InputError(f"{op} {call.name!r}: {error}") from None
        except MemoryError:
            raise InputError(f"{op} {call.name!r} needs too much memory") from None
        if self._run.profile is not None and not isinstance(op, ControlOp):
            shapes = {"dst": list(getattr(results[0], "shape", ()))}
            spent = (time.perf_counter() - started) * 1e3
            step = StepProfile(
                call.name, str(op), "host", "python", shapes, {"dst": ""}, [], 0, spent
            )
            self._run.record(call, [step])
        return results

    def _fold(self, op: Op, call: HostCall, inputs: list[Array]) -> Array:
        ((name, shape),) = call.results
        op = replace(op, **{key: _evaluated(each, self.sizes) for key, each in vars(op).items()})
        fold, dtype = op.array if isinstance(op, Extents) else op.fold, DTYPES[name]
        assert fold
        size = math.prod(_evaluated(shape, self.sizes)) * dtype.itemsize
        return ledger.array(size, lambda: np.asarray(fold(*inputs), dtype, order="C"))
