"""A short run of the generation soak, against a real server with room for few pages."""

from benchmarks.serving.generation_soak import soak
from benchmarks.serving.servers import Server
from tests import harness
from tests.decoders import write_decoder

BUDGET = 10 * 2**20


def test_no_request_is_lost_and_no_page_leaks(tmp_path):
    # Wide heads make a page 256 KB, so there is room for fewer than two contexts.
    write_decoder(tmp_path, head_dim=128, num_key_value_heads=4)
    with harness.Server(tmp_path, "--name", "model", "--memory-budget", BUDGET) as server:
        port = int(server.address.partition(":")[2])
        found = soak(Server(server.process, port), clients=8, rounds=4, longest=350, answer=100)
        assert "writes its input" in harness.refusal(server.infer("model"), 400)
    assert (found.lost, found.pages_in_use) == (0, 0), found
    assert found.outcomes["answered"] > 0
    assert found.peak_bytes <= BUDGET
