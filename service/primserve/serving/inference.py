"""One request's way through the server, from its place in the queue to its outputs."""

import asyncio
import math
import time
from collections.abc import Awaitable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from primserve.ledger import Charge, OverBudgetError, bytes_held
from primserve.runtime import StepProfile
from primserve.runtime.plan import Shapes
from primserve.serving.batching import Job, Part
from primserve.serving.errors import RequestError, status_of
from primserve.serving.generation import TokenStream
from primserve.serving.scheduler import Request, expired
from primserve.serving.served import Cost, ServedModel, Tensors
from primserve.tasks import Classify, Embed, Model, TaskRequest
from primserve.tasks.batches import Example, Steps
from primserve.tasks.generation.requests import Generate
from primserve.tasks.generation.sequences import Job as DecoderJob

if TYPE_CHECKING:
    from primserve.serving.core import Core
    from primserve.tasks.generation.prompts import Prepared

_Result = TypeVar("_Result")

# Less than a request's own objects take, which the number of places in the queue bounds.
_UNCHARGED_BYTES = 4096

# Tokenising this much takes about as long as the trips to a thread and back that it would need.
_INLINE_CHARACTERS = 640


def _size(tensors: Tensors) -> int:
    return sum(map(bytes_held, tensors.values()))


def _is_one_short_text(request: TaskRequest[Any]) -> bool:
    inputs = request.inputs if isinstance(request, Embed | Classify) else ()
    return len(inputs) == 1 and isinstance(inputs[0], str) and len(inputs[0]) <= _INLINE_CHARACTERS


def _advance(steps: Steps[Any], outputs: Any) -> tuple[list[Example] | None, Any]:
    """The next part, or else the result. A future cannot carry StopIteration."""
    try:
        return steps.send(outputs), None
    except StopIteration as end:
        return None, end.value


def _abandon(steps: Steps[Any], charge: Charge, _: object = None) -> None:
    steps.close()
    charge.release()


