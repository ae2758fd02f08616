import asyncio
import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import safetensors.numpy
import tritonclient.grpc

from primserve.serving.repository import Repository
from primserve.serving.settings import Settings
from tests.harness import (
    COMMAND,
    HEAVY,
    Server,
    eventually,
    network,
    onnx_times,
    refusal,
    save,
    times,
)
from tests.support import op


def factor_of(server, model="m"):
    return server.infer(model, x=[[1]]).json()["outputs"]["y"][0][0]


def test_uploads_become_versions_that_survive_a_kill(tmp_path):
    save(tmp_path / "m", times(2))
    with Server(tmp_path) as server:
        assert server.http.put("/models/m", json=times(3)).json()["versions"] == ["2"]
        reply = server.http.put("/models/new", content=onnx_times(4)).json()
        assert (reply["persisted"], reply["note"]) == (True, None)
        refusal(server.http.put("/models/m", content=onnx_times(5)[:-9]), 400)
        with server.connect() as half_sent:
            half_sent.sendall(b"PUT /models/m HTTP/1.1\r\ncontent-length: 99\r\n\r\n{")
            eventually(lambda: list(tmp_path.glob(".staged/*/m/*")))
            server.process.kill()
            server.process.wait()
    with Server(tmp_path) as server:
        assert (factor_of(server), factor_of(server, "new")) == (3, 4)
        refusal(server.http.get("/v2/models/m/versions/1"), 404)
    assert json.loads((tmp_path / "m" / "model.json").read_text())["constants"]["factor"][
        "data"
    ] == [2]


def test_with_nowhere_to_store_it_an_upload_is_refused(tmp_path):
    with Server(save(tmp_path / "m", times(2)) / "model.json") as server:
        for name in ("m", "other"):
            reply = server.http.put(f"/models/{name}", json=times(3))
            assert "no writable repository" in refusal(reply, 409)
        assert factor_of(server) == 2
        assert [model["name"] for model in server.http.get("/models").json()["models"]] == ["m"]
    assert [path.name for path in tmp_path.rglob("*")] == ["m", "model.json"]


def test_an_upload_never_gives_one_name_to_two_models_on_disk(tmp_path):
    (first := tmp_path / "first").mkdir()
    (second := tmp_path / "second").mkdir()
    with Server(save(tmp_path / "named", times(2)), first, second) as server:
        save(second / "late", times(2))
        refusal(server.http.put("/models/named", json=times(3)), 409)
        assert server.http.put("/models/late", json=times(3)).json()["persisted"]
    assert not list(first.iterdir())
    assert (second / "late" / "2" / "model.json").exists()


def test_a_broken_model_stops_no_other_and_readiness_says_why(tmp_path):
    save(tmp_path / "m", times(2))
    save(tmp_path / "broken", network([op("Rellu", "x", "y")]))
    save(tmp_path / "my model", times(1))
    with Server(tmp_path) as server:
        assert factor_of(server) == 2
        assert server.http.get("/v2/health/live").status_code == 200
        ready = server.http.get("/v2/health/ready")
        assert (ready.status_code, ready.json()["ready"]) == (503, False)
        assert "'broken' failed to load" in ready.json()["error"]
        assert "'my model' cannot name a model" in ready.json()["error"]
        assert "Rellu" in server.http.get("/models/broken").json()["reason"]
        assert "Rellu" in refusal(server.infer("broken", x=[[1]]), 503)

        save(tmp_path / "broken", times(5))
        server.http.put("/models/broken")
        server.http.delete("/models/my model")
        assert factor_of(server, "broken") == 5
        assert server.http.get("/v2/health/ready").status_code == 200


def test_a_model_that_leaves_before_its_turn_does_not_stay_loading(tmp_path):
    (file := tmp_path / "m.onnx").write_bytes(onnx_times(2))
    repository = Repository([tmp_path], Settings())
    file.unlink()
    asyncio.run(repository.load_all())
    assert "failed to load: cannot read" in repository.entry("m").describe_state()


def test_a_half_copied_version_waits_until_it_is_whole(tmp_path):
    save(tmp_path / "m" / "1", times(2))
    with Server(tmp_path, "--poll", 0.05) as server:
        (tmp_path / "m" / "2").mkdir()
        (tmp_path / "m" / "2" / "model.onnx").write_bytes(onnx_times(3)[:40])
        eventually(lambda: "cut off" in (server.http.get("/models/m").json()["reason"] or ""))
        assert factor_of(server) == 2
        assert server.http.get("/v2/health/ready").status_code == 200
        (tmp_path / "m" / "2" / "model.onnx").write_bytes(onnx_times(3))
        eventually(lambda: factor_of(server) == 3)


