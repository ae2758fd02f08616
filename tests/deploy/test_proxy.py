"""deploy/haproxy.cfg as it is, before real servers that it finds through DNS, as under Compose."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.deploy.support import ROOT, await_more, free_port, is_ready, load, program
from tests.server.harness import Server, eventually, refusal
from tests.support import DIGITS

HOSTS = "127.0.0.2", "127.0.0.3"


@contextmanager
def running(*command, **env):
    with subprocess.Popen(command, env=os.environ | env) as process:
        try:
            yield
        finally:
            process.kill()


def answered(server):
    return server.metric("requests_total", model="digits", version="1")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda s: s.name)
def test_ending_a_replica_under_load_fails_no_request(ending):
    haproxy, dnsmasq = program("haproxy"), program("dnsmasq")
    port, dns, address = free_port(), free_port(), f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        victim, survivor = (
            stack.enter_context(Server(DIGITS, "--host", h, "--port", port, "--shutdown-delay", 3))
            for h in HOSTS
        )
        alone = ["-k", "-C/dev/null", "--pid-file", "--no-resolv", "--no-hosts", "-za127.0.0.1"]
        records = [f"--host-record=replica,{host}" for host in HOSTS]
        stack.enter_context(running(dnsmasq, *alone, f"--port={dns}", *records))
        stack.enter_context(
            running(
                *(haproxy, "-q", "-f", ROOT / "deploy/haproxy.cfg"),
                PROXY_DNS=f"127.0.0.1:{dns}",
                PROXY_ADDRESS=address,
                PROXY_REPLICA_PORT=str(port),
            )
        )
        proxy = stack.enter_context(httpx.Client(base_url=f"http://{address}", trust_env=False))
        eventually(lambda: is_ready(proxy))

        with load(proxy.base_url) as outcomes:
            eventually(lambda: min(answered(victim), answered(survivor)) > 50)
            victim.process.send_signal(ending)
            assert victim.process.wait(30) == (0 if ending == signal.SIGTERM else -ending)
            await_more(outcomes, 500)
        assert not [outcome.fault for outcome in outcomes if outcome.fault]

        survivor.process.kill()
        survivor.process.wait()
        assert refusal(proxy.get("/models"), 503) == "no replica is ready"
