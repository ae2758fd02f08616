"""HTTP/1.1 on a bare socket, mostly with requests that are quick enough to run inline."""

import json
import signal
import time
from contextlib import contextmanager
from http.client import parse_headers

import pytest

from tests.harness import Server, eventually, save, times


def request(value, *headers, version="1.1"):
    body = json.dumps({"inputs": {"x": [[value]]}})
    lines = [f"POST /models/double/infer HTTP/{version}", f"content-length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", body]).encode()


def doubled(value):
    return {"outputs": {"y": [[2 * value]]}}


def read_head(replies):
    return int(replies.readline().split()[1]), parse_headers(replies)


def read_reply(replies):
    status, headers = read_head(replies)
    return status, headers, json.loads(replies.read(int(headers["content-length"])))


@contextmanager
def talk(server):
    with server.connect() as connection, connection.makefile("rb") as replies:
        yield connection.sendall, replies


@pytest.fixture
def double(tmp_path):
    return save(tmp_path / "double", times(2))


def test_pipelined_requests_are_answered_in_order_and_each_is_checked_counted_and_logged(double):
    keys = ["right", "right", "wrong"] * 100
    with Server(double, "--api-key", "right", "--access-log") as server, talk(server) as ends:
        send, replies = ends
        heads = [(f"x-api-key: {key}", f"x-request-id: r{n}") for n, key in enumerate(keys)]
        send(b"".join(request(n, *head) for n, head in enumerate(heads)))
        expected = [(f"r{n}", 200 if key == "right" else 401) for n, key in enumerate(keys)]
        for n, (request_id, wanted) in enumerate(expected):
            status, headers, body = read_reply(replies)
            assert (headers["x-request-id"], status) == (request_id, wanted)
            assert "date" in headers
            assert body == doubled(n) if wanted == 200 else list(body) == ["error"]
        logged = [line for line in server.logs() if line.get("route", "").startswith("POST")]
        assert [(line["request_id"], line["status"]) for line in logged] == expected
        server.http.headers["x-api-key"] = "right"
        assert server.metric("requests_total", model="double", version="1") == 200


def test_a_refused_body_is_skipped_and_a_full_queue_frees_up(double):
    with Server(double, "--max-queue-requests", 1) as server:
        with talk(server) as (hold, held), talk(server) as (send, replies):
            hold(request(1)[:-1])
            eventually(lambda: server.metric("queue_requests", model="double"))
            send(request(2)[:-5])
            status, headers, _ = read_reply(replies)
            assert (status, headers["retry-after"]) == (503, "1")
            hold(request(1)[-1:])
            assert read_reply(held)[2] == doubled(1)
            send(request(2)[-5:] + request(3))
            assert read_reply(replies)[2] == doubled(3)
        with talk(server) as (send, _):
            send(request(1)[:-1])
            eventually(lambda: server.metric("queue_requests", model="double"))
        eventually(lambda: server.metric("errors_total", model="double", version="1", status="499"))


def test_chunks_continue_and_head_share_a_connection(server):
    body = request(4).partition(b"\r\n\r\n")[2]
    with talk(server) as (send, replies):
        send(b"POST /models/dou%62le/infer?a=b HTTP/1.1\r\ntransfer-encoding: chunked\r\n")
        send(b"expect: 100-continue\r\n\r\n")
        assert read_head(replies)[0] == 100
        send(b"".join(b"1\r\n%c\r\n" % byte for byte in body))
        server.infer("double", x=[[1]])  # so that the end comes in a read of its own
        send(b"0\r\n\r\nHEAD /openapi.json HTTP/1.1\r\n\r\n" + request(5))
        assert read_reply(replies)[2] == doubled(4)
        assert int(read_head(replies)[1]["content-length"]) > 0
        assert read_reply(replies)[2] == doubled(5)


@pytest.mark.parametrize("last", [request(1, "connection: close"), request(1, version="1.0")])
def test_a_client_may_ask_for_the_connection_to_close(server, last):
    with talk(server) as (send, replies):
        send(request(2) + last)
        assert "connection" not in read_reply(replies)[1]
        _, headers, body = read_reply(replies)
        assert (headers["connection"], body, replies.read()) == ("close", doubled(1), b"")


