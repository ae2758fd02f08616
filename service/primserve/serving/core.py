"""All that the server does, apart from how it is spoken to."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path
from typing import Self, TypeVar

from primserve.native import Engine
from primserve.serving.access import Access
from primserve.serving.admission import Budget
from primserve.serving.errors import RequestError, status_of
from primserve.serving.repository import Repository
from primserve.serving.scheduler import Request, Scheduler
from primserve.serving.served import ServedModel, Tensors
from primserve.serving.settings import Settings

_Result = TypeVar("_Result")
_Request = TypeVar("_Request", bound=Request)

# This much takes under a millisecond to decode or encode, which the event loop can spare.
_INLINE_BYTES = 64 * 1024

_BYTES = attrgetter("nbytes")


def _size(tensors: Tensors) -> int:
    return sum(map(_BYTES, tensors.values()))


class Core:
    def __init__(self, paths: Sequence[Path], settings: Settings, on_loopback: bool) -> None:
        self.settings = settings
        self.engine = Engine(settings.threads)
        self.access = Access(settings, on_loopback)
        self.repository = Repository(paths, settings)
        self.scheduler = Scheduler(settings)
        self.queued_requests = Budget(settings.max_queue_requests, "requests")
        self.queued_bytes = Budget(settings.max_queue_size, "bytes")
        # The statuses of inference requests that reached no model.
        self.strays: Counter[int] = Counter()
        self.stopping = False
        self._codec_thread = ThreadPoolExecutor(1, "codec")
        self._codec_turn = asyncio.Lock()

    def why_not_ready(self) -> str | None:
        if self.stopping:
            return "the server is shutting down"
        missing = [e for e in self.repository.entries.values() if e.required and not e.versions]
        return "; ".join(entry.describe_state() for entry in missing) or None

    def begin(self, name: str, version: str) -> "Inference":
        try:
            served = self.repository.find(name, version)
        except RequestError as error:
            self.strays[error.status] += 1
            raise
        return Inference(self, served)

    async def aside(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Runs a long conversion on a thread.

        Parsers hold the interpreter's lock. Handing them one job at a time gives the event loop a
        whole round between any two, however many are waiting.
        """
        async with self._codec_turn:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._codec_thread, work, *arguments)


class Inference:
    """One request's way through the server: within `with`, `admit`, `decode` and `answer`."""

    def __init__(self, core: Core, served: ServedModel) -> None:
        self._core, self.served = core, served
        self._arrived = time.perf_counter()
        self._shared = len(core.repository.entries) > 1
        self._admitted, self._size = False, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._admitted:
            self._core.queued_requests.add(self.served.name, -1)
            self._resize(0)
        statistics = self.served.statistics
        statistics.statuses[status_of(error) if error else 200] += 1
        outcome = statistics.failure if error else statistics.success
        outcome.add(time.perf_counter() - self._arrived)
        statistics.last_request = time.time()

    def admit(self, size: int) -> None:
        """Takes a place in the queue for a request of `size` bytes, or refuses it."""
        self._core.queued_requests.take(self.served.name, 1, self._shared)
        self._admitted = True
        self.hold(size)

    def hold(self, size: int) -> None:
        """Makes sure that the request counts for at least `size` bytes in the queue."""
        if size > self._size:
            budget = self._core.queued_bytes
            budget.take(self.served.name, size - self._size, self._shared, self._size)
            self._size = size

    async def decode(self, decode: Callable[..., _Request], *arguments: object) -> _Request:
        started = time.perf_counter()
        if self._size > _INLINE_BYTES:
            request = await self._core.aside(decode, self.served, *arguments)
        else:
            request = decode(self.served, *arguments)
        self._decoding = time.perf_counter() - started
        self.hold(_size(request.inputs))
        return request

    async def answer(
        self, request: _Request, encode: Callable[[ServedModel, _Request, Tensors], _Result]
    ) -> _Result:
        deadline = self._arrived + min(request.timeout, self._core.settings.request_timeout)
        outputs, waited, computed = await self._core.scheduler.submit(
            self.served, request, deadline
        )
        started, size = time.perf_counter(), _size(outputs)
        if size > _INLINE_BYTES:
            # It is too late to refuse this request, but its outputs can keep others out.
            self._resize(self._size + size)
            reply = await self._core.aside(encode, self.served, request, outputs)
        else:
            reply = encode(self.served, request, outputs)
        encoding = time.perf_counter() - started
        self.served.statistics.add_stages(self._decoding, waited, computed, encoding)
        return reply

    def _resize(self, size: int) -> None:
        self._core.queued_bytes.add(self.served.name, size - self._size)
        self._size = size
