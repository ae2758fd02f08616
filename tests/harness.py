"""A real server process, and small networks whose answers are plain arithmetic."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
from onnx import TensorProto, helper
from prometheus_client.parser import text_string_to_metric_families

from tests import support
from tests.support import op

COMMAND = [str(Path(sys.executable).with_name("primserve")), "serve"]


def eventually(condition, seconds=30):
    """The first true value of `condition`. The time limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, *arguments, env=None, verify=False):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        defaults = {"PRIMSERVE_PORT": "0", "PRIMSERVE_SHUTDOWN_DELAY": "0"}
        self.process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            stderr=self._log,
            env=os.environ | defaults | (env or {}),
        )
        try:
            self.started = eventually(self._start_line)
        except BaseException:
            self.process.kill()
            self.process.wait()
            self._log.close()
            raise
        self.url = self.started["url"].replace("0.0.0.0", "127.0.0.1")
        self.address = self.url.partition("://")[2]
        self.http = httpx.Client(base_url=self.url, timeout=30, verify=verify, trust_env=False)
        eventually(lambda: "is loading" not in self.http.get("/v2/health/ready").text)

    def _start_line(self):
        assert self.process.poll() is None, Path(self._log.name).read_text()
        return next((line for line in self.logs() if "url" in line), None)

    def logs(self):
        return [json.loads(line) for line in Path(self._log.name).read_text().split("\n")[:-1]]

    def infer(self, model, **inputs):
        return self.http.post(f"/models/{model}/infer", json={"inputs": inputs})

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        wanted = f"primserve_{name}", labels
        return next((s.value for f in families for s in f.samples if s[:2] == wanted), None)

    def connect(self):
        host, _, port = self.address.partition(":")
        return socket.create_connection((host, int(port)), timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.wait()
        faults = [line for line in self.logs() if line["level"] == "error"]
        self._log.close()
        assert not faults


def refusal(response, status):
    """The message of a failure, which must have the status and the form of every failure."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    assert list(response.json()) == ["error"]
    return response.json()["error"]


def network(ops, outputs="y", shape=("batch", "n"), dtype="f32", inputs="x", **constants):
    """All its inputs have one type and shape."""
    typed = dict.fromkeys(inputs.split(), (dtype, shape))
    arrays = {name: np.float32(values) for name, values in constants.items()}
    return support.network(typed, *ops, outputs=outputs.split(), **arrays)


def times(factor):
    return network([op("Multiply", "x factor", "y")], factor=[factor])


def identity(dtype="f32", shape=("batch", "n")):
    return network([op("Reorder", "x", "y")], dtype=dtype, shape=shape)


PAIR = network(
    [op("Add", "a b", "sum"), op("Subtract", "a b", "difference")], "sum difference", inputs="a b"
)
LOG = network([op("Log", "x", "y")])
LOOKUP = network([op("Gather", "table x", "y")], dtype="s64", table=[10, 20, 30])
# Each row less the largest of its column, so that rows depend on each other.
MIXING = network(
    [op("ReduceMax", "x", "top", axes=[0], keep_dims=True), op("Subtract", "x top", "y")]
)
# A column of n values makes an n by n matrix, so a short request can ask for much work or memory.
# With ones, each of the n results is n squared.
HEAVY = network(
    [
        op("MatMul", "x x", "outer", transpose_b=True),
        op("MatMul", "outer outer", "squared"),
        op("MatMul", "squared x", "y"),
    ],
    shape=("n", 1),
)


def save(folder, model):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.json").write_text(json.dumps(model))
    return folder


def onnx_times(factor):
    """The bytes of an ONNX model that multiplies by `factor`."""
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["batch", "n"]) for n in "xy")
    weight = helper.make_tensor("factor", TensorProto.FLOAT, [1], [factor])
    node = helper.make_node("Mul", ["x", "factor"], ["y"])
    graph = helper.make_graph([node], "times", [x], [y], [weight])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
