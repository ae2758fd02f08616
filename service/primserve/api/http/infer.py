"""Tensor inference. It is plain ASGI, since FastAPI's routing would exceed a small model's run."""

import re
from collections.abc import Callable
from typing import Any

from starlette.types import Receive, Send

from primserve.api import tracing
from primserve.api.access import Headers
from primserve.api.codecs import compression, plain, v2_http
from primserve.api.codecs.replies import Reply
from primserve.api.http.client import Client, check_announced_size
from primserve.api.service import Service
from primserve.ledger import Charge
from primserve.tensors.numpy_files import NPZ_MAGIC

TEMPLATES = (
    "/models/{name}/infer",
    "/v2/models/{name}/infer",
    "/v2/models/{name}/versions/{version}/infer",
)
PATH = re.compile(r"/models/([^/]+)/infer|/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")


class InferHandler:
    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        # The requests that hold a place in the queue while their bodies are on the way.
        self._senders, self._many_senders = 0, max(self._settings.max_queue_requests // 8, 8)

    async def __call__(
        self, path: re.Match[str], headers: Headers, receive: Receive, send: Send
    ) -> None:
        service, settings = self._service, self._settings
        plain_name, v2_name, version = path.groups("")
        decode: Callable[..., Any] = plain.decode if plain_name else v2_http.decode
        encode: Callable[..., Reply] = plain.encode if plain_name else v2_http.encode
        if service.is_traced:
            tracing.name_route(TEMPLATES[0 if plain_name else 2 if version else 1])
        limit = settings.max_body_size
        with (
            Client(service.watchdog, receive, limit, "max-body-size", is_timed=True) as client,
            Charge() as charge,
        ):
            if self._senders >= self._many_senders:
                await self._await_body_outside_queue(client, charge)
            with service.core.begin(plain_name or v2_name, version) as inference:
                check_announced_size(headers, limit, "max-body-size")
                self._senders += 1
                try:
                    body = await client.read_body(inference.hold)
                finally:
                    self._senders -= 1
                client.cancel_if_gone()
                if coding := headers.get("content-encoding"):
                    body = await service.decompress(body, coding)
                    inference.hold(len(body))
                size = len(body) * (compression.BEST_RATIO if body.startswith(NPZ_MAGIC) else 1)
                decoded = await service.decode(
                    inference, size, charge, decode, body, headers, settings
                )
                del body  # before the wait for a turn
                reply = await service.answer(inference, *decoded, encode, charge)
                del decoded  # before the wait for the client
                reply = await service.compress(reply, headers, charge)
            await client.reply(send, reply)

    async def _await_body_outside_queue(self, client: Client, charge: Charge) -> None:
        """So that silent connections cannot fill the queue."""
        await client.read_start(charge)
        if self._senders > self._settings.max_queue_requests // 2:
            await self._service.watchdog.make_room(readers_too=False)
