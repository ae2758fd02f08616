import json
import ssl
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import tritonclient.grpc
import trustme
from tritonclient.utils import InferenceServerException

from primserve.api.access import Access
from primserve.serving.errors import RequestError
from primserve.serving.settings import Settings
from tests.harness import Server, network, onnx_times, refusal, save, times
from tests.support import op


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, authority):
    folder = tmp_path_factory.mktemp("guarded")
    save(folder / "m", times(2))
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    authority.configure_trust(context := ssl.create_default_context())
    flags = ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem", "--grpc-port", 0]
    keys = {"PRIMSERVE_API_KEY": "first-secret second-secret", "PRIMSERVE_ADMIN_KEY": "top-secret"}
    with Server(folder, *flags, "--access-log", env=keys, verify=context) as server:
        yield server
        assert "secret" not in json.dumps(server.logs())


def test_callers_need_a_key_and_probes_do_not(guarded):
    assert guarded.url.startswith("https://")
    for path in ("/v2/health/live", "/v2/health/ready", "/docs"):
        assert guarded.http.get(path).status_code == 200
    for method, path in [("POST", "/models/m/infer"), ("GET", "/v2/models/m"), ("GET", "/metrics")]:
        ask = partial(guarded.http.request, method, path, json={"inputs": {"x": [[1]]}})
        for headers in ({}, bearer("first"), {"authorization": "Bearer"}, {"x-api-key": b"\xe9"}):
            refusal(ask(headers=headers), 401)
        for headers in (
            bearer("first-secret"),
            {"x-api-key": "second-secret"},
            bearer("top-secret"),
        ):
            assert ask(headers=headers).status_code == 200


@pytest.mark.parametrize(
    "route",
    [
        "DELETE /models/m",
        "PUT /models/m",
        "POST /v2/repository/models/m/unload",
        "POST /v2/repository/models/m/load",
    ],
)
def test_changes_need_the_admin_key(guarded, route):
    assert "admin key" in refusal(
        guarded.http.request(*route.split(), headers=bearer("first-secret")), 403
    )
    assert guarded.http.request(*route.split(), headers=bearer("top-secret")).status_code == 200
    guarded.http.put("/models/m", headers=bearer("top-secret"))


def test_grpc_has_the_same_keys_and_certificate(guarded, authority):
    x = tritonclient.grpc.InferInput("x", [1, 1], "FP32").set_data_from_numpy(np.float32([[4]]))
    with (
        authority.cert_pem.tempfile() as root,
        tritonclient.grpc.InferenceServerClient(
            guarded.started["grpc"], ssl=True, root_certificates=root
        ) as client,
    ):
        assert client.is_server_ready()
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("m", [x])
        assert client.infer("m", [x], headers=bearer("first-secret")).as_numpy("y") == 8
        for change in (client.unload_model, client.load_model):
            with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
                change("m", headers=bearer("first-secret"))
            change("m", headers=bearer("top-secret"))


def test_beyond_loopback_changes_are_off_until_turned_on():
    closed = Access(Settings(), on_loopback=False)
    closed.check_load({})
    with pytest.raises(RequestError, match="--allow-model-changes"):
        closed.check_change({})
    Access(Settings(allow_model_changes=True), on_loopback=False).check_change({})
    Access(Settings(admin_key=["k"]), on_loopback=False).check_change(bearer("k"))


def test_a_server_on_every_interface_takes_no_uploads_or_unloads(tmp_path):
    save(tmp_path / "m", times(2))
    with Server(tmp_path, "--host", "0.0.0.0") as server:
        files = {"parameters": {"file:1/model.onnx": ""}}
        refusal(server.http.put("/models/m", content=onnx_times(3)), 403)
        refusal(server.http.post("/v2/repository/models/m/load", json=files), 403)
        refusal(server.http.delete("/models/m"), 403)
        refusal(server.http.post("/v2/repository/models/m/unload"), 403)
        assert server.http.put("/models/m").json()["versions"] == ["1"]


def test_a_page_from_another_site_cannot_change_models(server):
    reply = server.http.post(
        "/v2/repository/models/double/unload", headers={"sec-fetch-site": "cross-site"}
    )
    refusal(reply, 403)


def test_names_cannot_leave_the_models_folder(server, repository):
    weighted = network([op("Add", "x dense.bias", "y")])
    for name in (
        "../../../digits/weights.safetensors",
        str(repository / "digits/weights.safetensors"),
    ):
        reply = server.http.put("/models/thief", json=weighted | {"weights": name})
        assert "outside the model's folder" in refusal(reply, 400)
    files = {"model": json.dumps(times(1)), "extra": ("../../../escaped", b"x")}
    assert "outside the model's folder" in refusal(
        server.http.put("/models/thief", files=files), 400
    )
    for name in ("%2E%2E", "..%2Fescaped", "team/m", "stats", "my%20model", "m%00"):
        assert "cannot name a model" in refusal(
            server.http.put(f"/models/{name}", json=times(1)), 400
        )
    assert not list(repository.parent.rglob("escaped"))


def test_a_hugging_face_cache_loads_through_its_links(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    (blobs / "01").write_text(json.dumps(network([op("Add", "x w", "y")]) | {"weights": "w"}))
    (blobs / "02").write_bytes(safetensors.numpy.save({"w": np.float32([5])}))
    (snapshot / "adder.json").symlink_to("../../blobs/01")
    (snapshot / "w").symlink_to("../../blobs/02")
    with Server(snapshot / "adder.json") as server:
        assert server.infer("adder", x=[[1]]).json()["outputs"]["y"] == [[6]]
