"""A task's way from the body of a request to its reply, which is the same in every protocol.

Here the body names the model, so it is read and parsed before the request has a place in the queue.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Protocol, TypeVar

import orjson
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from primserve.api import tracing
from primserve.api.access import Headers
from primserve.api.codecs.replies import Reply
from primserve.api.http.client import Client, check_announced_size
from primserve.api.service import Service
from primserve.ledger import Charge
from primserve.serving.core import Core
from primserve.serving.errors import status_of
from primserve.serving.served import ServedModel
from primserve.tasks.requests import Embeddings, Labels, Scores, TaskRequest, Token
from primserve.tensors.json_writer import write_whole

_Body = TypeVar("_Body")

# The holder of the queue's bytes while a request has no model yet. No model can have this name.
_NO_MODEL = ""

# Stands for a reply's long list while the rest is written. No JSON holds this byte.
_GAP = b"\0"
# A growing reply is charged in steps of this size.
_STEP = 64 * 1024
# About what a label, a token or a rank comes to in a reply.
_ENTRY_BYTES = 64


class Call(Protocol):
    """A request in some protocol: the task that it asks for, and how the result is to look."""

    @property
    def model(self) -> str | None: ...

    def task(self) -> TaskRequest[Any]: ...

    def reply(self, served: ServedModel, result: Any) -> object:
        """The JSON, with its one long list as an iterator."""


# Makes a call of a body, and leaves the charge at what that call holds.
Decoder = Callable[[bytes, Charge], Call]


class _ChargedResponse(Response):
    """Stays charged until it is written, and drops a client that reads it too slowly."""

    def __init__(self, service: Service, reply: Reply, charge: Charge) -> None:
        super().__init__()
        self._watchdog, self._reply, self._charge = service.watchdog, reply, Charge()
        self._charge.size, charge.size = charge.size, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._charge, Client(self._watchdog, receive) as client:
                await client.reply(send, self._reply)
        finally:
            self._reply.parts.clear()


@contextmanager
def _arriving(core: Core) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts a body's bytes, in the queue and in the ledger."""
    held = 0

    def hold(size: int) -> None:
        nonlocal held
        charge.resize(size)
        core.queued_bytes.take(_NO_MODEL, size - held, shared=True, mine=held)
        held = size

    with Charge() as charge:
        try:
            yield hold
        except BaseException as error:
            core.unrouted[status_of(error)] += 1
            raise
        finally:
            core.queued_bytes.add(_NO_MODEL, -held)


def _reply_size(result: Embeddings | Scores | Labels | list[list[Token]]) -> int:
    """Roughly, to choose the thread that writes it. The texts that it repeats are not counted."""
    if isinstance(result, Embeddings):
        return result.vectors.nbytes
    if isinstance(result, Scores):
        return _ENTRY_BYTES * len(result.scores)
    return _ENTRY_BYTES * sum(map(len, result.results if isinstance(result, Labels) else result))


def encode_json(document: object, charge: Charge) -> Reply:
    """An iterator in the document is written item by item, so other threads get their turns."""
    items: Iterator[object] = iter(())

    def leave_gap(found: Iterator[object]) -> orjson.Fragment:
        nonlocal items
        items = found
        return orjson.Fragment(b"[%b]" % _GAP)

    head, _, tail = orjson.dumps(document, leave_gap).partition(_GAP)
    text = io.BytesIO()
    text.write(head)
    for index, item in enumerate(items):
        piece = write_whole(item)
        if (size := text.tell() + len(piece)) > charge.size + _STEP:
            charge.resize(size)
        text.writelines((b"," if index else b"", piece))
    text.write(tail)
    return Reply([text.getvalue()], [(b"content-type", b"application/json")])


async def read_request(
    service: Service,
    client: Client,
    headers: Headers,
    decode: Callable[[bytes, Charge], _Body],
    charge: Charge,
) -> tuple[_Body, float]:
    """Also gives the seconds that decoding took."""
    with _arriving(service.core) as hold:
        check_announced_size(headers, service.settings.max_body_size, "max-body-size")
        data = await client.read_body(hold)
        client.cancel_if_gone()
        started = perf_counter()
        if coding := headers.get("content-encoding"):
            data = await service.decompress(data, coding)
            hold(len(data))
        call = await service.convert(len(data), charge, decode, data)
    return call, perf_counter() - started


async def _perform(
    service: Service, client: Client, headers: Headers, decode: Decoder, charge: Charge
) -> Reply:
    call, decoding = await read_request(service, client, headers, decode, charge)
    task = call.task()
    served = service.core.find_for(type(task), call.model)
    with service.core.begin(served.name, "") as inference:
        size = charge.size
        charge.release()
        inference.hold(size)
        result = await inference.perform(task)
        started = perf_counter()

        def encode(charge: Charge) -> Reply:
            return encode_json(call.reply(inference.served, result), charge)

        reply = await service.convert(size + _reply_size(result), charge, encode)
        reply = await service.compress(reply, headers, charge)
        inference.record(decoding, perf_counter() - started)
        if service.is_traced:
            tracing.record(inference)
    return reply


async def respond(request: Request, decode: Decoder) -> Response:
    service: Service = request.app.state.service
    limit = service.settings.max_body_size
    with (
        Client(service.watchdog, request.receive, limit, "max-body-size", is_timed=True) as client,
        Charge() as charge,
    ):
        reply = await _perform(service, client, request.headers, decode, charge)
        return _ChargedResponse(service, reply, charge)
