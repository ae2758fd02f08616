"""The ASGI app, which answers every HTTP request."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from os import PathLike
from typing import Any, cast

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

import primserve
from primserve.api.access import Access
from primserve.api.http import page, plain_routes, tasks, v2_routes
from primserve.api.http.failures import failure
from primserve.api.http.middleware import DOCS_ASSETS, RequestMiddleware, own_path
from primserve.api.http.openapi import FAILURES, PLAIN_INFER, complete
from primserve.api.service import Service, model_paths
from primserve.errors import InputError
from primserve.serving.core import Core
from primserve.serving.metrics import make_registry
from primserve.serving.settings import Settings


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Puts FastAPI's own layers inside the added ones, where inference does not reach."""
        added, self.user_middleware = self.user_middleware, []
        stack = super().build_middleware_stack()
        self.user_middleware = added
        for kind, arguments, options in reversed(added):
            stack = kind(stack, *arguments, **options)
        return stack

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        return document if PLAIN_INFER in document["paths"] else complete(document)


async def _no_route(request: Request, error: Exception) -> Response:
    error = cast(HTTPException, error)
    cause = InputError(f"{request.method} {request.scope['path'][:1000]!r}: {error.detail}")
    response = failure(own_path(request.scope), error.status_code, cause)
    response.headers.update(error.headers or {})
    return response


async def _pass_on(request: Request, error: Exception) -> Response:
    raise error  # to `RequestMiddleware`, in place of FastAPI's plain 500


async def _invalid(request: Request, error: Exception) -> Response:
    faults = cast(RequestValidationError, error).errors()
    raise InputError("; ".join(f"{'.'.join(map(str, f['loc']))}: {f['msg']}" for f in faults))


async def _docs(request: Request) -> HTMLResponse:
    """FastAPI's own page would load its scripts from the internet."""
    root = request.scope.get("root_path", "").rstrip("/")
    return get_swagger_ui_html(
        openapi_url=f"{root}/openapi.json",
        title="primserve",
        swagger_js_url=f"{root}{DOCS_ASSETS}/swagger-ui-bundle.js",
        swagger_css_url=f"{root}{DOCS_ASSETS}/swagger-ui.css",
        swagger_favicon_url="data:,",
    )


def make_app(service: Service, adds_request_id: bool = True) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        await service.start()
        try:
            yield
        finally:
            await service.core.close()

    app = _App(
        title="primserve",
        version=primserve.__version__,
        summary="A CPU inference server on its own library of deep-learning primitives.",
        docs_url=None,
        redoc_url=None,
        responses=FAILURES,
        exception_handlers={
            HTTPException: _no_route,
            RequestValidationError: _invalid,
            Exception: _pass_on,
        },
        lifespan=lifespan,
        telemetry={
            "tracing": service.is_traced,
            "metrics": False,
            "logs": False,
            "operation_spans": False,
        },
    )
    app.state.service, app.state.metrics = service, make_registry(service.core)
    app.add_middleware(RequestMiddleware, service, adds_request_id)
    # Routes are tried in order, so the busy ones come first.
    for router in (*tasks.ROUTERS, plain_routes.router, v2_routes.router, page.router):
        app.include_router(router)
    app.add_api_route("/docs", _docs, methods=["GET", "HEAD"], include_in_schema=False)
    app.mount(DOCS_ASSETS, StaticFiles(packages=[("fastapi_swagger", "resources")]))
    return app


def create_app(*paths: str | PathLike[str], **flags: Any) -> FastAPI:
    """The app that `primserve serve PATH...` runs, to be mounted in another or run by any server.

    `flags` are those of the command, as in `max_body_size=2**20`. The app cannot tell who can reach
    it, so uploads and unloads need `admin_key` or `allow_model_changes`.
    """
    for name, value in flags.items():
        if Settings.__annotations__.get(name) == Sequence[str] and isinstance(value, str):
            flags[name] = [value]  # or each letter of a key would be a key
    settings = Settings(**flags)
    core = Core(model_paths(paths), settings)
    return make_app(Service(core, Access(settings, on_loopback=False), is_traced=True))
