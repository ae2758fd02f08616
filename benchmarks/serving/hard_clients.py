"""Clients that ask a server for much memory, or keep it waiting. Each gives what became of it.

The server has the model `echo`, an identity on f32 of shape [batch, n], and `outer`, which turns
n values into n by n.
"""

import base64
import gzip
import io
import json
import select
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import grpc
import numpy as np

from benchmarks.serving.servers import Server
from primserve.api.grpc.messages import INFERENCE, MESSAGES

Outcomes = Counter[Any]

_MIB = 2**20
_ECHO, _OUTER = "/models/echo/infer", "/models/outer/infer"

# Long enough for the server to fill its buffers, and to find that a client has stalled.
_STALL_SECONDS = 4


def _json(values: str) -> bytes:
    return b'{"inputs": {"x": %b}}' % values.encode()


def _npy(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def head(path: str, length: int, method: str = "POST") -> bytes:
    return f"{method} {path} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n".encode()


def post(server: Server, path: str, body: bytes, times: int, coding: str = "identity") -> Outcomes:
    def send(_: int) -> int:
        with server.connect() as connection:
            connection.request("POST", path, body, {"content-encoding": coding})
            reply = connection.getresponse()
            while reply.read(_MIB):
                pass
            return reply.status

    with ThreadPoolExecutor(times) as pool:
        return Counter(pool.map(send, range(times)))


def stall(server: Server, messages: Iterable[bytes]) -> Outcomes:
    """Sends each on a connection of its own as far as it is taken, and then just waits."""
    with ExitStack() as stack:
        connections = []
        for message in messages:
            connections.append(each := socket.create_connection(("127.0.0.1", server.port), 1))
            stack.enter_context(each)
            with suppress(OSError):
                each.sendall(message)
        time.sleep(_STALL_SECONDS)
        return Counter(map(_first_status, connections))


def _first_status(connection: socket.socket) -> str:
    (poller := select.poll()).register(connection, select.POLLIN)
    with suppress(OSError):
        start = connection.recv(12) if poller.poll(0) else None
        return "waiting" if start is None else start[9:].decode() or "closed"
    return "closed"


def wide_string(server: Server) -> Outcomes:
    """20,000 zeros and a string of 4,000 letters as a tensor."""
    return post(server, _ECHO, _json(json.dumps([0] * 20_000 + ["a" * 4000])), 8)


def empty_rows(server: Server) -> Outcomes:
    """A .npy file of shape [8000000, 0], answered as JSON."""
    return post(server, _ECHO, _npy(np.empty((8_000_000, 0), np.float32)), 8)


def packed_lists(server: Server) -> Outcomes:
    """gzip that unpacks to 16 MB of `[],`."""
    return post(server, _ECHO, gzip.compress(_json(f"[{'[],' * 5_000_000}[]]")), 8, "gzip")


def large_json(server: Server) -> Outcomes:
    """Four requests of 60 MB of JSON, with a bare NaN in each row."""
    row = json.dumps([np.nan, *np.random.default_rng(0).random(999).tolist()])
    return post(server, _ECHO, _json(f"[{','.join([row] * 3000)}]"), 4)


def large_outputs(server: Server) -> Outcomes:
    """Outputs of 16 MB as JSON."""
    return post(server, _OUTER, _npy(np.random.default_rng(0).random((2000, 1))), 12)


def pipelining(server: Server) -> Outcomes:
    """A million pipelined probes on each of 8 connections, which read nothing."""
    return stall(server, [b"GET /v2/health/live HTTP/1.1\r\n\r\n" * 10**6] * 8)


def unread_replies(server: Server) -> Outcomes:
    """24 replies of 40 MB that are never read."""
    body = _npy(np.random.default_rng(0).random((2000, 1)))
    return stall(server, [head(_OUTER, len(body)) + body] * 24)


def silent_bodies(server: Server) -> Outcomes:
    """600 connections that announce 64 MiB, and send nothing."""
    return stall(server, [head(_ECHO, 64 * _MIB)] * 600)


def unfinished_bodies(server: Server) -> Outcomes:
    """8 bodies of 36 MiB that lack their last byte."""
    return stall(server, [head(_ECHO, 36 * _MIB + 1) + bytes(36 * _MIB)] * 8)


def unfinished_uploads(server: Server) -> Outcomes:
    """24 `/v2` uploads of 32 MiB that never end."""
    start = b'{"parameters": {"file:1/model.onnx": "' + base64.b64encode(bytes(24 * _MIB))
    return stall(server, [head("/v2/repository/models/m/load", 2 * len(start)) + start] * 24)


def idle_connections(server: Server) -> Outcomes:
    """1,100 idle connections."""
    return stall(server, [b""] * 1100)


def _channel(server: Server) -> Any:
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", options)


def _message(model: str, x: np.ndarray) -> bytes:
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    fields = {"model_name": model, "inputs": [tensor], "raw_input_contents": [x.tobytes()]}
    return bytes(MESSAGES["inference.InferRequest"](**fields).SerializeToString())


def _call(server: Server, message: bytes, times: int) -> Outcomes:
    with _channel(server) as channel:
        infer = channel.unary_unary(f"/{INFERENCE}/ModelInfer", response_deserializer=len)
        calls = [infer.future(message, timeout=120) for _ in range(times)]
        return Counter(call.code().name for call in calls)


def many_calls(server: Server) -> Outcomes:
    """6,000 gRPC calls at once."""
    return _call(server, _message("echo", np.ones((1, 4), np.float32)), 6000)


def large_calls(server: Server) -> Outcomes:
    """32 gRPC calls of 24 MB at once."""
    return _call(server, _message("echo", np.ones((6000, 1000), np.float32)), 32)


def _unread(server: Server, message: bytes, streams: int, each: int) -> Outcomes:
    with _channel(server) as channel:
        infer = channel.stream_stream(f"/{INFERENCE}/ModelStreamInfer")
        calls = [infer(iter([message] * each)) for _ in range(streams)]
        time.sleep(_STALL_SECONDS)
        return Counter("cancelled" if call.cancel() else call.code().name for call in calls)


def unread_stream(server: Server) -> Outcomes:
    """A gRPC stream of 64 replies of 16 MB, which is not read and then cancelled."""
    return _unread(server, _message("outer", np.ones((2000, 1), np.float32)), 1, 64)


def large_streams(server: Server) -> Outcomes:
    """32 gRPC streams that send 24 MB at once, and read nothing."""
    return _unread(server, _message("echo", np.ones((6000, 1000), np.float32)), 32, 1)


CLIENTS: list[Callable[[Server], Outcomes]] = [
    wide_string,
    empty_rows,
    packed_lists,
    large_json,
    large_outputs,
    pipelining,
    unread_replies,
    silent_bodies,
    unfinished_bodies,
    unfinished_uploads,
    idle_connections,
    many_calls,
    large_calls,
    unread_stream,
    large_streams,
]