class Inference:
    """Within `with`, call `hold`; then `lease` and `run`, `perform` or `generate`; then `record`.

    Cancelling the task that awaits any of these drops the request, and stops its run.
    """

    # For a trace, as `time.perf_counter` counts.
    queued_at = started_at = finished_at = 0.0
    # A task's seconds before its first run and after its last, and what pays for its result.
    _preparing = _finishing = 0.0
    _result_charge: Charge | None = None
    _stream: TokenStream | None = None

    def __init__(self, core: "Core", served: ServedModel, version: str) -> None:
        self._core, self.served, self._version = core, served, version
        self._arrived = time.perf_counter()
        self._deadline = self._arrived + core.settings.request_timeout
        self._shared = len(core.repository.entries) > 1
        self._size, self._charge = 0, Charge()
        self._model: Model | None = None

    def __enter__(self) -> Self:
        try:
            self.admit()
        except RequestError as error:
            self._count(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.leave()
        self._count(error)

    def admit(self) -> None:
        """Takes a place in the queue, or refuses the request."""
        self._core.queued_requests.take(self.served.name, 1, self._shared)

    def leave(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
        self._end_lease()
        self._core.queued_requests.add(self.served.name, -1)
        self._core.queued_bytes.add(self.served.name, -self._size)
        self._charge.release()
        if self._result_charge:
            self._result_charge.release()

    def hold(self, size: int) -> None:
        """Makes sure that the request counts for at least `size` bytes, or refuses it."""
        if size > self._size:
            budget = self._core.queued_bytes
            budget.take(self.served.name, size - self._size, self._shared, self._size)
            try:
                if size > _UNCHARGED_BYTES:
                    self._charge.resize(size)
            except OverBudgetError:
                budget.add(self.served.name, self._size - size)
                raise
            self._size = size

    async def lease(self) -> ServedModel:
        """Keeps the model resident until the run has ended, and loads it if need be.

        If the model's files have changed meanwhile, it gives the model that they hold now.
        """
        while self._model is None:
            served = self.served
            served.leases += 1
            try:
                self._model = served.model or await self._in_time(
                    self._core.repository.make_resident(served)
                )
            finally:
                served.leases -= self._model is None
            if self._model is None:
                self.served = self._core.repository.find(served.name, self._version)
        return self.served

    async def run(self, request: Request) -> Tensors:
        """Only after `lease`."""
        inputs, signature = request.inputs, self.served.signature
        self.hold(_size(inputs))
        self._deadline = min(self._deadline, self._arrived + request.timeout)
        if signature.is_configured:
            inputs = signature.to_model(inputs)
        if self._model and len(inputs) > len(signature.inputs):
            # With all the optional inputs or none, the shapes alone say which is which.
            inputs = (
                {name: inputs[name] for name in signature.inputs} | self._model.defaults | inputs
            )
        outputs: Tensors = await self._queue(inputs, request.priority, False)
        return signature.from_model(outputs) if signature.is_configured else outputs

    async def perform(self, request: TaskRequest[_Result]) -> _Result:
        """Prepares the texts or images, runs them a part at a time, and finishes the result."""
        served, settings = await self.lease(), self._core.settings
        assert self._model is not None
        served.description.check(type(request), f"model {served.name!r}")
        if request.truncate is None:
            request = replace(request, truncate=settings.truncate)
        began, charge = time.perf_counter(), Charge()
        steps = self._model.steps(request, settings.max_batch_tokens, charge)
        step: Future[Any] | None = None
        outputs = None
        try:
            while True:
                if _is_one_short_text(request):
                    part, result = _advance(steps, outputs)
                else:
                    step = self._core.scheduler.prepare(_advance, steps, outputs)
                    part, result = await self._in_time(asyncio.wrap_future(step))
                if part is None:
                    break
                outputs = await self._queue_part(part) if part else []
        except BaseException:
            if step:  # which may still be running, and use the memory
                step.add_done_callback(partial(_abandon, steps, charge))
            else:
                _abandon(steps, charge)
            del step  # which may hold an error, whose traceback holds this frame
            raise
        self._end_lease()
        ended, self._result_charge = time.perf_counter(), charge
        if not self.started_at:
            self.queued_at = self.started_at = self.finished_at = ended
        self._preparing, self._finishing = self.queued_at - began, ended - self.finished_at
        return cast(_Result, result)

    async def generate(self, request: Generate) -> TokenStream:
        """Returns once the model has begun on it. From then on it has no time limit."""

        def prepare(model: Model) -> tuple["Prepared", DecoderJob]:
            prepared = model.prompter.prepare(request, charge)
            return prepared, model.decoder.capacity.make_job(prepared)

        served, began = await self.lease(), time.perf_counter()
        assert self._model is not None
        served.description.check(Generate, f"model {served.name!r}")
        charge = Charge()  # which the thread keeps, if it is still at work when the request leaves
        prepared, job = await self._in_time(
            asyncio.wrap_future(self._core.scheduler.prepare(prepare, self._model))
        )
        self._result_charge, job.held = charge, self._size + charge.size
        self.queued_at = time.perf_counter()
        self._preparing = self.queued_at - began
        self._stream = TokenStream(self._model, prepared, job, served.statistics, self._arrived)
        await self._in_time(self._stream.started())
        self.started_at = job.started_at
        return self._stream

    async def profile(
        self, sizes: Mapping[str, int]
    ) -> tuple[dict[str, list[int]], list[StepProfile]]:
        def sample(model: Model) -> Tensors:
            served.price(model, tuple(model.sample_shapes(sizes).values()))
            return model.sample_inputs(sizes)

        served = await self.lease()
        inputs = await self._in_time(self._core.scheduler.plan(sample, self._model))
        shapes = {name: list(array.shape) for name, array in inputs.items()}
        return shapes, await self._queue(inputs, math.inf, True)

    def record(self, decoding: float, encoding: float) -> None:
        """Counts the stages of a request that has succeeded. The arguments are seconds."""
        if self._stream:
            self.finished_at = self._stream.ended_at
        waited, computed = self.started_at - self.queued_at, self.finished_at - self.started_at
        self.served.statistics.add_stages(
            decoding + self._preparing, waited, computed, encoding + self._finishing
        )

    async def _queue(self, inputs: Tensors, priority: float, is_profile: bool) -> Any:
        served, scheduler = self.served, self._core.scheduler
        assert self._model is not None
        self.queued_at = time.perf_counter()
        if self.queued_at > self._deadline:
            raise expired()
        shapes: Shapes = tuple([array.shape for array in inputs.values()])
        cost = served.costs.get(shapes) or await self._in_time(
            scheduler.plan(served.price, self._model, shapes)
        )
        answer = asyncio.get_running_loop().create_future()
        scheduler.submit(
            served, Job(self._model, inputs, cost, priority, self._deadline, answer, is_profile)
        )
        try:
            result, self.started_at, self.finished_at = await answer
        finally:
            del answer  # which may hold an error, whose traceback holds this frame
        self._end_lease()
        return result

    async def _queue_part(self, examples: list[Example]) -> list[Tensors]:
        """A request has one part in the queue at a time, so others' texts run between its parts."""
        assert self._model is not None
        self.queued_at = self.queued_at or time.perf_counter()
        part = Part(examples, sum([each.tokens for each in examples]), self.served.check_memory)
        cost, answer = Cost(len(examples), (), 0), asyncio.get_running_loop().create_future()
        self._core.scheduler.submit(
            self.served, Job(self._model, {}, cost, math.inf, self._deadline, answer, part=part)
        )
        try:
            outputs, started, self.finished_at = await answer
        finally:
            del answer
        self.started_at = self.started_at or started
        return cast(list[Tensors], outputs)

    async def _in_time(self, work: Awaitable[_Result]) -> _Result:
        try:
            async with asyncio.timeout(self._deadline - time.perf_counter()):
                return await work
        except TimeoutError:
            raise expired() from None

    def _end_lease(self) -> None:
        if self._model is not None:
            self._model, self.served.last_used = None, time.monotonic()
            self.served.leases -= 1

    def _count(self, error: BaseException | None) -> None:
        statistics = self.served.statistics
        statistics.statuses[status_of(error) if error else 200] += 1
        outcome = statistics.failure if error else statistics.success
        outcome.add(time.perf_counter() - self._arrived)
        statistics.last_request = time.time()
