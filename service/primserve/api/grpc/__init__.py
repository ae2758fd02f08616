"""gRPC: the Open Inference Protocol, with the calls that Triton adds. Needs the `grpc` extra."""
