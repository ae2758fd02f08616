"""The task routes keep to the keys, the limits and the memory budget, as the tensor routes do."""

import gzip
import json
from contextlib import ExitStack

import pytest

from primserve.api.http.tasks import json_body
from tests.api.task_models import TASK_PATHS, WIDTH
from tests.api.test_slow_clients import head, reply_on, send, used
from tests.harness import Server, eventually

MIB = 2**20
KEY = "authorization: Bearer sesame"


@pytest.fixture(scope="module")
def strict(task_folder):
    flags = "--api-key sesame --max-body-size 8MiB --memory-budget 64MiB --max-queue-size 16MiB"
    with Server(task_folder / "embedder", *flags.split(), "--request-timeout", 20) as server:
        server.http.headers["x-api-key"] = "sesame"
        yield server


@pytest.fixture(autouse=True)
def _everything_is_credited(strict):
    yield
    eventually(lambda: used(strict) < 8 * MIB)
    assert strict.metric("queue_requests", model="embedder") == 0


def message(reply, status):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert isinstance(error, dict) == (reply.url.path in ("/v1/embeddings", "/v1/models"))
    return error["message"] if isinstance(error, dict) else error


@pytest.mark.parametrize("path", sorted({*TASK_PATHS, "/v1/models"}))
def test_each_needs_the_key_and_this_machines_host(strict, task_server, path):
    method = "GET" if path in ("/info", "/v1/models") else "POST"
    refused = strict.http.request(method, path, headers={"x-api-key": "wrong"})
    assert "key" in message(refused, 401)
    foreign = task_server.http.request(method, path, headers={"origin": "https://example.com"})
    assert "Origin" in message(foreign, 403)


def test_the_probe_and_the_pages_files_need_no_key(strict):
    for path in "/health", "/page/main.js":
        assert strict.http.get(path, headers={"x-api-key": ""}).status_code == 200
    assert strict.http.get("/page/__init__.py").status_code == 404


def test_a_route_that_no_model_fits(strict):
    reply = strict.http.post("/rerank", json={"query": "a", "texts": ["b"]})
    assert "rerank" in message(reply, 424)
    assert strict.http.get("/info").json()["served_model_name"] == "embedder"


def test_a_model_that_failed_to_load_is_unhealthy(tmp_path):
    (tmp_path / "broken.json").write_text("{")
    with Server(tmp_path / "broken.json") as server:
        request = {"model": "broken", "inputs": "a"}
        for reply in server.http.get("/health"), server.http.post("/embed", json=request):
            assert (reply.status_code, reply.json()["error_type"]) == (503, "Unhealthy")
        reply = server.http.post("/v1/embeddings", json={"model": "broken", "input": "a"})
        assert "failed to load" in message(reply, 503)
        assert (reply.json()["error"]["type"], reply.headers["retry-after"]) == (
            "server_error",
            "1",
        )


@pytest.mark.parametrize("path", ["/v1/embeddings", "/embed", "/v2/rerank"])
def test_the_body_limit_holds_before_and_after_unpacking(strict, path):
    large, packed = bytes(9 * MIB), {"content-encoding": "gzip"}
    for reply in (
        strict.http.post(path, content=large),
        strict.http.post(path, content=iter([large])),
        strict.http.post(path, content=gzip.compress(large, 1), headers=packed),
    ):
        assert "--max-body-size" in message(reply, 413)


def test_both_ways_may_be_compressed(strict):
    body = json.dumps({"inputs": ["a cat"] * 3}).encode()
    headers = {"content-encoding": "gzip", "accept-encoding": "gzip"}
    reply = strict.http.post("/embed", content=gzip.compress(body), headers=headers)
    assert reply.headers["content-encoding"] == "gzip"
    assert reply.json() == strict.http.post("/embed", content=body).json()


def test_a_flood_of_values_is_refused_but_punctuation_in_a_text_is_none(strict):
    flood = b'{"inputs": [%b[]]}' % (b"[]," * 300_000)
    assert "500000 values" in message(strict.http.post("/embed", content=flood), 413)
    unended = b'{"inputs": "%b' % (b'\\",' * 600_000)
    assert "cut off" in message(strict.http.post("/embed", content=unended), 400)
    (vector,) = strict.http.post("/embed", json={"inputs": '[{",' * 200_000}).json()
    assert len(vector) == WIDTH


def test_values_are_counted_wherever_the_pieces_end(monkeypatch):
    document = {"a,": ['\\"[', "\\\\", '",{', "\n:", {"\\": [1, 2]}]}
    for size in range(1, 12):
        monkeypatch.setattr(json_body, "_PIECE", size)
        # Two keys, two lists, four texts, one inner object and two numbers.
        assert json_body._count_values(json.dumps(document).encode()) == 11


def test_what_parsing_would_take_is_held_to_the_budget(strict):
    body = b'{"inputs": [%b0]}' % (b"0,              " * 490_000)
    assert "--memory-budget" in message(strict.http.post("/embed", content=body), 413)


def test_bodies_count_as_they_arrive_and_give_way_once_they_stall(strict):
    def post(path, field):
        return strict.http.post(path, content=b'{"%b": "a"%b}' % (field, b" " * 2 * MIB))

    with ExitStack() as connections:
        start = head("POST /embed", 8 * MIB, KEY)
        for _ in range(100):
            send(strict, connections, start)
        assert post("/embed", b"inputs").status_code == 200
        stalled = [send(strict, connections, start + bytes(6 * MIB - 1)) for _ in range(2)]
        eventually(lambda: used(strict) >= 12 * MIB - 2)
        # A second passes before a client counts as stalled, and until then there is no room.
        while (reply := post("/embed", b"inputs")).status_code != 200:
            assert (reply.status_code, reply.json()["error_type"]) == (429, "Overloaded")
        assert reply_on(stalled[0])[0] == 408


def test_an_unread_reply_is_charged_until_its_client_leaves(strict):
    body = json.dumps({"inputs": ["a b c d e f g h i j"] * 20_000, "normalize": False}).encode()
    with ExitStack() as connections:
        connection = send(strict, connections, head("POST /embed", len(body), KEY) + body)
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert used(strict) >= 20_000 * WIDTH * 8


def test_the_work_of_a_client_that_left_is_dropped(strict):
    labels = {"model": "embedder", "version": "1", "status": "499"}
    before = strict.metric("errors_total", **labels) or 0
    body = json.dumps({"inputs": ["a b c d e f g h i j k l m n o p q r s t"] * 20_000}).encode()
    with ExitStack() as connections:
        send(strict, connections, head("POST /embed", len(body), KEY) + body)
        eventually(lambda: strict.metric("queue_requests", model="embedder"))
    eventually(lambda: strict.metric("errors_total", **labels) == before + 1)


def test_requests_are_counted(strict):
    def counts():
        model, none = {"model": "embedder", "version": "1"}, {"model": "", "version": ""}
        return [
            strict.metric("request_seconds_count", **model) or 0,
            strict.metric("errors_total", **model, status="400") or 0,
            strict.metric("errors_total", **none, status="404") or 0,
        ]

    before = counts()
    for fields in {}, {"dimensions": 999}, {"model": "other"}:
        strict.http.post("/v1/embeddings", json={"input": "a"} | fields)
    assert counts() == [count + 1 for count in before]
