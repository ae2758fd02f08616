import gzip
import http.client
import io
import json

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from primserve.serving.settings import Settings
from tests.harness import HEAVY, Server, eventually, identity, network, refusal, save, times
from tests.support import op

LIMITS = {
    "PRIMSERVE_MAX_BODY_SIZE": "100kB",
    "PRIMSERVE_MAX_UPLOAD_SIZE": "200kB",
    "PRIMSERVE_MAX_JSON_DEPTH": "6",
    "PRIMSERVE_MAX_OPS": "20",
    "PRIMSERVE_MAX_MODEL_MEMORY": "10kB",
    "PRIMSERVE_MAX_REQUEST_MEMORY": "10MB",
    "PRIMSERVE_MAX_QUEUE_REQUESTS": "4",
    "PRIMSERVE_REQUEST_TIMEOUT": "2",
}


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    save(folder / "double", times(2))
    save(folder / "heavy", HEAVY)
    with Server(folder, "--grpc-port", 0, env=LIMITS) as server:
        yield server


def begin(server, length, route="POST /models/double/infer"):
    """A connection that has sent a request's head, and none of its body."""
    connection = server.connect()
    connection.sendall(f"{route} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n".encode())
    return connection


def reply_on(connection):
    with connection, http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.headers, json.loads(reply.read())["error"]


@pytest.mark.parametrize(
    ("route", "flag"),
    [
        ("POST /models/double/infer", "--max-body-size"),
        ("PUT /models/new", "--max-upload-size"),
        ("POST /v2/repository/models/new/load", "--max-upload-size"),
    ],
)
def test_a_long_body_is_refused_unread_or_once_it_shows(strict, route, flag):
    status, _, message = reply_on(begin(strict, 10**12, route))
    assert status == 413
    assert flag in message
    chunked = strict.http.request(*route.split(), content=iter([b" " * 50_000] * 5))
    assert flag in refusal(chunked, 413)


def test_the_body_limit_holds_after_unpacking_and_over_grpc(strict):
    route, zeros = "/models/double/infer", np.zeros((1, 10**6), np.float32)
    packed = gzip.compress(zeros.tobytes())
    reply = strict.http.post(route, content=packed, headers={"content-encoding": "gzip"})
    assert "decompressed" in refusal(reply, 413)
    np.savez_compressed(file := io.BytesIO(), x=zeros)
    assert "unpacked" in refusal(strict.http.post(route, content=file.getvalue()), 413)

    x = tritonclient.grpc.InferInput("x", zeros.shape, "FP32").set_data_from_numpy(zeros)
    with tritonclient.grpc.InferenceServerClient(strict.started["grpc"]) as client:
        for coding in (None, "gzip"):
            with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
                client.infer("double", [x], compression_algorithm=coding)


@pytest.mark.parametrize("depth", [5, 500, 40_000])
@pytest.mark.parametrize("value", ["1", "NaN"])
def test_nesting(strict, depth, value):
    nested = "[" * depth + value + "]" * depth
    for body in ('{"inputs": {"x": NESTED}}', '{"inputs": {"x": [[1]]}, "other": [NESTED]}'):
        reply = strict.http.post("/models/double/infer", content=body.replace("NESTED", nested))
        assert "nested" in refusal(reply, 400)


def test_a_flood_of_values_outside_tensors(server):
    for other in ([{}] * 200_000, dict.fromkeys(map(str, range(2000)))):
        reply = server.http.post(
            "/models/double/infer", json={"inputs": {"x": [[1]]}, "other": other}
        )
        assert "more than" in refusal(reply, 400)


def test_a_short_request_for_much_memory(strict):
    assert strict.infer("heavy", x=[[1]] * 100).json()["outputs"]["y"] == [[100**2]] * 100
    assert "--max-request-memory" in refusal(strict.infer("heavy", x=[[1]] * 10_000), 413)


@pytest.mark.parametrize(
    ("model", "status", "flag"),
    [
        (
            network([op("Exp", f"t{i}", f"t{i + 1}") for i in range(21)], "t21", inputs="t0"),
            400,
            "21 ops, and the limit is 20",
        ),
        (network([op("Add", "x w", "y")], w=[1] * 2501), 413, "--max-model-memory"),
        (identity(shape=("batch", 2**30, 2**10)), 413, "--max-request-memory"),
        (
            HEAVY | {"inputs": [{"name": "x", "dtype": "f32", "shape": [10**5, 1]}]},
            413,
            "--max-request-memory",
        ),
    ],
)
def test_a_model_beyond_the_limits(strict, model, status, flag):
    assert flag in refusal(strict.http.put("/models/new", json=model), status)
    refusal(strict.http.get("/models/new"), 404)


def test_a_full_queue_refuses_before_the_body_and_a_late_body_loses_its_place(strict):
    late = [begin(strict, 10) for _ in range(3)]
    eventually(lambda: strict.metric("queue_requests", model="double") == 3)
    status, headers, message = reply_on(begin(strict, 10))
    assert (status, headers["retry-after"]) == (503, "1")
    assert "the queue is full" in message
    assert strict.http.get("/v2/health/ready").status_code == 200
    assert strict.infer("heavy", x=[[1]]).status_code == 200

    assert [reply_on(connection)[0] for connection in late] == [408] * 3
    assert strict.infer("double", x=[[1]]).status_code == 200


def test_keep_alive_outlasts_a_proxy_by_default():
    assert Settings().keep_alive > 61


def test_the_work_of_clients_that_left_is_dropped(server):
    def runs():
        return server.metric("batch_size_count", model="heavy", version="1")

    before, body = runs(), json.dumps({"inputs": {"x": [[1]] * 2500}}).encode()
    connections = [begin(server, len(body), "POST /models/heavy/infer") for _ in range(100)]
    for connection in connections:
        connection.sendall(body)
    eventually(lambda: server.metric("queue_requests", model="heavy") > 50)
    for connection in connections:
        connection.close()
    eventually(lambda: server.metric("queue_requests", model="heavy") == 0)
    assert server.infer("heavy", x=[[1]] * 400).status_code == 200
    assert runs() - before < 50
    assert server.metric("errors_total", model="heavy", version="1", status="499") > 50
