"""Serves a model repository on Ray Serve: serve run primserve.ray_serve:build repository=DIR"""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from primserve.api.http.front import Front
from primserve.api.process import prepare
from primserve.cli.serve import serve as serve_command
from primserve.errors import Error
from primserve.serving.access import Access, Headers
from primserve.serving.core import Core
from primserve.serving.errors import RequestError
from primserve.serving.settings import Settings

try:
    import ray
    from ray import serve
except ImportError as error:
    raise Error("Ray Serve needs the `ray` extra: pip install '.[ray]'") from error

__all__ = ["build"]

# Ray owns the sockets and the processes, and the repository is the only source of models.
_NOT_ON_RAY = ("host", "port", "grpc-port", "tls-cert", "tls-key", "keep-alive", "shutdown-delay",
               "shutdown-timeout", "admin-key", "allow-model-changes")  # fmt: skip


class _NoChanges(Access):
    def check_load(self, headers: Headers) -> None:
        raise RequestError(
            403,
            "loads, uploads and unloads are off on Ray Serve, since they would reach only one "
            "replica; change the repository, which --poll watches",
        )


class _Call:
    """A request as `Front` takes it."""

    def __init__(self, request: Request) -> None:
        self._scope, self.receive = request.scope, request.receive
        self.method, self.headers = request.method, dict(request.headers.items())
        self.path: str = self._scope["path"].removeprefix(self._scope["root_path"]) or "/"

    def scope(self) -> Scope:
        return self._scope


class _Replica:
    async def __init__(self, repository: Path, flags: dict[str, Any]) -> None:  # type: ignore[misc]
        share = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        settings = Settings(**{"threads": max(1, int(share)), **flags})
        core = Core(prepare([repository]), settings, on_loopback=False)
        core.access = _NoChanges(settings, on_loopback=False)
        await core.start()
        await core.started()
        if reason := core.why_not_ready():
            raise Error(reason)
        self._front = Front(core)

    async def __call__(self, request: Request) -> Response:
        status, (body, described) = await self._front(_Call(request))
        response = Response(body, status)
        # Ray's proxy adds the request's id itself.
        response.raw_headers = [pair for pair in described if pair[0] != b"x-request-id"]
        return response


def _parse(flags: str) -> dict[str, Any]:
    """Through the command's own parser, for the same names, units, bounds and variables."""
    words, app = shlex.split(flags), typer.Typer(add_completion=False)
    for word in words:
        if word.startswith("--") and word[2:].partition("=")[0] in _NOT_ON_RAY:
            raise Error(f"flags: {word.partition('=')[0]} does not apply on Ray Serve")
    app.command()(serve_command)
    try:
        given = typer.main.get_command(app).make_context("serve", words).params
    except typer.TyperException as error:
        raise Error(f"flags: {error.format_message()}") from None
    if given.pop("paths"):
        raise Error("flags: expected only flags; `repository` names the models")
    return {name: value for name, value in given.items() if value is not None}


def build(args: Mapping[str, str]) -> Any:
    """`repository` is a path that every node has, and `flags` are those of `primserve serve`."""
    if not args.get("repository") or args.keys() - {"repository", "flags"}:
        raise Error(f"expected the argument `repository`, and perhaps `flags`; got {list(args)}")
    deployment = serve.deployment(
        name="primserve",
        ray_actor_options={"num_cpus": 1},
        # Ray's own 5 would leave few requests to merge into a batch.
        max_ongoing_requests=64,
        autoscaling_config={"min_replicas": 1, "max_replicas": 8, "target_ongoing_requests": 8},
        # A line for each request slows small models. Failures are in our own log.
        logging_config={"enable_access_log": False},
    )(_Replica)
    return deployment.bind(Path(args["repository"]).absolute(), _parse(args.get("flags", "")))
