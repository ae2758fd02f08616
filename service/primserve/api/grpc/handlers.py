"""Takes each gRPC call from its first byte to its last, within the ledger and the time limits."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import grpc

from primserve.api import tracing
from primserve.api.codecs import v2_grpc
from primserve.api.grpc import calls, messages
from primserve.api.grpc.calls import CALLS, PROBES, Call
from primserve.api.grpc.reads import Reads
from primserve.api.service import Service
from primserve.api.watchdog import NOTABLE_BYTES, Watch
from primserve.errors import InputError
from primserve.ledger import Charge, OverBudgetError, ledger
from primserve.serving.errors import RequestError, drop_locals, message_of, status_of
from primserve.serving.logs import choose_request_id, log_request
from primserve.serving.served import ServedModel, Tensors

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
    507: grpc.StatusCode.RESOURCE_EXHAUSTED,
}

# A stream's requests that may be in the server at once, and their bytes: enough to fill a batch.
_STREAM_REQUESTS, _STREAM_BYTES = 64, 16 * 2**20

# What gRPC and our tasks keep for a stream that is merely open.
_OPEN_STREAM_BYTES = 32 * 1024

# A stream that has sent a message of this size waits for a turn to send the next.
_LARGE_MESSAGE = 2**20

# Clients drop a status whose text, once percent-encoded, passes 8 KiB.
_LONGEST_DETAILS = 2000

# Probes, metadata and new streams wait to be read too, however short the queue is.
_FEWEST_WAITING = 512

_HEALTH_POLL_SECONDS = 0.5

# Tells a client of Triton that no further reply to this request will come.
_FINAL = {"parameters": {"triton_final_response": {"bool_param": True}}}


def _encode(
    method: Any, served: ServedModel, request: Any, outputs: Tensors, charge: Charge
) -> bytes:
    fields, tensors = v2_grpc.encode(served, request, outputs, charge)
    charge.grow(2 * sum(map(len, tensors)))  # for the message, and for gRPC's copy of it
    in_stream = method.server_streaming
    return messages.serialize_outputs(fields | _FINAL if in_stream else fields, tensors, in_stream)


def _fail(context: Any, error: Exception) -> None:
    context.set_code(_CODES.get(status_of(error), grpc.StatusCode.INTERNAL))
    context.set_details(message_of(error).encode()[:_LONGEST_DETAILS].decode(errors="ignore"))
    drop_locals(error)


class Handlers:
    """Each tells gRPC that its requests are a stream, so that none is read until we ask for it."""

    def __init__(self, service: Service) -> None:
        self._service = service
        largest = min(service.settings.max_body_size, service.core.queued_bytes.limit)
        most_waiting = max(service.settings.max_queue_requests, _FEWEST_WAITING)
        self._large_replies: WeakSet[Call] = WeakSet()
        # Apart, so that neither large requests nor idle streams keep another kind waiting.
        self._reads, self._probe_reads, self._stream_reads = (
            Reads(service.watchdog, largest, most_waiting) for _ in range(3)
        )

    def of(self, method: Any) -> Any:
        if not method.server_streaming:
            return grpc.stream_unary_rpc_method_handler(partial(self._unary, method))
        handler = self._stream if method.client_streaming else self._watch_health
        return grpc.stream_stream_rpc_method_handler(partial(handler, method))

    @contextmanager
    def _logged(self, method: Any, call: Call, context: Any) -> Iterator[None]:
        started, request_id = time.perf_counter(), call.metadata.get("x-request-id")
        context.set_trailing_metadata(
            [("x-request-id", request_id := choose_request_id(request_id))]
        )
        try:
            with tracing.grpc_span(
                f"{method.containing_service.full_name}/{method.name}", call.metadata
            ):
                if method.name not in PROBES:
                    self._service.access.check_caller(call.metadata)
                yield
        except Exception as error:
            if method.name.endswith("Infer") and not call.has_begun:
                self._service.core.unrouted[status_of(error)] += 1
            log_request(request_id, method.name, status_of(error), started, error)
            raise
        if self._service.settings.access_log:
            log_request(request_id, method.name, 200, started)

    async def _receive(self, method: Any, call: Call, context: Any) -> None:
        """Reads the one request of a call."""
        reads = self._probe_reads if method.name in PROBES else self._reads
        if (data := await reads.read(context)) is grpc.aio.EOF:
            raise InputError("the call has no request")
        call.data = data

    async def _parse(self, method: Any, call: Call) -> None:
        call.size = size = len(call.data)
        if size > NOTABLE_BYTES:  # a full server still answers a probe, and gives a request's id
            call.charge.resize(size)
        parse = partial(messages.parse, method.input_type)
        parsed = await self._service.convert(size, call.charge, parse, call.data)
        call.data, (call.message, call.raw) = b"", parsed

    def _admit_reply(self, call: Call) -> None:
        """gRPC cannot take a reply back from a client that does not read, so they share a limit."""
        if call.charge.size >= NOTABLE_BYTES:
            held = sum(each.charge.size for each in self._large_replies)
            if held and held + call.charge.size > ledger.budget / 2:
                raise RequestError(503, f"gRPC replies of {held} bytes are waiting to be read")
            self._large_replies.add(call)

    async def _unary(self, method: Any, requests: object, context: Any) -> bytes:
        call = Call(dict(context.invocation_metadata()))
        context.add_done_callback(lambda _: call.close())
        try:
            with self._logged(method, call, context):
                await self._receive(method, call, context)
                await self._parse(method, call)
                if method.name not in CALLS:
                    return await calls.infer(
                        self._service, call, partial(_encode, method), self._admit_reply
                    )
                fields = await CALLS[method.name](self._service, call)
                return messages.serialize(method.output_type, fields)
        except Exception as error:
            _fail(context, error)
            return b""
        except asyncio.CancelledError as error:
            drop_locals(error)
            raise

    async def _watch_health(self, method: Any, requests: object, context: Any) -> None:
        call, last = Call(dict(context.invocation_metadata())), None
        try:
            with self._logged(method, call, context):
                await self._receive(method, call, context)
                await self._parse(method, call)
            name, charge = call.message.service[:_LONGEST_DETAILS], Charge(_OPEN_STREAM_BYTES)
        except Exception as error:
            return _fail(context, error)
        finally:
            call.close()
        with charge:
            while True:
                is_last = self._service.core.stopping  # or else the server would wait for this call
                if (status := calls.health(self._service, name)) != last:
                    await context.write(messages.serialize(method.output_type, {"status": status}))
                if is_last:
                    return None
                last = status
                await asyncio.sleep(_HEALTH_POLL_SECONDS)

    async def _answer_in_stream(self, method: Any, call: Call, context: Any) -> None:
        """Leaves the reply in `call.data`. A failure is a reply too."""
        try:
            with self._logged(method, call, context):
                await self._parse(method, call)
                call.data = await calls.infer(
                    self._service, call, partial(_encode, method), self._admit_reply
                )
        except Exception as error:
            fields = {
                "error_message": message_of(error),
                "infer_response": {"id": call.id} | _FINAL,
            }
            drop_locals(error)
            call.close()
            call.data = messages.serialize(method.output_type, fields)
        except asyncio.CancelledError as error:
            drop_locals(error)
            raise

    async def _stream(self, method: Any, requests: object, context: Any) -> None:
        """Requests run side by side, and their replies keep their order."""
        window = _Window()
        try:
            with Charge(_OPEN_STREAM_BYTES), Watch(self._service.watchdog) as watch:
                watch.held, watch.is_reading = NOTABLE_BYTES, True
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._read_stream(method, context, window, group))
                    while answer := await window.answers.get():
                        await answer
                        await _write(window.pop(), context, watch)
        except ExceptionGroup as failures:
            _fail(context, failures.exceptions[0])
        except OverBudgetError as error:
            _fail(context, error)
        finally:
            window.close()

    async def _read_stream(
        self, method: Any, context: Any, window: "_Window", group: asyncio.TaskGroup
    ) -> None:
        metadata, size = dict(context.invocation_metadata()), _LARGE_MESSAGE
        while True:
            await window.has_room.wait()
            call, reads = Call(metadata), self._stream_reads
            call.data = await (
                context.read() if size < _LARGE_MESSAGE else reads.read(context, may_idle=True)
            )
            if call.data is grpc.aio.EOF:
                return window.answers.put_nowait(None)
            size = call.size = len(call.data)
            window.add(call, group.create_task(self._answer_in_stream(method, call, context)))


class _Window:
    """The requests of a stream whose replies have not been written."""

    def __init__(self) -> None:
        self._calls: deque[Call] = deque()
        # The task that answers each, and None at the end of the stream.
        self.answers: asyncio.Queue[asyncio.Task[None] | None] = asyncio.Queue()
        self.has_room = asyncio.Event()
        self.has_room.set()

    def add(self, call: Call, answer: "asyncio.Task[None]") -> None:
        self._calls.append(call)
        self.answers.put_nowait(answer)
        if self._is_full():
            self.has_room.clear()

    def pop(self) -> Call:
        call = self._calls.popleft()
        if not self._is_full():
            self.has_room.set()
        return call

    def close(self) -> None:
        while self._calls:
            self._calls.pop().close()

    def _is_full(self) -> bool:
        size = sum(call.size for call in self._calls)
        return len(self._calls) >= _STREAM_REQUESTS or size >= _STREAM_BYTES


async def _write(call: Call, context: Any, watch: Watch) -> None:
    def close(writing: "asyncio.Task[None]") -> None:
        call.close()
        if not writing.cancelled() and (error := writing.exception()):
            drop_locals(error)

    # gRPC holds the reply until the write ends, even if we have stopped waiting for that.
    size, writing = len(call.data), asyncio.create_task(context.write(call.data))
    writing.add_done_callback(close)
    await watch.wait(asyncio.shield(writing))
    watch.moved(size + NOTABLE_BYTES)
