"""The infer routes, straight on ASGI: a framework would cost more than a small model's run."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, Self

from starlette.types import Receive

from primserve.server.access import Headers
from primserve.server.codecs import compression, plain, v2_http
from primserve.server.codecs.plain import Reply
from primserve.server.core import Core, Inference
from primserve.server.errors import CLIENT_GONE, RequestError
from primserve.server.http.bodies import declared_size, read_body, too_slow

ROUTE = re.compile(r"/models/([^/]+)/infer|/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")


class _Watch:
    """Interrupts the current task if its body is late or, once that has come, its client leaves.

    It sets itself up only when the task first waits, which a quick request never does.
    """

    def __init__(self, receive: Receive, timeout: float) -> None:
        self._receive, self._timeout = receive, timeout
        self._loop = asyncio.get_running_loop()
        self._task: Any = asyncio.current_task()
        self._reason: RequestError | None = None
        self._pending: asyncio.Handle | asyncio.Future[Any] = self._loop.call_soon(self._time_body)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._pending.cancel()
        if self._reason and kind is asyncio.CancelledError:
            self._task.uncancel()
            raise self._reason from None

    def body_has_come(self) -> None:
        self._pending.cancel()
        self._pending = self._loop.call_soon(self._listen)

    def _time_body(self) -> None:
        self._pending = self._loop.call_later(self._timeout, lambda: self._interrupt(too_slow()))

    def _listen(self) -> None:
        async def until_gone() -> None:
            await self._receive()
            self._interrupt(RequestError(CLIENT_GONE, "the client left before its answer"))

        self._pending = self._loop.create_task(until_gone())

    def _interrupt(self, reason: RequestError) -> None:
        self._reason = reason
        self._task.cancel()


async def _body(
    core: Core, inference: Inference, headers: Headers, receive: Receive, watch: _Watch
) -> bytes:
    limit = core.settings.max_body_size
    body = await read_body(receive, limit, inference.hold)
    watch.body_has_come()
    if (coding := headers.get("content-encoding", "identity").lower()) != "identity":
        body = await core.aside(compression.decompress, body, coding, limit)
        inference.hold(len(body))
    return body


async def infer(core: Core, route: re.Match[str], headers: Headers, receive: Receive) -> Reply:
    plain_name, v2_name, version = route.groups("")
    decode: Callable[..., Any] = plain.decode if plain_name else v2_http.decode
    encode: Callable[..., Reply] = plain.encode if plain_name else v2_http.encode
    settings = core.settings
    with (
        core.begin(plain_name or v2_name, version) as inference,
        _Watch(receive, settings.request_timeout) as watch,
    ):
        inference.admit(declared_size(headers, settings.max_body_size, "max-body-size"))
        # The body has no name, so that it is freed before the request waits for its turn.
        request = await inference.decode(
            decode, await _body(core, inference, headers, receive, watch), headers, settings
        )
        body, described = await inference.answer(request, encode)
        if coding := compression.reply_coding(headers.get("accept-encoding", ""), len(body)):
            body = await core.aside(compression.compress, body, coding)
            described.append((b"content-encoding", coding.encode()))
        return body, described
