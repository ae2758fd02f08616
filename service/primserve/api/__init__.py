"""The ways to reach a server: HTTP, gRPC and the page."""