def test_keep_alive_closes_just_the_connections_that_have_no_open_request(double):
    with (
        Server(double, "--keep-alive", 1) as server,
        talk(server) as (send, replies),
        talk(server) as (_, silent),
        talk(server) as (stammer, unfinished),
        talk(server) as (insist, refused),
    ):
        stammer(request(1)[:50])
        insist(b"POST /models/absent/infer HTTP/1.1\r\ncontent-length: 2\r\n\r\n")
        assert read_reply(refused)[0] == 404
        insist(b"{}")
        send(request(1))
        assert read_reply(replies)[2] == doubled(1)
        send(request(2)[:-1])
        time.sleep(1.2)
        send(request(2)[-1:])
        assert read_reply(replies)[2] == doubled(2)
        assert replies.read() == silent.read() == unfinished.read() == refused.read() == b""


def test_sigterm_ends_a_busy_connection_with_its_next_reply_and_closes_an_idle_one(double):
    with Server(double, "--shutdown-delay", 2) as server:
        with talk(server) as (send, replies), talk(server) as (_, idle):
            server.process.send_signal(signal.SIGTERM)

            def is_told_to_close():
                send(request(3))
                _, headers, body = read_reply(replies)
                assert body == doubled(3)
                return headers["connection"] == "close"

            eventually(is_told_to_close)
            assert replies.read() == idle.read() == b""
        assert server.process.wait(30) == 0


def test_a_request_that_outlasts_the_shutdown_timeout_gets_500(double):
    with Server(double, "--shutdown-timeout", 1) as server, talk(server) as (send, replies):
        send(request(1)[:-1])
        eventually(lambda: server.metric("queue_requests", model="double"))
        server.process.send_signal(signal.SIGTERM)
        assert (read_reply(replies)[0], server.process.wait(30)) == (500, 0)
        assert "a request was cut short" in [line["message"] for line in server.logs()]
        server.logs = list  # or the harness would object to that error


def test_a_trailer_is_no_header(double):
    with Server(double, "--api-key", "right") as server, talk(server) as (send, replies):
        send(
            b"GET /version HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
            b"0\r\nx-api-key: right\r\n\r\n"
        )
        assert read_reply(replies)[0] == 401


def test_an_offer_to_upgrade_is_passed_over(server):
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
    with talk(server) as (send, replies):
        send(request(1, *offer) + request(2, *offer)[:-5])
        assert read_reply(replies)[2] == doubled(1)
        send(request(2, *offer)[-5:] + request(3, "connection: upgrade, close", "upgrade: h2c"))
        assert [read_reply(replies)[2] for _ in range(2)] == [doubled(2), doubled(3)]
        assert replies.read() == b""


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (b"GET /a b HTTP/1.1\r\n\r\n", 400, "invalid HTTP"),
        (request(1, "content-length: 5"), 400, "Content-Length"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400, "no proxy"),
        (b"GET / HTTP/1.1\r\ncookie: ".ljust(2**16 + 1, b"a"), 431, "bytes of headers"),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 300 + b"\r\n", 431, "at most 256 headers"),
    ],
    ids=["space", "two lengths", "connect", "endless", "many"],
)
def test_what_is_no_request_fails_in_the_common_form(server, sent, status, cause):
    with talk(server) as (send, replies):
        send(sent)
        found, headers, body = read_reply(replies)
        assert (found, list(body), replies.read()) == (status, ["error"], b"")
    assert cause in body["error"]
    assert headers["x-request-id"] in [line.get("request_id") for line in server.logs()]


def test_a_redirect_knows_the_address(server):
    with talk(server) as (send, replies):
        send(b"GET /version/?a=b HTTP/1.1\r\n\r\n")
        status, headers = read_head(replies)
        assert (status, headers["location"]) == (307, f"{server.url}/version?a=b")
