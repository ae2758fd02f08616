"""What every HTTP request passes through: its id, its key, the form of a failure, and the log."""

import time

import orjson
from starlette.types import Message, Receive, Scope, Send

from primserve.server.core import Core
from primserve.server.errors import message_of, status_of
from primserve.server.http import infer
from primserve.server.http.app import make_app
from primserve.server.logs import choose_request_id, log_request

# Probes carry no key, and a browser cannot send one for the page on which it is to be typed.
_OPEN_PATHS = {"/v2/health/live", "/v2/health/ready", "/", "/docs", "/openapi.json"}

_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class Front:
    def __init__(self, core: Core) -> None:
        self._core, self._app = core, make_app(core)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        core, path, started = self._core, scope["path"], time.perf_counter()
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        request_id = choose_request_id(headers.get("x-request-id"))
        identity = (b"x-request-id", request_id.encode())
        status, failure, reply = 0, None, None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], identity]
            await send(message)

        try:
            if path not in _OPEN_PATHS:
                core.access.check_caller(headers)
            if scope["method"] == "POST" and (route := infer.ROUTE.fullmatch(path)):
                reply, status = await infer.infer(core, route, headers, receive), 200
            else:
                await self._app(scope, receive, send_with_id)
        except Exception as error:
            if status:
                raise
            status, failure = status_of(error), error
            described = [
                (b"content-type", b"application/json"),
                *_HEADERS_BY_STATUS.get(status, ()),
            ]
            reply = orjson.dumps({"error": message_of(error)}), described
        if failure or core.settings.access_log:
            log_request(request_id, f"{scope['method']} {path}", status, started, failure)
            del failure  # its traceback would keep this frame, and the request's tensors, alive
        if reply:
            body, described = reply
            described += [(b"content-length", b"%d" % len(body)), identity]
            await send({"type": "http.response.start", "status": status, "headers": described})
            await send({"type": "http.response.body", "body": body})
