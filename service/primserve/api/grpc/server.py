"""The gRPC server, which shares the event loop with HTTP."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from primserve.api.grpc.handlers import Handlers
from primserve.api.grpc.messages import HEALTH, INFERENCE, METHODS
from primserve.api.service import Service
from primserve.errors import Error

# Calls that gRPC has taken and we have not yet seen. We take thousands a second.
_MOST_PENDING = 65_536

# A connection that says nothing holds a place that others may need.
_HANDSHAKE_SECONDS = 10


@asynccontextmanager
async def serving(service: Service, host: str, most_connections: int) -> AsyncIterator[int]:
    """Gives the port. On the way out it waits for open calls."""
    settings, handlers = service.settings, Handlers(service)
    server = grpc.aio.server(
        handlers=[
            grpc.method_handlers_generic_handler(
                name, {m.name: handlers.of(m) for (of, _), m in METHODS.items() if of == name}
            )
            for name in (INFERENCE, HEALTH)
        ],
        options=[
            ("grpc.max_receive_message_length", min(settings.max_body_size, 2**31 - 1)),
            # Probing would widen the window of every call, read or not, to many megabytes.
            ("grpc.http2.bdp_probe", 0),
            # By default gRPC cancels calls beyond 1,000 unseen. We refuse by name, and count.
            ("grpc.server.max_pending_requests", _MOST_PENDING),
            ("grpc.server.max_pending_requests_hard_limit", _MOST_PENDING),
            ("grpc.max_allowed_incoming_connections", most_connections),
            ("grpc.max_connection_idle_ms", 1000 * settings.keep_alive),
            ("grpc.server_handshake_timeout_ms", 1000 * _HANDSHAKE_SECONDS),
            # Otherwise a second server on this port would silently take half of the calls.
            ("grpc.so_reuseport", 0),
        ],
    )
    address = f"{host}:{settings.grpc_port}"
    try:
        if settings.tls_cert and settings.tls_key:
            pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise Error(f"cannot listen for gRPC on {address}") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(settings.shutdown_timeout)
