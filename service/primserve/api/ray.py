"""A replica on Ray Serve, which runs the same ASGI app as `primserve serve`."""

from pathlib import Path
from typing import Any

import ray
from fastapi import FastAPI

from primserve.api import tracing
from primserve.api.access import Access, Headers
from primserve.api.http.app import make_app
from primserve.api.process import prepare
from primserve.api.service import Service, model_paths
from primserve.errors import Error
from primserve.serving.core import Core
from primserve.serving.errors import RequestError
from primserve.serving.settings import Settings


class _NoChanges(Access):
    def check_load(self, headers: Headers) -> None:
        raise RequestError(
            403,
            "loads, uploads and unloads are off on Ray Serve, since they would reach only one "
            "replica; change the repository, which --poll watches",
        )


class Replica:
    async def __init__(self, repository: Path, flags: dict[str, Any]) -> None:  # type: ignore[misc]
        prepare()
        share = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        settings = Settings(**{"threads": max(1, int(share)), **flags})
        core = Core(model_paths([repository]), settings)
        self._service = Service(core, _NoChanges(settings, on_loopback=False), tracing.configure())
        await self._service.start_late(wait=True)
        if reason := core.why_not_ready():
            raise Error(reason)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return make_app(self._service, adds_request_id=False)  # Ray's proxy adds it
