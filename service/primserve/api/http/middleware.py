"""What every HTTP request passes through: its id, its key, the form of a failure, and the log.

It is the innermost middleware, and hands inference to its handler and the rest to FastAPI's routes.
"""

import asyncio
from collections.abc import Awaitable
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from primserve.api.http import infer
from primserve.api.http.failures import failure
from primserve.api.http.page import PAGE_ASSETS
from primserve.api.service import Service
from primserve.serving.errors import RequestError, drop_locals, status_of
from primserve.serving.logs import choose_request_id, log, log_request

# Probes carry no key, and a browser cannot send one for the page on which it is to be typed.
_OPEN_PATHS = {"/v2/health/live", "/v2/health/ready", "/health", "/", "/docs", "/openapi.json"}
DOCS_ASSETS = "/docs/assets"


def own_path(scope: Scope) -> str:
    """Without the prefix under which the app is mounted."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")) or "/")


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service, adds_id: bool) -> None:
        self.app, self._service, self._adds_id = app, service, adds_id
        self._infer = infer.InferHandler(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        service, started = self._service, perf_counter()
        headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        path = own_path(scope)
        request_id = choose_request_id(headers.get("x-request-id"))
        sent_status, has_ended = 0, False

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal sent_status, has_ended
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                if self._adds_id:
                    message["headers"] = [
                        *message.get("headers", ()),
                        (b"x-request-id", request_id.encode()),
                    ]
                if service.settings.access_log and not response:
                    log_request(request_id, f"{scope['method']} {path}", sent_status, started)
            else:
                has_ended = not message.get("more_body")
            return send(message)

        response = None
        try:
            service.access.check_host(headers)
            is_open = path in _OPEN_PATHS or path.startswith((DOCS_ASSETS, PAGE_ASSETS))
            if not is_open:
                service.access.check_caller(headers)
            if not service.has_started:
                await service.start_late(wait=not is_open)
            if not (match := infer.PATH.fullmatch(path)):
                await self.app(scope, receive, send_with_id)
            elif scope["method"] == "POST":
                await self._infer(match, headers, receive, send_with_id)
            else:
                raise RequestError(405, f"{scope['method']} {path!r}: expected POST")
            return
        except Exception as error:
            response = failure(path, status_of(error), error)
            route = f"{scope['method']} {path}"
            log_request(request_id, route, response.status_code, started, error)
            drop_locals(error)
        except asyncio.CancelledError:
            if not service.core.stopping:
                raise
            late = RequestError(500, "the server has stopped (--shutdown-timeout)")
            log("a request was cut short", late, request_id=request_id)
            response = failure(path, late.status, late)
        if not sent_status:
            await response(scope, receive, send_with_id)
        # It is too late for a status. Any server then closes the connection, but ours at once.
        elif not has_ended and (abort := scope.get("state", {}).get("abort")):
            abort()
