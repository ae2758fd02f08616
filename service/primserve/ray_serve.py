"""Serves a model repository on Ray Serve: serve run primserve.ray_serve:build repository=DIR"""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from primserve.cli.serve import serve as serve_command
from primserve.errors import Error

try:
    from ray import serve

    from primserve.api.ray import Replica
except ImportError as error:
    raise Error("Ray Serve needs the `ray` extra: pip install '.[ray]'") from error

__all__ = ["build"]

# Ray owns the sockets and the processes, and the repository is the only source of models.
_NOT_ON_RAY = ("host", "port", "grpc-port", "tls-cert", "tls-key", "keep-alive", "shutdown-delay",
               "shutdown-timeout", "max-connections", "allowed-host", "admin-key",
               "allow-model-changes")  # fmt: skip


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
    )(serve.ingress()(Replica))
    return deployment.bind(Path(args["repository"]).absolute(), _parse(args.get("flags", "")))
