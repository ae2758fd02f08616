"""The FastAPI application, which serves all but inference and describes everything."""

from typing import Any, cast

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

import primserve
from primserve.api.http import plain_routes, v2_routes
from primserve.api.http.openapi import FAILURES, complete
from primserve.api.http.page import page
from primserve.errors import InputError
from primserve.serving.core import Core
from primserve.serving.metrics import make_registry


class _App(FastAPI):
    """An exception leaves it, and `Front` answers for it."""

    def openapi(self) -> dict[str, Any]:
        return self.openapi_schema or complete(super().openapi())


async def _no_route(request: Request, error: Exception) -> Response:
    error = cast(HTTPException, error)
    message = f"{request.method} {request.scope['path']!r}: {error.detail}"
    return JSONResponse({"error": message}, error.status_code, error.headers)


async def _invalid(request: Request, error: Exception) -> Response:
    faults = cast(RequestValidationError, error).errors()
    raise InputError("; ".join(f"{'.'.join(map(str, f['loc']))}: {f['msg']}" for f in faults))


def make_app(core: Core) -> FastAPI:
    app = _App(
        title="primserve",
        version=primserve.__version__,
        summary="A CPU inference server on its own library of deep-learning primitives.",
        redoc_url=None,
        responses=FAILURES,
        exception_handlers={HTTPException: _no_route, RequestValidationError: _invalid},
    )
    app.state.core, app.state.metrics = core, make_registry(core)
    app.include_router(plain_routes.router)
    app.include_router(v2_routes.router)
    app.add_api_route("/", page, include_in_schema=False)
    return app