def test_probes_are_answered_while_a_model_loads(server, repository):
    # Reading a pipe waits for its writer, which holds the load for as long as we like.
    (repository / "slow" / "1").mkdir(parents=True)
    os.mkfifo(pipe := repository / "slow" / "1" / "network.json")
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(server.http.put, "/models/slow")
        with pipe.open("w") as writer:
            assert server.http.get("/v2/health/ready").status_code == 200
            assert "is loading" in refusal(server.infer("slow", x=[[1]]), 503)
            assert factor_of(server, "double") == 2
            writer.write(json.dumps(times(9)))
        assert loading.result().status_code == 200
    assert factor_of(server, "slow") == 9


def test_reloads_under_load_fail_nothing_and_mix_nothing(server):
    server.http.put("/models/reloaded", json=times(1))
    done = threading.Event()
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 9], "data": [1] * 9}]}

    def keep_asking():
        seen = set()
        while not done.is_set():
            reply = server.http.post("/v2/models/reloaded/infer", json=request).json()
            assert reply["outputs"][0]["data"] == [int(reply["model_version"])] * 9
            seen.add(reply["model_version"])
        return seen

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for version in range(2, 9):
                server.http.put("/models/reloaded", json=times(version)).raise_for_status()
        finally:
            done.set()
        assert len(set().union(*(each.result() for each in askers))) > 1


def test_unloading_returns_the_weights(server):
    def resident():
        metrics = server.http.get("/metrics").text
        return float(metrics.partition("\nprocess_resident_memory_bytes ")[2].split()[0])

    size = 64 * 2**20
    model = network([op("MatMul", "x w", "y")], shape=("batch", 4096)) | {"weights": "w"}
    weights = safetensors.numpy.save({"w": np.ones((4096, 4096), np.float32)})
    server.http.put("/models/large", files={"model": json.dumps(model), "w": ("w", weights)})
    assert server.infer("large", x=[[1] * 4096] * 2).json()["outputs"]["y"][0][0] == 4096
    refusal(server.infer("large", x=[[1]]), 400)
    loaded = resident()
    server.http.delete("/models/large")
    assert loaded - resident() > 0.9 * size


def test_sigterm_fails_readiness_serves_on_drains_and_exits_with_0(tmp_path):
    save(tmp_path / "m", times(2))
    with Server(tmp_path, "--shutdown-delay", 2) as server, server.connect() as accepted:
        body = b'{"inputs": {"x": [[21]]}}'
        accepted.sendall(b"POST /models/m/infer HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body))
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "shutting down" in server.http.get("/v2/health/ready").text)
        assert factor_of(server) == 2
        assert server.http.get("/v2/health/live").status_code == 200

        def port_is_closed():
            with suppress(ConnectionError), server.connect():
                return False
            return True

        eventually(port_is_closed)
        accepted.sendall(body)
        assert accepted.makefile("rb").read().endswith(b'{"outputs":{"y":[[42.0]]}}')
        assert server.process.wait(30) == 0


def test_sigterm_lets_a_grpc_call_finish(tmp_path):
    save(tmp_path / "heavy", HEAVY)
    with Server(tmp_path, "--grpc-port", 0) as server, ThreadPoolExecutor() as pool:
        x = tritonclient.grpc.InferInput("x", [3000, 1], "FP32")
        x.set_data_from_numpy(np.ones((3000, 1), np.float32))
        with tritonclient.grpc.InferenceServerClient(server.started["grpc"]) as client:
            call = pool.submit(client.infer, "heavy", [x])
            eventually(lambda: server.metric("queue_requests", model="heavy") or call.done())
            server.process.send_signal(signal.SIGTERM)
            np.testing.assert_allclose(call.result().as_numpy("y"), 3000**2, rtol=1e-4)
        assert server.process.wait(30) == 0


def test_ctrl_c_does_not_wait_for_the_delay(tmp_path):
    with Server(tmp_path, "--shutdown-delay", 3600) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0


def test_a_bad_start_says_why(server, tmp_path):
    http_port, grpc_port = (server.started[key].rpartition(":")[2] for key in ("url", "grpc"))
    (junk := tmp_path / "junk.pem").touch()
    starts = {
        "nowhere does not exist": [tmp_path / "nowhere"],
        "cannot listen on 127.0.0.1": [tmp_path, "--port", http_port],
        "cannot listen for gRPC": [tmp_path, "--port", "0", "--grpc-port", grpc_port],
        "cannot use --tls-cert": [tmp_path, "--port", "0", "--tls-cert", junk, "--tls-key", junk],
        "not empty": [tmp_path, "--port", "0", "--api-key", ""],
        "64MiB": [tmp_path, "--max-body-size", "much"],
    }
    for cause, arguments in starts.items():
        result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=30)
        assert result.returncode
        assert cause in result.stderr
        assert "Traceback" not in result.stderr
