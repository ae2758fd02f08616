"""What other clients than tritonclient send to /v2."""

import gzip
import json
import zlib

import numpy as np
import pytest

from tests.harness import refusal

ROUTE = "/v2/models/double/infer"


def request(**changes):
    return {
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]} | changes
        ]
    }


def binary(server, document, tensors, model="double"):
    text = json.dumps(document).encode()
    headers = {"inference-header-content-length": str(len(text))}
    return server.http.post(f"/v2/models/{model}/infer", content=text + tensors, headers=headers)


def test_the_probes_have_the_bodies_that_kserve_reads(server):
    assert server.http.get("/v2/health/live").json() == {"live": True}
    assert server.http.get("/v2/health/ready").json() == {"ready": True}
    assert server.http.get("/v2/models/double/ready").json() == {"name": "double", "ready": True}


@pytest.mark.parametrize("data", [[1, 2, 3, 4], [[1, 2], [3, 4.0]]])
def test_data_may_be_flat_or_nested_and_unknown_keys_pass(server, data):
    document = request(data=data, parameters=None) | {"model_name": "double", "id": "[é"}
    assert server.http.post(ROUTE, json=document).json() == {
        "model_name": "double",
        "model_version": "1",
        "id": "[é",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [2, 2], "data": [2, 4, 6, 8]}],
    }


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({}, "inputs: Field required"),
        ({"inputs": []}, "missing input 'x'"),
        ({"inputs": request()["inputs"] * 2}, "lists 'x' twice"),
        (request(data=[1, 2, 3]), "expected data for shape [2, 2], got shape [3]"),
        (request(data=[[1, 2, 3, 4]]), "got shape [1, 4]"),
        (request(data=[[1], [2, 3, 4]]), "rectangular"),
        (request(data=None), "expected `data`"),
        (request(shape=[-2, -2]), "inputs[0].shape[0]"),
        (request(shape=[2, 2.5]), "inputs[0].shape[1]"),
        (request(shape=[2**31 - 1] * 8), "expected data for shape"),
        (request(shape=[0] + [2**31 - 1] * 8, data=[]), "too large"),
        (request(parameters={"binary_data_size": 0}), "both"),
        (request() | {"parameters": {"timeout": -1}}, "parameters.timeout"),
        (request() | {"parameters": {"data": [1, 2]}, "id": {"data": [1]}}, "id: "),
    ],
)
def test_bad_requests_are_explained(server, document, cause):
    assert cause in refusal(server.http.post(ROUTE, json=document), 400)


def test_binary_sizes_must_add_up(server):
    document = request(data=None, parameters={"binary_data_size": 16})
    assert binary(server, document, bytes(16)).json()["outputs"][0]["data"] == [0] * 4
    for size in (15, 17):
        assert f"16 bytes of tensors after the JSON, got {size}" in refusal(
            binary(server, document, bytes(size)), 400
        )
    document = request(data=None, parameters={"binary_data_size": 12})
    assert "expected 16 bytes for shape [2, 2]" in refusal(binary(server, document, bytes(12)), 400)
    document = request(data=None, datatype="BOOL", parameters={"binary_data_size": 4})
    assert "got 2" in refusal(binary(server, document, b"\0\1\2\1", "boolean"), 400)
    for length in ("-1", "999", "x"):
        reply = server.http.post(
            ROUTE, json=request(), headers={"inference-header-content-length": length}
        )
        assert "Inference-Header-Content-Length" in refusal(reply, 400)


def test_a_body_without_json_is_the_one_input(server):
    headers = {"inference-header-content-length": "0"}
    reply = server.http.post(ROUTE, content=np.float32([1, 2, 3]).tobytes(), headers=headers)
    length = int(reply.headers["inference-header-content-length"])
    assert json.loads(reply.content[:length])["outputs"][0]["shape"] == [1, 3]
    assert reply.content[length:] == np.float32([2, 4, 6]).tobytes()
    for model, cause in {"pair": "has 2", "image": "only one free dimension"}.items():
        reply = server.http.post(f"/v2/models/{model}/infer", content=bytes(12), headers=headers)
        assert cause in refusal(reply, 400)


def test_a_reply_is_compressed_only_when_asked_by_name(server):
    for accepted, coding in {"gzip": "gzip", "deflate": "deflate", "gzip, deflate": None}.items():
        reply = server.http.post(ROUTE, json=request(), headers={"accept-encoding": accepted})
        assert reply.headers.get("content-encoding") == coding
        assert reply.json()["outputs"][0]["data"] == [2, 4, 6, 8]
    failure = server.http.post(ROUTE, json={}, headers={"accept-encoding": "gzip"})
    assert "content-encoding" not in failure.headers


@pytest.mark.parametrize(
    ("coding", "body", "status", "cause"),
    [
        ("gzip", gzip.compress(b"{}")[:-3], 400, "cut off"),
        ("gzip", zlib.compress(b"{}"), 400, "not valid gzip"),
        ("br", b"{}", 415, "'br'"),
    ],
    ids=["cut", "mislabelled", "unknown"],
)
def test_bad_compression(server, coding, body, status, cause):
    reply = server.http.post(ROUTE, content=body, headers={"content-encoding": coding})
    assert cause in refusal(reply, status)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"file:../escaped.onnx": ""}, "outside the model's folder"),
        ({"file:/escaped.onnx": ""}, "outside the model's folder"),
        ({"file:": ""}, "cannot create"),
        ({"file:a\0": ""}, "cannot create"),
        ({"file:1/model.onnx": 5}, "base64"),
        ({"file:1/notes.txt": ""}, "expected a folder with model.json or model.onnx"),
        ([1], "expected an object"),
    ],
)
def test_bad_files_are_refused_and_leave_nothing(server, repository, parameters, cause):
    reply = server.http.post("/v2/repository/models/bad/load", json={"parameters": parameters})
    assert cause in refusal(reply, 400)
    assert not [
        *repository.glob("bad"),
        *repository.glob(".staged/*"),
        *repository.rglob("escaped*"),
    ]


@pytest.mark.parametrize("shape", [[], [1]])
def test_a_scalar_may_come_as_one_element(server, shape):
    reply = server.http.post("/v2/models/scalar/infer", json=request(shape=shape, data=[1.5]))
    assert reply.json()["outputs"][0]["data"] == [1.5]


def test_the_servers_metadata_may_be_asked_for_with_a_slash(server):
    assert server.http.get("/v2/").json()["name"] == "primserve"


def test_inference_is_only_posted(server):
    refusal(reply := server.http.get(ROUTE), 405)
    assert reply.headers["allow"] == "POST"


def test_a_reply_is_not_compressed_where_that_would_only_take_time(server):
    def coding(data, **headers):
        document = request(shape=[1, len(data)], data=data)
        reply = server.http.post(
            ROUTE, json=document, headers={"accept-encoding": "gzip"} | headers
        )
        assert np.float32(reply.json()["outputs"][0]["data"]).tolist() == [2 * x for x in data]
        return reply.headers.get("content-encoding")

    assert coding([1], **{"user-agent": "Go-http-client/1.1"}) is None
    assert coding(np.random.default_rng(0).random(100_000, np.float32).tolist()) is None
    assert coding([0, 1] * 100_000) == "gzip"
