import json

import numpy as np
import pytest
import safetensors.numpy

import primserve
from tests.api.task_models import TASK_PATHS
from tests.harness import network, onnx_times, refusal, times
from tests.support import DIGITS, op


def test_the_sample_request_shows_a_two(server):
    reply = server.http.post("/models/digits/infer", content=(DIGITS / "request.json").read_bytes())
    assert np.argmax(reply.json()["outputs"]["probabilities"]) == 2


def test_the_library_describes_itself(server):
    version = server.http.get("/version").json()
    assert version["version"] == "{major}.{minor}.{patch}".format(**version)
    assert version["version"] == primserve.__version__
    assert version["hash"]
    (engine,) = server.http.get("/engines").json()["engines"]
    assert engine == {"kind": "cpu", "index": 0} | {
        k: server.started[k] for k in ("isa", "threads")
    }

    listing = server.http.get("/primitives").json()
    convolution = server.http.get("/primitives/convolution").json()
    assert convolution in listing["primitives"]
    assert "f32" in convolution["data_types"]
    assert len(convolution["implementations"]) > 1
    assert "Convolution" in listing["ops"]
    assert "did you mean 'convolution'" in refusal(server.http.get("/primitives/convolve"), 404)


def test_a_model_describes_itself(server):
    model = server.http.get("/models/digits").json()
    assert model["state"] == "ready"
    assert model["inputs"] == [{"name": "image", "dtype": "f32", "shape": ["batch", 1, 8, 8]}]
    assert model["outputs"] == [{"name": "probabilities", "dtype": "f32", "shape": ["batch", 10]}]
    assert model["memory"]["weights"] >= 512 * 10 * 4
    assert model["batching"]
    assert model in server.http.get("/models").json()["models"]
    assert "may mix the rows" in server.http.get("/models/mixing").json()["batching_obstacle"]


def test_the_stream_shows_fused_and_timed_primitives(server):
    stream = server.http.get("/models/digits/stream", params={"dim": "batch=3"}).json()
    assert stream["shapes"] == {"image": [3, 1, 8, 8]}
    convolutions = [step for step in stream["primitives"] if step["primitive"] == "convolution"]
    assert len(convolutions) == 2
    for step in convolutions:
        assert "relu" in step["post_ops"][0]
        assert step["milliseconds"] > 0
    assert "NAME=SIZE" in refusal(server.http.get("/models/digits/stream?dim=batch"), 400)
    assert "did you mean 'batch'" in refusal(
        server.http.get("/models/digits/stream?dim=bach=1"), 400
    )
    refusal(server.http.get("/models/digits/stream?dim=batch=999999999"), 413)


def test_every_openapi_example_works(server):
    assert "openapi.json" in server.http.get("/docs").text
    tried = set()
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        for method, operation in (
            () if path in TASK_PATHS or path.endswith("completions") else methods.items()
        ):
            if method == "delete" or path.endswith("unload"):
                assert server.http.put("/models/relu").status_code == 200
            values = {
                each["name"]: each.get("example") or next(iter(each["examples"].values()))["value"]
                for each in operation.get("parameters", ())
                if each["in"] == "path"
            }
            content = operation.get("requestBody", {}).get("content", {})
            example = content.get("application/json", {}).get("example")
            reply = server.http.request(method, path.format(**values), json=example)
            assert reply.status_code == 200, (path, reply.text)
            tried.add(path)
    assert {"/models/{name}/infer", "/v2/models/{name}/versions/{version}/infer"} <= tried


def test_the_router_fails_in_the_common_form(server):
    assert "/nowhere" in refusal(server.http.get("/nowhere"), 404)
    assert "GET" in refusal(server.http.get("/models/digits/infer"), 405)
    assert "did you mean 'digits'" in refusal(server.infer("digit", image=[]), 404)


_WEIGHTED = network([op("Multiply", "x w", "y")]) | {"weights": "w.safetensors"}
_WEIGHTS = safetensors.numpy.save({"w": np.float32([5])})


@pytest.mark.parametrize(
    "upload",
    [
        {"json": times(5)},
        {"content": json.dumps(times(5)).encode("utf-16")},
        {"content": onnx_times(5), "headers": {"content-type": "application/json"}},
        {"content": iter([onnx_times(5)[:9], onnx_times(5)[9:]])},
        {"files": {"model": json.dumps(_WEIGHTED), "weights": ("w.safetensors", _WEIGHTS)}},
        {"data": {"model": json.dumps(_WEIGHTED)}, "files": {"w": ("w.safetensors", _WEIGHTS)}},
        {"files": {"file": ("mine.onnx", onnx_times(5))}},
    ],
)
def test_a_model_can_be_uploaded_and_unloaded(server, upload):
    reply = server.http.put("/models/uploaded", **upload)
    assert reply.json()["state"] == "ready"
    assert server.infer("uploaded", x=[[1, 2]]).json() == {"outputs": {"y": [[5, 10]]}}
    assert server.http.delete("/models/uploaded").json()["state"] == "unloaded"
    assert "is unloaded" in refusal(server.infer("uploaded", x=[[1, 2]]), 404)


@pytest.mark.parametrize(
    ("upload", "cause"),
    [
        ({"json": network([op("Rellu", "x", "y")])}, "did you mean 'ReLU'"),
        ({"json": network([op("Add", "x z", "y"), op("ReLU", "y", "z")])}, "cycle"),
        ({"json": network([op("Add", "x bias", "y")])}, "'bias'"),
        ({"json": _WEIGHTED}, "'w.safetensors' is missing"),
        ({"json": [1]}, "dictionary"),
        ({"content": json.dumps(times(5))[:-9]}, "cut off"),
        ({"content": onnx_times(5)[:-20]}, "cut off"),
        (
            {"files": {"model": json.dumps(_WEIGHTED), "w": ("w.safetensors", _WEIGHTS[:-1])}},
            "cut off",
        ),
        ({"files": {"w": ("w.safetensors", _WEIGHTS)}}, "a part called `model`"),
        ({"files": {"model": onnx_times(5), "other": ("model.json", "{}")}}, "got two"),
        ({"content": "x", "headers": {"content-type": "multipart/form-data"}}, "boundary"),
    ],
)
def test_a_failed_load_says_why_and_leaves_the_model_serving(server, upload, cause):
    assert cause in refusal(server.http.put("/models/double", **upload), 400)
    assert server.infer("double", x=[[4]]).json() == {"outputs": {"y": [[8]]}}
    assert server.http.get("/v2/health/ready").json() == {"ready": True}
