"""Clients that stall, stay idle or never read. None keeps memory for good, or others out."""

import http.client
import io
import json
import resource
import socket
import ssl
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import trustme

from tests.harness import HEAVY, Server, eventually, identity, network, save
from tests.support import op

MIB = 2**20
# n values become n by n, so a short request has a long reply.
OUTER = network([op("MatMul", "x x", "y", transpose_b=True)])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in {"echo": identity(), "outer": OUTER, "heavy": HEAVY}.items():
        save(folder / name, model)
    return folder


@pytest.fixture
def connections():
    with ExitStack() as stack:
        yield stack


def head(route, length, *headers):
    return "\r\n".join(
        [f"{route} HTTP/1.1", f"content-length: {length}", *headers, "\r\n"]
    ).encode()


def asking_for(megabytes):
    np.save(file := io.BytesIO(), np.ones((int((megabytes * MIB / 4) ** 0.5), 1), np.float32))
    return (
        head("POST /models/outer/infer", file.tell(), "accept: application/x-npy") + file.getvalue()
    )


def send(server, connections, data):
    connection = connections.enter_context(server.connect())
    connection.sendall(data)
    return connection


def reply_on(connection):
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read()


def used(server):
    return server.metric("memory_used_bytes")


def assert_serves(server):
    assert server.infer("echo", x=[[7]]).json() == {"outputs": {"y": [[7]]}}


def test_bodies_that_are_announced_and_not_sent_hold_nothing_and_fill_no_queue(models, connections):
    with Server(models, "--max-queue-requests", 32) as server:
        for _ in range(100):
            send(server, connections, head("POST /models/echo/infer", 64 * MIB))
        eventually(lambda: server.metric("queue_requests", model="echo"))
        assert server.metric("queue_bytes", model="echo") == 0
        assert_serves(server)
        assert server.infer("echo", x=[[1] * 100_000]).status_code == 200


@pytest.mark.parametrize("flags", [("--max-queue-size", "8MiB"), ("--max-queue-requests", 16)])
def test_bodies_that_stall_give_way_to_one_that_comes(models, connections, flags):
    size = 2 * MIB if "8MiB" in flags else 100_000
    with Server(models / "echo", *flags) as server:
        stalled = [
            send(server, connections, head("POST /models/echo/infer", size + 1) + bytes(size))
            for _ in range(4 if "8MiB" in flags else 16)
        ]
        eventually(lambda: server.metric("queue_bytes", model="echo") == len(stalled) * size)
        eventually(lambda: server.infer("echo", x=[[1] * 50_000]).status_code == 200)
        status, body = reply_on(stalled[0])
        assert (status, b"needed its room" in body) == (408, True)


def test_an_upload_that_trickles_is_given_up(models, connections):
    with Server(models, "--request-timeout", 1) as server:
        connection = send(server, connections, head("PUT /models/new", MIB))
        connection.settimeout(0.05)

        def answer():
            with suppress(TimeoutError):
                connection.sendall(b" ")
                return connection.recv(12)

        assert eventually(answer) == b"HTTP/1.1 408"
        assert not list(models.glob(".staged/*"))


def test_unfinished_uploads_are_charged_until_their_clients_leave(models):
    with Server(models, "--memory-budget", "40MiB") as server:
        start = head("POST /v2/repository/models/new/load", 32 * MIB) + bytes(16 * MIB)
        with ExitStack() as connections:
            send(server, connections, start)
            eventually(lambda: used(server) >= 16 * MIB)
            for _ in range(4):
                send(server, connections, start)
                assert used(server) <= 40 * MIB
            eventually(lambda: {408, 503} & {line.get("status") for line in server.logs()})
        eventually(lambda: used(server) < MIB)


def test_an_unread_reply_is_charged_until_its_client_leaves(models):
    with Server(models) as server:
        with ExitStack() as connections:
            assert send(server, connections, asking_for(32)).recv(12) == b"HTTP/1.1 200"
            assert used(server) >= 31 * MIB
        eventually(lambda: used(server) < MIB)


