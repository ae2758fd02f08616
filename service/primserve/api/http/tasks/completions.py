"""OpenAI's routes that generate text, whole or as server-sent events."""

import asyncio
from collections.abc import Sequence
from time import perf_counter

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from primserve.api import tracing
from primserve.api.codecs.replies import Reply
from primserve.api.http import openapi
from primserve.api.http.client import Client
from primserve.api.http.failures import failure
from primserve.api.http.tasks.completion_bodies import ChatRequest, CompletionRequest
from primserve.api.http.tasks.completion_replies import (
    ChatReply,
    ChatWriter,
    CompletionReply,
    CompletionWriter,
    Writer,
)
from primserve.api.http.tasks.exchange import encode_json, read_request
from primserve.api.http.tasks.json_body import json_as
from primserve.api.http.tasks.openai import OpenAIFailure
from primserve.api.service import Service
from primserve.ledger import Charge
from primserve.serving.errors import CLIENT_GONE, status_of
from primserve.serving.generation import TokenStream
from primserve.tasks.generation.decoding import Delta
from primserve.tasks.generation.requests import Generate

router = APIRouter(prefix="/v1", tags=["OpenAI"], responses=openapi.failures(OpenAIFailure))

_Body = ChatRequest | CompletionRequest

# A client that has fallen behind gets its events in writes of this size. That is less than its
# socket holds, so it is not charged, and a stream never fails half way for want of memory.
_WRITE_BYTES = 16 * 1024

_EVENTS = "text/event-stream"
_STREAM_HEADERS = [
    (b"content-type", f"{_EVENTS}; charset=utf-8".encode()),
    (b"cache-control", b"no-cache"),
    # Or nginx would keep the events until its buffer is full.
    (b"x-accel-buffering", b"no"),
]


class _Generation(Response):
    """It reads the request as it is sent, so that one block holds the model and the memory."""

    def __init__(self, request: Request, form: type[_Body]) -> None:
        super().__init__()
        self._service: Service = request.app.state.service
        self._request_headers, self._form = request.headers, form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watchdog, limit = self._service.watchdog, self._service.settings.max_body_size
        with (
            Client(watchdog, receive, limit, "max-body-size", is_timed=True) as client,
            Charge() as charge,
        ):
            if reply := await self._generate(client, send, charge):
                await client.reply(send, reply)

    async def _generate(self, client: Client, send: Send, charge: Charge) -> Reply | None:
        """Gives the reply, unless it has been streamed."""
        service, headers, reply = self._service, self._request_headers, None
        body, decoding = await read_request(service, client, headers, json_as(self._form), charge)
        served = service.core.find_for(Generate, body.model)
        with service.core.begin(served.name, "") as inference:
            size = charge.size
            charge.release()
            inference.hold(size)
            stream = await inference.generate(body.task())
            writer = _writer(body, body.model or served.name, stream)
            if body.stream:
                await self._stream(stream, writer, client, send, charge)
                inference.record(decoding, 0)
            else:
                deltas, started = await stream.collect(), perf_counter()
                await charge.reserve(size := writer.size(deltas))  # it must not fail this late
                reply = await service.convert(size, charge, _whole, writer, deltas)
                reply = await service.compress(reply, headers, charge)
                inference.record(decoding, perf_counter() - started)
            if service.is_traced:
                tracing.record(inference)
        return reply

    async def _stream(
        self, stream: TokenStream, writer: Writer, client: Client, send: Send, charge: Charge
    ) -> None:
        await client.start_reply(send, [*_STREAM_HEADERS])
        try:
            async for deltas in stream:
                count = max(_WRITE_BYTES // writer.token_size, 1)
                for start in range(0, len(deltas), count):
                    if start:
                        await asyncio.sleep(0)  # `send` waits only for a reader that is slow
                    await self._write(deltas[start : start + count], writer, client, send, charge)
        except Exception as error:
            # It is too late for a status, but OpenAI's clients raise an event's error.
            if (status := status_of(error)) not in (408, CLIENT_GONE):
                event = b"data: %b\n\n" % bytes(failure("/v1/", status, error).body)
                await client.write(send, event, is_last=True)
            raise
        await client.write(send, writer.last_events(), is_last=True)

    async def _write(
        self, deltas: Sequence[Delta], writer: Writer, client: Client, send: Send, charge: Charge
    ) -> None:
        client.held = size = writer.size(deltas)
        if size <= _WRITE_BYTES:
            await client.write(send, writer.events(deltas))
            return
        # Only an echoed prompt makes it larger.
        await charge.reserve(size)
        events = await self._service.convert(size, charge, _events, writer, deltas)
        for piece in events.pieces():
            await client.write(send, bytes(piece))
        charge.release()


def _writer(body: _Body, model: str, stream: TokenStream) -> Writer:
    vocabulary = stream.model.prompter.vocabulary
    if isinstance(body, ChatRequest):
        return ChatWriter(body, model, stream.decode, vocabulary)
    return CompletionWriter(body, model, stream.decode, vocabulary)


def _whole(writer: Writer, deltas: Sequence[Delta], charge: Charge) -> Reply:
    return encode_json(writer.whole(deltas), charge)


def _events(writer: Writer, deltas: Sequence[Delta], charge: Charge) -> Reply:
    return Reply([writer.events(deltas)], [])


def _described(form: type[_Body], example: dict[str, object]) -> dict[str, object]:
    events = {"content": {_EVENTS: {"schema": {"type": "string"}}}}
    return openapi.body(openapi.schema_of(form), example) | {"responses": {"200": events}}


_CHAT_EXAMPLE = {"messages": [{"role": "user", "content": "Name a fruit."}], "max_tokens": 32}


@router.post(
    "/chat/completions",
    response_model=ChatReply,
    openapi_extra=_described(ChatRequest, _CHAT_EXAMPLE),
)
async def chat_completions(request: Request) -> Response:
    """The assistant's next message, by the model's own chat template."""
    return _Generation(request, ChatRequest)


@router.post(
    "/completions",
    response_model=CompletionReply,
    openapi_extra=_described(CompletionRequest, {"prompt": "The capital of France is"}),
)
async def completions(request: Request) -> Response:
    """Continues a text, with no template."""
    return _Generation(request, CompletionRequest)
