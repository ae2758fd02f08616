"""Server processes on loopback, and the models and requests that the serving benchmarks use."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks import zoo

WORKLOADS = ("mlp", "minilm", "resnet-18")

_START_SECONDS = 60

_SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = io.open("request.json", "rb"):read("*a")
"""


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    grpc_port: int | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=120))

    def ask(
        self, method: str, path: str, body: bytes = b"", reused: HTTPConnection | None = None
    ) -> tuple[int, bytes]:
        with nullcontext(reused) if reused else self.connect() as connection:
            connection.request(method, path, body)
            reply = connection.getresponse()
            return reply.status, reply.read()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def start(*command: object, health: str = "/v2/health/ready") -> Iterator[Server]:
    """Runs a command that takes `--port`, from the moment that it is ready."""
    port = free_port()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*map(str, command), "--port", str(port)], stderr=log) as process,
    ):
        server, deadline = Server(process, port), time.monotonic() + _START_SECONDS
        try:
            while not _is_ready(server, health):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command} did not start:\n{log.read().decode()}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()


def _is_ready(server: Server, health: str) -> bool:
    with suppress(ConnectionError):
        return server.ask("GET", health)[0] == 200
    return False


def rate(url: str, body: bytes, seconds: int) -> float:
    """The requests a second that wrk gets answered over 16 connections."""
    command = ["wrk", "-t1", "-c16", f"-d{seconds}s", "--timeout", "30s", "-s", "post.lua", url]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "request.json").write_bytes(body)
        Path(folder, "post.lua").write_text(_SCRIPT)
        report = subprocess.check_output(command, cwd=folder, text=True)
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(f"some requests failed:\n{report}")
    return float(re.findall(r"Requests/sec:\s*(\S+)", report)[0])


def tool(name: str) -> Path:
    """A command of this virtual environment."""
    return Path(sys.executable).with_name(name)


def _write_mlp(path: Path) -> None:
    random = np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(random.standard_normal(shape, np.float32) / 8, name)
        for name, shape in {"w1": (64, 32), "b1": (32,), "w2": (32, 10), "b2": (10,)}.items()
    ]
    nodes = [
        helper.make_node("Gemm", ["x", "w1", "b1"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["active"]),
        helper.make_node("Gemm", ["active", "w2", "b2"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size])
        for name, size in (("x", 64), ("y", 10))
    )
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def workload(name: str, folder: Path) -> tuple[Path, bytes]:
    """The model's file, and a request's JSON as Python's `json` writes it."""
    random = np.random.default_rng(0)
    path = folder / "mlp.onnx" if name == "mlp" else zoo.fetch(name)
    if name == "mlp":
        _write_mlp(path)
        inputs = {"x": random.standard_normal((1, 64), np.float32).tolist()}
    elif name == "minilm":
        inputs = {
            "input_ids": random.integers(1000, 20_000, (1, 16)).tolist(),
            "attention_mask": [[1] * 16],
            "token_type_ids": [[0] * 16],
        }
    else:
        inputs = {"pixel_values": random.standard_normal((1, 3, 224, 224), np.float32).tolist()}
    return path, json.dumps({"inputs": inputs}).encode()
