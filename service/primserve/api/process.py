"""The server as a process: its sockets, its start and its end."""

import gc
import ipaddress
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import cast

import uvicorn
import uvloop

import primserve
from primserve.api import tracing
from primserve.api.access import Access
from primserve.api.http.app import make_app
from primserve.api.http.connection import Connection
from primserve.api.http.transport import Turns
from primserve.api.service import Service, model_paths
from primserve.errors import Error
from primserve.serving import logs
from primserve.serving.core import Core
from primserve.serving.settings import Settings

# How long a model's thread may wait for the interpreter. Python's 5 ms would exceed many runs.
_SWITCH_SECONDS = 0.0005

# Python's 700 are fewer than a batch of requests holds, so each batch would set off a collection.
_OBJECTS_PER_COLLECTION = 10_000

# libuv accepts one connection per listening descriptor in each round of the loop. With just one, a
# probe that connects behind a burst would wait for as many busy rounds as the burst has clients.
_ACCEPTS_PER_ROUND = 32

# macOS refuses a higher limit on open files, though it calls its hard one infinite.
_MOST_FILES = 10_240


class _HttpServer(uvicorn.Server):
    def __init__(self, service: Service, most_connections: int) -> None:
        settings = service.settings
        connection = partial(Connection, Turns(), most_connections, settings.request_timeout)
        config = uvicorn.Config(
            make_app(service),
            http=cast(type[Connection], connection),
            ws="none",
            lifespan="off",  # the models must outlast the gRPC server too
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
        self._core = service.core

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


def _raise_file_limit() -> int:
    """Gives the new limit. The usual soft one of 1,024 exists only for programs that use select."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _MOST_FILES if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def _grpc(service: Service, host: str, most_connections: int) -> AbstractAsyncContextManager[int]:
    if find_spec("grpc") is None:
        raise Error("--grpc-port needs the `grpc` extra: pip install 'primserve[grpc]'")
    from primserve.api.grpc.server import serving

    return serving(service, host, most_connections)


async def _serve(paths: Sequence[Path], settings: Settings) -> None:
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_bind(settings.host, settings.port))
        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        core = Core(paths, settings)
        access = Access(settings, ipaddress.ip_address(address).is_loopback)
        service = Service(core, access, tracing.configure())
        # Half of the files go to HTTP, a quarter to gRPC, and the rest to models and uploads.
        most_connections = min(settings.max_connections, _raise_file_limit() // 2)
        http = _HttpServer(service, most_connections)
        stack.enter_context(http.capture_signals())
        gc.freeze()  # so that no collection stops the loop to walk through all that was imported

        stack.push_async_callback(core.close)
        await service.start()
        addresses = {"url": f"{'https' if settings.tls_cert else 'http'}://{host}:{port}"}
        if settings.grpc_port is not None:
            grpc = _grpc(service, host, (most_connections + 1) // 2)
            addresses["grpc"] = f"{host}:{await stack.enter_async_context(grpc)}"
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


def prepare() -> None:
    """Sets the interpreter up for serving."""
    logs.configure()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


def serve(paths: Sequence[Path], settings: Settings) -> None:
    """Returns once a signal has stopped the server, and its open requests are answered."""
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise Error("--tls-cert and --tls-key go together")
    found = model_paths(paths)
    prepare()
    uvloop.run(_serve(found, settings))
