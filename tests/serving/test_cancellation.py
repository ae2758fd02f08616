"""A run that would take many minutes ends when no one wants it any more."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import Server, eventually, network, refusal, save
from tests.support import op

# A column of n zeros makes an n by n matrix, which is then squared again and again.
STEPS = 5000
ENDLESS = network(
    [
        op("MatMul", "x x", "m0", transpose_b=True),
        *(op("MatMul", f"m{i} m{i}", f"m{i + 1}") for i in range(STEPS)),
        op("MatMul", f"m{STEPS} x", "y"),
    ],
    shape=("n", 1),
)
LENGTH = 1500
BODY = json.dumps({"inputs": {"x": [[0]] * LENGTH}}).encode()
INFER = b"POST /models/m/infer HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s"
PROFILE = b"GET /models/m/stream?dim=n=%d HTTP/1.1\r\nhost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("endless") / "m", ENDLESS)


def await_work(process):
    """Until the process has computed for a further half second, which only the long run takes."""

    def ticks():
        return int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11])

    before = ticks()
    eventually(lambda: ticks() > before + 50)


def assert_is_free(server):
    """A model runs one batch at a time, so an answer shows that the long run has ended."""
    assert server.infer("m", x=[[1]]).json()["outputs"]["y"] == [[1]]


@pytest.mark.parametrize(
    "sent", [INFER % (len(BODY), BODY), PROFILE % LENGTH], ids=["infer", "profile"]
)
def test_a_client_that_leaves_stops_its_run(model, sent):
    with Server(model, "--threads", 1, "--request-timeout", 3600) as server:
        with server.connect() as client:
            client.sendall(sent)
            await_work(server.process)
        assert_is_free(server)


def test_a_timeout_stops_the_run(model):
    x = {"name": "x", "datatype": "FP32", "shape": [LENGTH, 1], "data": [0] * LENGTH}
    with Server(model, "--threads", 1) as server:
        request = {"inputs": [x], "parameters": {"timeout": 500_000}}
        assert "timeout" in refusal(server.http.post("/v2/models/m/infer", json=request), 504)
        assert_is_free(server)


def test_a_shutdown_stops_the_run(model):
    with (
        Server(model, "--threads", 1, "--shutdown-timeout", 1) as server,
        server.connect() as client,
    ):
        client.sendall(INFER % (len(BODY), BODY))
        await_work(server.process)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
        assert "a request was cut short" in [line["message"] for line in server.logs()]
        server.logs = list  # or the harness would object to that error


def test_ctrl_c_stops_a_run_in_python(model):
    code = f"""
import primserve, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
model = primserve.load({str(model)!r}, 1)
print(flush=True)
try:
    model.run({{"x": [[0]] * {LENGTH}}})
except KeyboardInterrupt:
    print(model.run({{"x": [[1]]}})["y"].item())
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as python:
        try:
            python.stdout.readline()
            await_work(python)
            python.send_signal(signal.SIGINT)
            assert python.communicate(timeout=30)[0] == b"1.0\n"
        finally:
            python.kill()
