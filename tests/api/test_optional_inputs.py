"""Inputs that have defaults or no rank, on every protocol."""

import io

import numpy as np
import pytest

from tests import harness
from tests.api.test_grpc import Request, connect, infer
from tests.formats.test_onnx_inputs import unranked
from tests.harness import Server, refusal, save
from tests.support import op

# y = x * gain + offset
AFFINE = {
    **harness.network([op("Multiply", "x gain", "h"), op("Add", "h offset")], two=2, one=1),
    "inputs": [
        {"name": "gain", "dtype": "f32", "shape": [], "default": "two"},
        {"name": "x", "dtype": "f32", "shape": ["batch", 1]},
        {"name": "offset", "dtype": "f32", "shape": [], "default": "one"},
    ],
}
CASES = [({}, 7), ({"gain": 5}, 16), ({"offset": 5}, 11), ({"offset": 0, "gain": 1}, 3)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save(folder / "affine", AFFINE)
    config = 'max_batch_size: 0 input {name: "gain" dims: [1] optional: true}'
    (save(folder / "configured", AFFINE) / "config.pbtxt").write_text(config)
    (folder / "unranked").mkdir()
    unranked(folder / "unranked")
    with Server(folder, "--grpc-port", 0) as started:
        yield started


def tensors(**arrays):
    return [
        {"name": name, "datatype": "FP32", "shape": np.shape(each), "data": np.ravel(each).tolist()}
        for name, each in arrays.items()
    ]


@pytest.mark.parametrize(("given", "expected"), CASES)
def test_the_plain_route(server, given, expected):
    assert server.infer("affine", **given, x=[[3]]).json()["outputs"]["y"] == [[expected]]


@pytest.mark.parametrize("model", ["affine", "configured"])
@pytest.mark.parametrize(("given", "expected"), CASES)
def test_the_inference_protocol(server, model, given, expected):
    inputs = tensors(**{name: [value] for name, value in given.items()}, x=[[3]])
    reply = server.http.post(f"/v2/models/{model}/infer", json={"inputs": inputs})
    assert reply.json()["outputs"][0]["data"] == [expected]
    contents = [np.float32(each.pop("data")).tobytes() for each in inputs]
    message = Request(model_name=model, inputs=inputs, raw_input_contents=contents)
    with connect(server) as channel:
        (y,) = infer(channel)(message.SerializeToString()).raw_output_contents
    assert y == np.float32(expected).tobytes()


def test_only_the_required_inputs_count_as_the_models_own(server):
    status = server.http.get("/models/affine").json()
    assert [each["name"] for each in status["inputs"]] == ["x"]
    assert [each["name"] for each in status["optional_inputs"]] == ["gain", "offset"]
    assert status["batching"]
    np.save(body := io.BytesIO(), np.float32([[3]]))
    reply = server.http.post("/models/affine/infer", content=body.getvalue())
    assert reply.json()["outputs"]["y"] == [[7]]
    assert refusal(server.infer("affine", gain=1), 400) == "missing input 'x'"


@pytest.mark.parametrize("shape", [(3,), (2, 3), (1, 2, 3)])
def test_an_input_of_unknown_rank(server, shape):
    x, expected = np.zeros(shape), np.full((*shape[:-1], 4), 1.25)
    (y,) = server.infer("unranked", x=x.tolist(), z=1).json()["outputs"].values()
    assert y == expected.tolist()
    reply = server.http.post("/v2/models/unranked/infer", json={"inputs": tensors(x=x, z=[1])})
    assert reply.json()["outputs"][0]["shape"] == list(expected.shape)
