"""The gRPC server, which shares the event loop with HTTP."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from primserve.api.grpc.calls import CALLS, Received
from primserve.api.grpc.messages import MESSAGES
from primserve.api.v2_calls import Document
from primserve.errors import Error, InputError
from primserve.serving.core import Core
from primserve.serving.errors import message_of, status_of
from primserve.serving.logs import choose_request_id, log_request

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
    507: grpc.StatusCode.RESOURCE_EXHAUSTED,
}

# A stream's requests that may be in the server at once: enough to fill a batch.
_STREAM_WINDOW = 64

# Clients drop a status whose text, once percent-encoded, passes 8 KiB.
_LONGEST_DETAILS = 2000


def _parse(kind: str, data: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(data)
    except DecodeError:
        raise InputError("the request is not a valid message for this call") from None


async def _answer(core: Core, method: str, data: bytes, context: Any) -> Document:
    call, started = CALLS[method], time.perf_counter()
    metadata = dict(context.invocation_metadata())
    request_id = choose_request_id(metadata.get("x-request-id"))
    context.set_trailing_metadata([("x-request-id", request_id)])
    try:
        if call.needs_key:
            core.access.check_caller(metadata)
        reply = await call.answer(core, Received(_parse(call.request, data), len(data), metadata))
    except Exception as error:
        log_request(request_id, method, status_of(error), started, error)
        raise
    if core.settings.access_log:
        log_request(request_id, method, 200, started)
    return reply


async def _unary(core: Core, method: str, data: bytes, context: Any) -> bytes:
    try:
        reply = await _answer(core, method, data, context)
    except Exception as error:
        context.set_code(_CODES.get(status_of(error), grpc.StatusCode.INTERNAL))
        context.set_details(message_of(error).encode()[:_LONGEST_DETAILS].decode(errors="ignore"))
        return b""
    return bytes(MESSAGES[CALLS[method].reply](**reply).SerializeToString())


async def _stream_reply(core: Core, data: bytes, context: Any) -> bytes:
    reply = MESSAGES["StreamResponse"]
    try:
        message = reply(infer_response=await _answer(core, "ModelInfer", data, context))
    except Exception as error:
        message = reply(error_message=message_of(error))
        with suppress(InputError):
            message.infer_response.id = _parse("InferRequest", data).id
    return bytes(message.SerializeToString())


async def _stream(core: Core, requests: AsyncIterator[bytes], context: Any) -> None:
    """Requests run side by side, replies keep their order, and a failure leaves the stream open."""
    window = asyncio.Semaphore(_STREAM_WINDOW)

    async def answer(data: bytes, previous: asyncio.Task[None] | None) -> None:
        reply = await _stream_reply(core, data, context)
        if previous:
            await previous
        await context.write(reply)
        window.release()

    async with asyncio.TaskGroup() as group:
        last = None
        async for data in requests:
            await window.acquire()
            last = group.create_task(answer(data, last))


@asynccontextmanager
async def serving(core: Core, host: str) -> AsyncIterator[int]:
    """Gives the port. On the way out it waits for open calls."""
    settings = core.settings
    handlers = {m: grpc.unary_unary_rpc_method_handler(partial(_unary, core, m)) for m in CALLS}
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(partial(_stream, core))
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)],
        options=[
            ("grpc.max_receive_message_length", min(settings.max_body_size, 2**31 - 1)),
            # Otherwise a second server on this port would silently take half of the calls.
            ("grpc.so_reuseport", 0),
        ],
    )
    address = f"{host}:{settings.grpc_port}"
    try:
        if settings.tls_cert and settings.tls_key:
            pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise Error(f"cannot listen for gRPC on {address}") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(settings.shutdown_timeout)
