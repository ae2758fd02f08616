"""The adapter, on two nodes. Run by hand: tests/deploy/with_ray pytest -s THIS_FILE"""

import os
import shutil
import signal
import socket
import subprocess
import time
import warnings

import httpx
import numpy as np
import pytest
import yaml

from primserve import Error
from tests.checkpoints import write_checkpoint
from tests.deploy.support import ROOT, assert_reads_a_two, await_more, is_ready, load
from tests.harness import HEAVY, eventually, refusal, save, times
from tests.support import DIGITS

# Ray has many warnings of its own.
pytestmark = pytest.mark.filterwarnings("ignore")
with warnings.catch_warnings(action="ignore"):
    import ray
    from ray import serve

    from primserve.ray_serve import build

URL, KEY = "http://127.0.0.1:8000/prefix", {"x-api-key": "k"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(DIGITS, folder / "digits")
    save(folder / "double", times(2))
    save(folder / "heavy", HEAVY)
    write_checkpoint(folder / "embedder")
    return folder


@pytest.fixture(scope="module")
def http(repository, tmp_path_factory):
    assert socket.if_nameindex() == [(1, "lo")], "run this through with_ray"
    config = yaml.safe_load((ROOT / "deploy/ray.yaml").read_text())
    config["proxy_location"] = "HeadOnly"  # the nodes share one address
    (application,) = config["applications"]
    application["route_prefix"] = "/prefix"
    application["args"] = {"repository": str(repository), "flags": "--poll 0.5 --max-body-size 8MB"}
    application["runtime_env"] = {"env_vars": {"PRIMSERVE_API_KEY": "k"}}
    (deployment,) = application["deployments"]
    deployment["ray_actor_options"]["num_cpus"] = 3  # a whole node
    hasty = {"upscale_delay_s": 1, "look_back_period_s": 2, "metrics_interval_s": 1}
    deployment["autoscaling_config"] = {"max_replicas": 2, "target_ongoing_requests": 1, **hasty}
    path = tmp_path_factory.mktemp("config") / "ray.yaml"
    path.write_text(yaml.safe_dump(config))
    subprocess.run(["serve", "run", "--non-blocking", path], check=True)
    ray.init(log_to_driver=False)
    with httpx.Client(base_url=URL, headers=KEY, timeout=30, trust_env=False) as client:
        eventually(lambda: is_ready(client), 120)
        yield client


def replicas():
    time.sleep(0.5)
    details = serve.context._get_global_client().get_serve_details()
    found = details["applications"]["primserve"]["deployments"]["primserve"]["replicas"]
    return [replica for replica in found if replica["state"] == "RUNNING"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "`repository`"),
        ({"repository": "m", "poll": "5"}, "'poll'"),
        ({"repository": "m", "flags": "--pol 5"}, "--pol"),
        ({"repository": "m", "flags": "--threads 0"}, "--threads"),
        ({"repository": "m", "flags": "--tls-cert=c"}, "--tls-cert does not apply"),
        ({"repository": "m", "flags": "other"}, "only flags"),
    ],
)
def test_bad_arguments(args, cause):
    with pytest.raises(Error, match=cause):
        build(args)


def test_both_protocols(http):
    assert_reads_a_two(http)
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    reply = http.post("/v2/models/double/infer", json={"inputs": [tensor]})
    assert reply.json()["outputs"][0]["data"] == [2, 4]
    large = np.arange(500_000).reshape(1, -1)
    reply = http.post("/models/double/infer", json={"inputs": {"x": large.tolist()}})
    np.testing.assert_array_equal(reply.json()["outputs"]["y"], 2 * large)
    reply = http.post("/models/heavy/infer", json={"inputs": {"x": [[1]] * 2048}})
    assert reply.json()["outputs"]["y"] == [[2048**2]] * 2048


def test_texts(http):
    vectors = http.post("/embed", json={"inputs": ["a cat", "b"] * 500}).json()
    assert vectors == vectors[:2] * 500
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    refused = http.post("/v1/embeddings", json={"model": "other", "input": "a"})
    assert refused.json()["error"]["code"] == "model_not_found"


def test_the_other_routes(http):
    names = {model["name"] for model in http.get("/models").json()["models"]}
    assert names == {"digits", "double", "embedder", "heavy"}
    assert http.get("/models/digits/stream?dim=batch=3").json()["shapes"]["image"][0] == 3
    assert "primserve_requests_total" in http.get("/metrics").text
    assert "/prefix/openapi.json" in http.get("/docs").text
    assert http.get("/version", headers={"x-request-id": "mine"}).headers["x-request-id"] == "mine"


def test_threads_come_from_the_share_of_cpus(http):
    assert http.get("/engines").json()["engines"][0]["threads"] == 3


def test_refusals(http):
    assert "key" in refusal(http.get("/models", headers={"x-api-key": "wrong"}), 401)
    assert "'digits'" in refusal(http.post("/models/digit/infer", json={}), 404)
    assert "max-body-size" in refusal(
        http.post("/models/double/infer", content=bytes(9_000_000)), 413
    )
    for reply in (
        http.put("/models/new", json=times(3)),
        http.put("/models/double"),
        http.delete("/models/double"),
        http.post("/v2/repository/models/double/load"),
        http.post("/v2/repository/models/double/unload"),
    ):
        assert "off on Ray Serve" in refusal(reply, 403)


def test_a_model_that_comes_to_the_repository_is_served(http, repository):
    save(repository / "triple", times(3))
    eventually(lambda: http.get("/v2/models/triple/ready").status_code == 200)
    reply = http.post("/models/triple/infer", json={"inputs": {"x": [[2]]}})
    assert reply.json() == {"outputs": {"y": [[6]]}}


def test_a_broken_model_fails_the_deployment(http, tmp_path):
    (tmp_path / "broken.onnx").write_text("not a model")
    application = build({"repository": str(tmp_path)})
    with pytest.raises(RuntimeError, match="failed"):
        serve.run(application, name="broken", route_prefix="/broken")
    status = serve.status().applications["broken"].deployments["primserve"]
    assert "model 'broken' failed to load" in status.message
    serve.delete("broken")


def test_load_adds_a_replica_and_a_kill_fails_no_new_request(http):
    assert len(replicas()) == 1
    with load(URL, headers=KEY) as outcomes:
        eventually(lambda: len({replica["node_id"] for replica in replicas()}) == 2, 120)
        await_more(outcomes, 300)
        victim = replicas()[0]["pid"]
        os.kill(victim, signal.SIGKILL)
        killed = time.monotonic()
        eventually(lambda: len({replica["pid"] for replica in replicas()} - {victim}) == 2, 120)
        replaced = time.monotonic() - killed
        await_more(outcomes, 300)
    failed = [outcome for outcome in outcomes if outcome.fault]
    print(f"\n{len(failed)} of {len(outcomes)} requests failed; replaced in {replaced:.0f} s")
    assert not [outcome for outcome in failed if outcome.sent > killed]
