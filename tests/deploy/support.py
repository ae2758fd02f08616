"""What the deployment tests share: programs, and requests for the bundled model."""

import os
import shutil
import socket
import threading
import time
from collections import namedtuple
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.harness import eventually

ROOT = Path(__file__).parents[2]
# The picture in it is of a two.
REQUEST = (ROOT / "models/digits/request.json").read_bytes()

Outcome = namedtuple("Outcome", "sent fault")


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return found or pytest.skip(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/v2/health/ready").status_code == 200
    return False


def assert_reads_a_two(http):
    reply = http.post("/models/digits/infer", content=REQUEST)
    assert reply.status_code == 200, reply.text
    ((scores,),) = reply.json()["outputs"].values()
    assert scores.index(max(scores)) == 2


@contextmanager
def load(url, clients=8, headers=None):
    """Gives a list that grows by an `Outcome` for each request."""
    outcomes, stop = [], threading.Event()

    def ask():
        # Plain HTTP needs no certificates, which are slow to load.
        options = {"headers": headers, "timeout": 30, "trust_env": False, "verify": False}
        with httpx.Client(base_url=url, **options) as http:
            while not stop.is_set():
                sent, fault = time.monotonic(), None
                try:
                    assert_reads_a_two(http)
                except Exception as error:
                    fault = repr(error)
                outcomes.append(Outcome(sent, fault))

    threads = [threading.Thread(target=ask) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def await_more(outcomes, count):
    goal = len(outcomes) + count
    eventually(lambda: len(outcomes) >= goal, 60)
