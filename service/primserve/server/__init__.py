"""The inference server. `core` does the work; `http` and `grpc` are ways to reach it."""