def test_an_unread_reply_is_given_up_in_time(models, connections):
    with Server(models, "--request-timeout", 3) as server:
        connection = send(server, connections, asking_for(32))
        connection.recv(1, socket.MSG_PEEK)
        eventually(lambda: used(server) < MIB)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            reply_on(connection)


def test_unread_replies_give_way_when_memory_is_short(models, connections):
    with Server(models, "--memory-budget", "128MiB") as server:
        for _ in range(6):
            send(server, connections, asking_for(24)).recv(1)

        def answer():  # it may be refused until the others have been waited for long enough
            status, body = reply_on(send(server, connections, asking_for(32)))
            return status == 200 and body

        body = eventually(answer)
        assert (np.load(io.BytesIO(body)) == 1).all()


def test_a_long_reply_arrives_whole_over_tls(models, tmp_path, connections):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "pem"
    )
    with Server(models, "--tls-cert", pem, "--tls-key", pem, verify=context) as server:
        connection = context.wrap_socket(server.connect(), server_hostname="127.0.0.1")
        connections.enter_context(connection)
        for _ in range(2):
            connection.sendall(asking_for(16))
            eventually(lambda: used(server) >= 16 * MIB)  # so that the server has had to wait
            assert (np.load(io.BytesIO(reply_on(connection)[1])) == np.ones((2048, 2048))).all()


def test_a_pipeline_that_is_not_read_stops_being_taken_and_is_closed(models, connections):
    with Server(models, "--request-timeout", 2) as server:
        connection = connections.enter_context(server.connect())
        with pytest.raises(ConnectionError):  # far more than the system's buffers hold
            connection.sendall(b"GET / HTTP/1.1\r\n\r\n" * 4_000_000)
        assert_serves(server)
        eventually(lambda: used(server) < 100_000)


def test_a_client_that_leaves_behind_a_pipeline_is_noticed(models):
    body = json.dumps({"inputs": {"x": [[1]] * 600}}).encode().replace(b" ", b"")
    with Server(models) as server:
        with ExitStack() as connections:
            first = head("POST /models/echo/infer", 2) + b"{"
            send(server, connections, head("POST /models/heavy/infer", len(body)) + body + first)
            eventually(lambda: server.metric("queue_requests", model="echo"))
        eventually(lambda: server.metric("errors_total", model="echo", version="1", status="499"))


def test_profiling_ends_when_its_client_leaves(models):
    with Server(models) as server:
        with ExitStack() as connections:
            send(server, connections, head("GET /models/heavy/stream?dim=n=5000", 0))
            eventually(lambda: server.metric("queue_requests", model="heavy"))
        eventually(lambda: 499 in [line.get("status") for line in server.logs()])
        assert server.metric("queue_requests", model="heavy") == 0


def test_the_quietest_connection_makes_way_for_a_new_one(models, connections):
    with Server(models, "--max-connections", 8) as server:
        server.http.close()
        silent = [send(server, connections, b"") for _ in range(4)]
        stalled = send(server, connections, head("POST /models/echo/infer", 9))
        # The first answer shows that the server has read that request before the others come.
        for others in (0, 20):
            for _ in range(others):
                send(server, connections, head("POST /models/echo/infer", 9))
            assert reply_on(send(server, connections, head("GET /v2/health/live", 0)))[0] == 200
        assert [connection.recv(1) for connection in silent] == [b""] * 4
        assert reply_on(stalled)[0] == 503
        assert "8 connections are open" in str(server.logs())


def test_a_low_soft_limit_on_files_is_raised(models, connections):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
    try:
        server = Server(models)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    with server:
        idle = [send(server, connections, b"") for _ in range(200)]
        idle[0].sendall(head("GET /v2/health/live", 0))
        assert reply_on(idle[0])[0] == 200
        assert reply_on(send(server, connections, head("GET /v2/health/live", 0)))[0] == 200
