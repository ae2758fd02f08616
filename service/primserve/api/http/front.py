"""What every HTTP request passes through: its id, its key, the form of a failure, and the log."""

from time import perf_counter
from typing import Protocol

import orjson
from starlette.types import Message, Receive, Scope

from primserve.api.codecs.plain import Reply
from primserve.api.http.app import make_app
from primserve.api.http.infer import ROUTE, infer
from primserve.api.http.watch import Watcher
from primserve.serving.core import Core
from primserve.serving.errors import message_of, status_of
from primserve.serving.logs import choose_request_id, log_request

# Probes carry no key, and a browser cannot send one for the page on which it is to be typed.
_OPEN_PATHS = {"/v2/health/live", "/v2/health/ready", "/", "/docs", "/openapi.json"}

_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


def failure(status: int, error: BaseException) -> Reply:
    described = [(b"content-type", b"application/json"), *_HEADERS_BY_STATUS.get(status, ())]
    return orjson.dumps({"error": message_of(error)}), described


class Call(Protocol):
    """A request, from our own connection or from another server's."""

    method: str
    path: str
    headers: dict[str, str]

    @property
    def receive(self) -> Receive: ...

    def scope(self) -> Scope: ...


class Front:
    def __init__(self, core: Core) -> None:
        self._core, self._app = core, make_app(core)
        self._watcher = Watcher(core.settings.request_timeout)

    async def __call__(self, call: Call) -> tuple[int, Reply]:
        """Unlike an ASGI app, it returns its reply, which the caller writes."""
        core, method, path, started = self._core, call.method, call.path, perf_counter()
        headers, receive = call.headers, call.receive
        request_id = choose_request_id(headers.get("x-request-id"))
        try:
            if path not in _OPEN_PATHS:
                core.access.check_caller(headers)
            if method == "POST" and (route := ROUTE.fullmatch(path)):
                status = 200
                body, described = await infer(core, self._watcher, route, headers, receive)
            else:
                status, (body, described) = await self._ask_app(call.scope(), receive)
        except Exception as error:
            status = status_of(error)
            body, described = failure(status, error)
            log_request(request_id, f"{method} {path}", status, started, error)
        else:
            if core.settings.access_log:
                log_request(request_id, f"{method} {path}", status, started)
        described += (b"content-length", b"%d" % len(body)), (b"x-request-id", request_id.encode())
        return status, (body, described)

    async def _ask_app(self, scope: Scope, receive: Receive) -> tuple[int, Reply]:
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        await self._app(scope, receive, keep)
        start, *parts = messages
        described = [pair for pair in start["headers"] if pair[0] != b"content-length"]
        return start["status"], (b"".join(part["body"] for part in parts), described)
