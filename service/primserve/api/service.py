"""What HTTP and gRPC share: the serving core, the keys, and a request's way through them."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from primserve.api import tracing
from primserve.api.access import Access, Headers
from primserve.api.codecs import compression
from primserve.api.codecs.replies import Reply
from primserve.api.watchdog import Watchdog
from primserve.errors import Error
from primserve.ledger import Charge, OverBudgetError
from primserve.serving.core import Core
from primserve.serving.inference import Inference
from primserve.serving.scheduler import Request
from primserve.tensors.json_writer import count_values

_Result = TypeVar("_Result")
_Request = TypeVar("_Request", bound=Request)

# Small models are ready by the time the port answers. Large ones load behind a live server.
_HEAD_START_SECONDS = 2

# Converting this many bytes takes about as long as the trip to a thread and back.
_INLINE_BYTES = 32 * 1024
# Each class of larger conversions has a thread, so that none waits for a far longer one.
_SIZE_CLASSES = (2**20, 2**24)

# An output counts for as many bytes as it has in f32.
_VALUE_BYTES = 4


def model_paths(paths: Iterable[str | PathLike[str]]) -> list[Path]:
    """As `Core` needs them."""
    found = [*map(Path, paths)]
    for path in found:
        if not path.exists():
            raise Error(f"{path} does not exist; expected a model, or a folder of models")
    # Not `resolve`: a link may be moved to another model, or lead into another container.
    return [path.absolute() for path in found]


class Service:
    def __init__(self, core: Core, access: Access, is_traced: bool) -> None:
        self.core, self.access, self.settings = core, access, core.settings
        self.watchdog = Watchdog(core.settings.request_timeout)
        self._threads = [ThreadPoolExecutor(1, "codec") for _ in range(len(_SIZE_CLASSES) + 1)]
        self.is_traced, self.has_started = is_traced, False
        self._first_loads: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Begins to load the models, and returns once they are loaded or have had a head start."""
        self.has_started = True
        await asyncio.wait([self._load_once()], timeout=_HEAD_START_SECONDS)

    async def start_late(self, wait: bool) -> None:
        """For an app that is mounted in another, and so is told of no start-up."""
        loads = self._load_once()
        if wait:
            await asyncio.shield(loads)
            self.has_started = True

    def _load_once(self) -> "asyncio.Task[None]":
        async def load() -> None:
            await self.core.start()
            await self.core.started()

        self._first_loads = self._first_loads or asyncio.create_task(load())
        return self._first_loads

    async def convert(
        self, size: int, charge: Charge, work: Callable[..., _Result], *arguments: Any
    ) -> _Result:
        """Calls `work(*arguments, charge)`, on a thread unless its `size` in bytes is small."""
        if size <= _INLINE_BYTES:
            return work(*arguments, charge)
        before = charge.size
        try:
            return await self.run_in_thread(size, work, *arguments, charge)
        except OverBudgetError as error:
            if error.permanent or not await self.watchdog.make_room(readers_too=True):
                raise
        charge.resize(before)
        return await self.run_in_thread(size, work, *arguments, charge)

    async def run_in_thread(
        self, size: int, work: Callable[..., _Result], *arguments: Any
    ) -> _Result:
        job = self._threads[bisect_left(_SIZE_CLASSES, size)].submit(work, *arguments)
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            # The caller is about to credit memory that a running job still uses.
            if not job.cancel():
                await asyncio.gather(asyncio.wrap_future(job), return_exceptions=True)
            raise

    async def decompress(self, body: bytes, coding: str) -> bytes:
        """The result is the caller's to pay for."""
        if (coding := coding.lower()) == "identity":
            return body
        size, limit = len(body) * compression.BEST_RATIO, self.settings.max_body_size
        with Charge() as charge:
            return await self.convert(size, charge, compression.decompress, body, coding, limit)

    async def compress(self, reply: Reply, headers: Headers, charge: Charge) -> Reply:
        """If the request's `headers` ask for it."""
        if coding := compression.reply_coding(headers):
            return await self.convert(reply.size, charge, compression.compress, reply, coding)
        return reply

    async def decode(
        self,
        inference: Inference,
        size: int,
        charge: Charge,
        decode: Callable[..., _Request],
        *arguments: Any,
    ) -> tuple[_Request, float]:
        """Gives what `decode(served, *arguments, charge)` does, and the seconds that it took.

        The tensors are `inference`'s to pay for from here on, so `charge` is released.
        """
        served = await inference.lease()
        served.check_takes_tensors()
        started = perf_counter()
        if size <= _INLINE_BYTES:
            request = decode(served, *arguments, charge)
        else:
            request = await self.convert(size, charge, decode, served, *arguments)
        charge.resize(0)
        return request, perf_counter() - started

    async def answer(
        self,
        inference: Inference,
        request: Request,
        decode_seconds: float,
        encode: Callable[..., _Result],
        charge: Charge,
    ) -> _Result:
        """Runs the request, and gives what `encode(served, request, outputs, charge)` does."""
        outputs, served = await inference.run(request), inference.served
        started = perf_counter()
        if (size := _VALUE_BYTES * count_values(outputs.values())) <= _INLINE_BYTES:
            reply = encode(served, request, outputs, charge)
        else:
            reply = await self.convert(size, charge, encode, served, request, outputs)
        inference.record(decode_seconds, perf_counter() - started)
        if self.is_traced:
            tracing.record(inference)
        return reply
