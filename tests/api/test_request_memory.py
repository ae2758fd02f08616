"""Short requests that would take much memory to read or to answer."""

import base64
import gzip
import io
import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from tests.harness import Server, eventually, identity, network, refusal, save
from tests.support import op

MIB = 2**20


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    save(folder / "echo", identity())
    save(folder / "wide", identity("s64"))
    with Server(folder, "--memory-budget", "48MiB") as server:
        yield server


@pytest.fixture(autouse=True)
def _everything_is_credited(small):
    yield
    eventually(lambda: small.metric("memory_used_bytes") < MIB)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def post(server, content, model="echo", **headers):
    return server.http.post(f"/models/{model}/infer", content=content, headers=headers)


@pytest.mark.parametrize("zeros", [1000, 20_000, 200_000])
def test_text_among_numbers_is_named(small, zeros):
    assert "got text" in refusal(small.infer("echo", x=[[0] * zeros + ["a" * 4000]]), 400)


def test_empty_rows_count_as_json_and_not_as_bytes(small):
    assert post(small, npy(np.empty((100_000, 0)))).json()["outputs"]["y"] == [[]] * 100_000
    assert "--max-request-memory" in refusal(post(small, npy(np.empty((2 * 10**9, 0)))), 413)
    many = npy(np.empty((10**9, 0)))
    assert "the reply as JSON" in refusal(post(small, many), 413)
    assert np.load(io.BytesIO(post(small, many, accept="application/x-npy").content)).shape == (
        10**9,
        0,
    )


def test_empty_lists_are_read_without_an_object_each(small):
    body = gzip.compress(b'{"inputs": {"x": [%b[]]}}' % (b"[]," * 2_000_000))
    reply = post(small, body, accept="application/x-npy", **{"content-encoding": "gzip"})
    assert np.load(io.BytesIO(reply.content)).shape == (2_000_001, 0)


def many_entries():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in range(60_000):
            archive.writestr(str(name), b"")
    return file.getvalue()


@pytest.mark.parametrize(
    ("model", "body", "coding"),
    [
        ("echo", lambda: gzip.compress(bytes(60 * MIB), 1), "gzip"),
        ("wide", lambda: npy(np.zeros((1, 8 * MIB), np.uint8)), "identity"),
        ("wide", lambda: b'{"inputs": {"x": [[%b0]]}}' % (b"0," * 7 * MIB), "identity"),
        ("echo", many_entries, "identity"),
    ],
    ids=["unpacking", "widening a file", "widening JSON", "a directory"],
)
def test_what_reading_would_take_is_held_to_the_budget(small, model, body, coding):
    reply = post(small, body(), model, **{"content-encoding": coding})
    assert "--memory-budget" in refusal(reply, 503 if coding == "gzip" else 413)


def test_what_writing_would_take_is_held_to_the_budget(small):
    x = np.random.default_rng(0).random((1, 4 * MIB), np.float32) * 1e-9
    binary = post(small, npy(x[:, : 2 * MIB]), accept="application/x-npy")
    np.testing.assert_array_equal(np.load(io.BytesIO(binary.content)), x[:, : 2 * MIB])
    assert "--memory-budget" in refusal(post(small, npy(x)), 503)

    tensor = {"name": "x", "datatype": "FP32", "shape": [300_000, 1], "data": [0] * 300_000}
    outputs = [{"name": "y", "parameters": {"classification": 1}}]
    reply = small.http.post("/v2/models/echo/infer", json={"inputs": [tensor], "outputs": outputs})
    assert "--memory-budget" in refusal(reply, 413)


@pytest.mark.parametrize(
    "document",
    [
        {"inputs": [{}] * 50_000},
        {"inputs": [], "outputs": [{"name": "y" * 500_000}]},
        {"inputs": [{"name": "x" * 500_000, "datatype": "FP32", "shape": []}]},
        {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1] * 50_000}]},
    ],
    ids=["inputs", "output's name", "input's name", "shape"],
)
def test_a_message_repeats_little_of_the_request(small, document):
    assert len(refusal(small.http.post("/v2/models/echo/infer", json=document), 400)) <= 4000


def test_a_large_file_is_loaded_from_base64(small):
    weights = np.arange(100_000, dtype=np.float32)
    files = {
        "file:1/model.json": json.dumps(
            network([op("Add", "x w", "y")]) | {"weights": "w"}
        ).encode(),
        "file:1/w": safetensors.numpy.save({"w": weights}),
    }
    parameters = {name: base64.b64encode(content).decode() for name, content in files.items()}
    assert small.http.post(
        "/v2/repository/models/big/load", json={"parameters": parameters}
    ).is_success
    assert small.infer("big", x=[[1] * 100_000]).json()["outputs"]["y"] == [(weights + 1).tolist()]
    small.http.delete("/models/big")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'--b\r\ncontent-disposition: form-data; name="model"\r\n\r\n{', "cut off"),
        (b"--b\r\nother: 1\r\n\r\n\r\n--b--", "no name"),
        (b"--b\r\nother: " + b"a" * 100_000, "malformed"),
    ],
    ids=["cut", "nameless", "endless"],
)
def test_a_malformed_multipart_upload(small, body, cause):
    headers = {"content-type": "multipart/form-data; boundary=b"}
    assert cause in refusal(small.http.put("/models/new", content=body, headers=headers), 400)
