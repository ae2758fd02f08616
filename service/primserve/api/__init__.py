"""The ways to reach a server: one ASGI app, gRPC, and the process that runs them."""

from primserve.api.http.app import create_app

__all__ = ["create_app"]
