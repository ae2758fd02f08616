"""The server as a process: its sockets, its start and its end."""

import asyncio
import gc
import ipaddress
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import cast

import uvicorn
import uvloop

import primserve
from primserve.api.http.connection import Connection
from primserve.api.http.front import Front
from primserve.api.http.transport import Turns
from primserve.errors import Error
from primserve.serving import logs
from primserve.serving.core import Core
from primserve.serving.settings import Settings

# Small models are ready by the time the port answers. Large ones load behind a live server.
_HEAD_START_SECONDS = 2

# How long a model's thread may wait for the interpreter. Python's 5 ms would exceed many runs.
_SWITCH_SECONDS = 0.0005

# libuv accepts one connection per listening descriptor in each round of the loop. With just one, a
# probe that connects behind a burst would wait for as many busy rounds as the burst has clients.
_ACCEPTS_PER_ROUND = 32


class _HttpServer(uvicorn.Server):
    def __init__(self, core: Core) -> None:
        settings = core.settings
        config = uvicorn.Config(
            Front(core),
            http=cast(type[Connection], partial(Connection, Turns())),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive,
            timeout_lame_duck=settings.shutdown_delay,
            timeout_graceful_shutdown=settings.shutdown_timeout,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        try:
            config.load()
        except OSError as error:
            raise Error(f"cannot use --tls-cert and --tls-key: {error}") from error
        super().__init__(config)
        self._core = core

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, it does not raise the signal again, so the exit status is 0."""
        if sig == signal.SIGINT:
            self.config.timeout_lame_duck = 0  # a person is waiting, and no load balancer
            self.force_exit = self.should_exit
        self._core.stopping = self.should_exit = True


def _bind(host: str, port: int) -> socket.socket:
    """The socket refuses connections until uvicorn listens on it."""
    try:
        options = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(options, key=lambda option: option[0])
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise Error(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener


def _grpc(core: Core, host: str) -> AbstractAsyncContextManager[int]:
    if find_spec("grpc") is None:
        raise Error("--grpc-port needs the `grpc` extra: pip install 'primserve[grpc]'")
    from primserve.api.grpc.server import serving

    return serving(core, host)


async def _serve(paths: Sequence[Path], settings: Settings) -> None:
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_bind(settings.host, settings.port))
        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        core = Core(paths, settings, ipaddress.ip_address(address).is_loopback)
        http = _HttpServer(core)
        stack.enter_context(http.capture_signals())
        gc.freeze()  # so that no collection stops the loop to walk through all that was imported

        await core.start()
        stack.push_async_callback(core.close)
        with suppress(TimeoutError):
            await asyncio.wait_for(core.started(), _HEAD_START_SECONDS)
        addresses = {"url": f"{'https' if settings.tls_cert else 'http'}://{host}:{port}"}
        if settings.grpc_port is not None:
            addresses["grpc"] = f"{host}:{await stack.enter_async_context(_grpc(core, host))}"
        listener.listen(http.config.backlog)
        logs.log(
            f"primserve {primserve.__version__} is listening",
            **addresses,
            isa=core.engine.isa,
            threads=core.engine.threads,
            models=list(core.repository.entries),
        )
        await http.serve([listener, *(listener.dup() for _ in range(_ACCEPTS_PER_ROUND - 1))])
    logs.log("stopped")


def prepare(paths: Sequence[Path]) -> list[Path]:
    """Sets the interpreter up for serving, and gives the paths as `Core` needs them."""
    for path in paths:
        if not path.exists():
            raise Error(f"{path} does not exist; expected a model, or a folder of models")
    logs.configure()
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Not `resolve`: a link may be moved to another model, or lead into another container.
    return [path.absolute() for path in paths]


def serve(paths: Sequence[Path], settings: Settings) -> None:
    """Returns once a signal has stopped the server, and its open requests are answered."""
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise Error("--tls-cert and --tls-key go together")
    uvloop.run(_serve(prepare(paths), settings))
