"""What a web page can make a browser send to a server on loopback."""

import pytest

from primserve.api.access import Access
from primserve.serving.errors import RequestError
from primserve.serving.settings import Settings
from tests.harness import Server, refusal, save, times


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    save((folder := tmp_path_factory.mktemp("local")) / "m", times(2))
    with Server(
        folder, "--allowed-host", "Models.example", "--allowed-host", "b.example"
    ) as server:
        yield server


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "evil.example:8000"},
        {"host": "evil.example", "origin": "http://evil.example", "sec-fetch-site": "same-origin"},
        {"host": "localhost.evil.example"},
        {"host": "127.0.0.1.evil.example"},
        {"host": "localhost:80@evil.example"},
        {"host": "203.0.113.5"},
        {"origin": "https://evil.example"},
        {"origin": "null"},
    ],
    ids=str,
)
def test_a_foreign_host_or_origin_can_neither_change_nor_read(local, headers):
    for route in (
        "PUT /models/m",
        "POST /v2/repository/models/m/unload",
        "GET /models",
        "POST /models/m/infer",
    ):
        reply = local.http.request(*route.split(), json=times(3), headers=headers)
        assert "--allowed-host" in refusal(reply, 403)
    assert local.infer("m", x=[[1]]).json()["outputs"]["y"] == [[2]]


@pytest.mark.parametrize(
    "host",
    [
        "localhost:1",
        "LOCALHOST.",
        "app.localhost",
        "127.0.0.2",
        "[::1]:8000",
        "models.example:443",
        "b.example",
    ],
)
def test_this_machines_names_and_the_allowed_ones_pass(local, host):
    assert local.http.put(
        "/models/m", headers={"host": host, "origin": f"http://{host}"}
    ).is_success


def test_a_page_on_another_port_cannot_change_models(local):
    refusal(local.http.delete("/models/m", headers={"origin": "http://127.0.0.1:1"}), 403)


def test_a_key_or_a_public_address_takes_any_host_but_no_other_sites_changes():
    Access(Settings(api_key=["k"]), on_loopback=True).check_host({"host": "a.example"})
    public = Access(Settings(allow_model_changes=True), on_loopback=False)
    public.check_host({"host": "a.example"})
    with pytest.raises(RequestError, match="another site"):
        public.check_change({"host": "a.example", "origin": "http://evil.example"})


def test_readiness_gives_its_reason_only_to_a_caller_with_a_key(tmp_path):
    (tmp_path / "broken.onnx").write_text("not a model")
    with Server(tmp_path, "--api-key", "k") as server:
        reply = server.http.get("/v2/health/ready")
        assert (reply.status_code, "broken" in reply.text, "/" in reply.text) == (503, False, False)
        assert "'broken'" in server.http.get("/v2/health/ready", headers={"x-api-key": "k"}).text
