"""deploy/haproxy.cfg as it is, before real servers that it finds through DNS, as under Compose."""

import os
import signal
import subprocess
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.deploy.support import ROOT, await_more, free_port, is_ready, load, program
from tests.harness import Server, eventually, refusal
from tests.support import DIGITS

HOSTS = "127.0.0.2", "127.0.0.3"


@contextmanager
def running(*command, **env):
    with subprocess.Popen(command, env=os.environ | env) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def behind_proxy(*hosts):
    """Gives a client of the proxy, and then a replica for each host."""
    haproxy, dnsmasq = program("haproxy"), program("dnsmasq")
    port, dns, address = free_port(), free_port(), f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(Server(DIGITS, "--host", h, "--port", port, "--shutdown-delay", 3))
            for h in hosts
        ]
        alone = ["-k", "-C/dev/null", "--pid-file", "--no-resolv", "--no-hosts", "-za127.0.0.1"]
        records = [f"--host-record=replica,{host}" for host in hosts]
        stack.enter_context(running(dnsmasq, *alone, f"--port={dns}", *records))
        stack.enter_context(
            running(
                *(haproxy, "-q", "-f", ROOT / "deploy/haproxy.cfg"),
                PROXY_DNS=f"127.0.0.1:{dns}",
                PROXY_ADDRESS=address,
                PROXY_REPLICA_PORT=str(port),
            )
        )
        with httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False) as proxy:
            eventually(lambda: is_ready(proxy))
            yield proxy, *replicas


def answered(server):
    return server.metric("requests_total", model="digits", version="1")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda s: s.name)
def test_ending_a_replica_under_load_fails_no_request(ending):
    with behind_proxy(*HOSTS) as (proxy, victim, survivor), load(proxy.base_url) as outcomes:
        eventually(lambda: min(answered(victim), answered(survivor)) > 50)
        victim.process.send_signal(ending)
        assert victim.process.wait(30) == (0 if ending == signal.SIGTERM else -ending)
        await_more(outcomes, 500)
    assert not [outcome.fault for outcome in outcomes if outcome.fault]


def test_losing_the_last_replica_gives_503_to_the_open_request_and_to_the_next():
    with behind_proxy(HOSTS[0]) as (proxy, last):
        # Frozen, it holds the request until it dies. If it dies sooner, the answer is the same.
        last.process.send_signal(signal.SIGSTOP)
        threading.Timer(0.3, last.process.kill).start()
        for _ in range(2):
            assert refusal(proxy.get("/models"), 503) == "no replica is ready"
