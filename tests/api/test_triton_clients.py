"""The stock tritonclient against a real server. Most tests run over both HTTP and gRPC."""

import asyncio
import json
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
import tritonclient.http.aio
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.harness import onnx_times


class Client:
    def __init__(self, module, address):
        self.module, self.stock = module, module.InferenceServerClient(address)
        self.is_grpc = module is tritonclient.grpc

    def get(self, method, *arguments):
        """gRPC's JSON has 64-bit integers as strings, which this turns back."""
        found = getattr(self.stock, method)(
            *arguments, **({"as_json": True} if self.is_grpc else {})
        )
        return _with_integers(found) if self.is_grpc else found

    def inputs(self, arrays, **options):
        inputs = []
        for name, array in arrays.items():
            inputs.append(
                self.module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            )
            inputs[-1].set_data_from_numpy(array, **options)
        return inputs

    def infer(self, model, arrays, **options):
        return self.stock.infer(model, self.inputs(arrays), **options)

    def fails(self, status, code, cause):
        expected = f"StatusCode.{code}" if self.is_grpc else str(status)
        return pytest.raises(InferenceServerException, match=rf"\[{expected}\].*{cause}")


def _with_integers(value, key=""):
    if isinstance(value, dict):
        return {k: _with_integers(v, k) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_integers(each, key) for each in value]
    is_number = isinstance(value, str) and value.lstrip("-").isdecimal() and "version" not in key
    return int(value) if is_number else value


@pytest.fixture
def http(server):
    client = Client(tritonclient.http, server.address)
    yield client
    client.stock.close()


@pytest.fixture
def rpc(server):
    client = Client(tritonclient.grpc, server.started["grpc"])
    yield client
    client.stock.close()


@pytest.fixture(params=["http", "rpc"])
def client(request):
    return request.getfixturevalue(request.param)


X = np.float32([[1, 3, 2], [6, 5, 4]])


def test_health_and_metadata(client):
    assert client.stock.is_server_live()
    assert client.stock.is_server_ready()
    assert client.stock.is_model_ready("digits")
    assert not client.stock.is_model_ready("digits", "2")
    assert not client.stock.is_model_ready("absent")
    assert "binary_tensor_data" in client.get("get_server_metadata")["extensions"]
    assert client.get("get_model_metadata", "digits") == {
        "name": "digits",
        "versions": ["1"],
        "platform": "primserve_network",
        "inputs": [{"name": "image", "datatype": "FP32", "shape": [-1, 1, 8, 8]}],
        "outputs": [{"name": "probabilities", "datatype": "FP32", "shape": [-1, 10]}],
    }
    with client.fails(404, "NOT_FOUND", "unknown model 'absent'"):
        client.stock.get_model_metadata("absent")


def test_config_leaves_out_the_batch_axis(client):
    found = client.get("get_model_config", "digits")
    config = found["config"] if client.is_grpc else found
    assert config["max_batch_size"] > 1
    assert (config["backend"], config["dynamic_batching"]) == ("primserve", {})
    assert config["input"] == [{"name": "image", "data_type": "TYPE_FP32", "dims": [1, 8, 8]}]
    assert config["output"] == [{"name": "probabilities", "data_type": "TYPE_FP32", "dims": [10]}]


@pytest.mark.parametrize(
    ("model", "dtype"),
    {
        "f32": "f4",
        "f16": "f2",
        "s64": "i8",
        "s32": "i4",
        "s16": "i2",
        "f64": "f8",
        "u64": "u8",
        "u32": "u4",
        "u16": "u2",
        "s8": "i1",
        "u8": "u1",
        "boolean": "?",
    }.items(),
)
def test_every_type_comes_back_bit_for_bit(client, model, dtype):
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, (3, 800), np.uint8)
    x = bits.view(dtype)
    y = client.infer(model, {"x": x}).as_numpy("y")
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())
    config = json.dumps(client.get("get_model_config", model))
    assert f'"TYPE_{np_to_triton_dtype(x.dtype)}"' in config


@pytest.mark.parametrize(
    ("model", "shape"), [("scalar", ()), ("f32", (0, 8)), ("image", (1, 3, 720, 1280))]
)
def test_scalar_empty_and_large_tensors(client, model, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    np.testing.assert_array_equal(client.infer(model, {"x": x}).as_numpy("y"), x, strict=True)


def test_non_finite_values_are_exact_in_binary(client):
    y = client.infer("log", {"x": np.float32([[-1, 0, 1]])}).as_numpy("y")
    np.testing.assert_array_equal(y, [[np.nan, -np.inf, 0]])


def test_the_highest_version_is_the_default(client):
    assert client.get("get_model_metadata", "versioned")["versions"] == ["1", "3"]
    for version, factor in {"": 3, "1": 1, "3": 3}.items():
        result = client.infer("versioned", {"x": X}, model_version=version)
        np.testing.assert_array_equal(result.as_numpy("y"), factor * X)
    with client.fails(404, "NOT_FOUND", "no version '2'; it has 1, 3"):
        client.infer("versioned", {"x": X}, model_version="2")


def test_only_the_requested_outputs_come_back_with_the_id(client):
    wanted = [client.module.InferRequestedOutput("difference")]
    result = client.infer("pair", {"b": X, "a": 3 * X}, outputs=wanted, request_id="r1", priority=1)
    np.testing.assert_array_equal(result.as_numpy("difference"), 2 * X)
    assert result.as_numpy("sum") is None
    reply = result.get_response(as_json=True) if client.is_grpc else result.get_response()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("r1", "pair", "1")


def test_classification_with_and_without_labels(client):
    def classes(model, x, count):
        wanted = [client.module.InferRequestedOutput("y", class_count=count)]
        return np.char.decode(
            client.infer(model, {"x": x}, outputs=wanted).as_numpy("y").astype("S"), "utf-8"
        ).tolist()

    assert classes("double", X, 2) == [
        ["6.000000:1:bee", "4.000000:2:café"],
        ["12.000000:0:ant", "10.000000:1:bee"],
    ]
    assert classes("u8", np.uint8([[0, 9]]), 5) == [["9:1", "0:0"]]
    assert classes("scalar", np.array(1.5, np.float32), 1) == ["1.500000:0"]


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression(client, coding):
    options = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
    result = client.infer(
        "double", {"x": X}, **({"compression_algorithm": coding} if client.is_grpc else options)
    )
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * X)


def test_failures_carry_their_cause(client):
    with client.fails(400, "INVALID_ARGUMENT", "expected datatype FP32, got 'FP64'"):
        client.infer("double", {"x": np.float64(X)})
    with client.fails(400, "INVALID_ARGUMENT", "expected shape"):
        client.infer("double", {"x": X[0]})
    with client.fails(400, "INVALID_ARGUMENT", "no output 'z'"):
        client.infer("double", {"x": X}, outputs=[client.module.InferRequestedOutput("z")])
    with client.fails(504, "DEADLINE_EXCEEDED", "timeout expired"):
        client.infer("double", {"x": X}, timeout=1)
    in_shared_memory = client.module.InferRequestedOutput("y")
    in_shared_memory.set_shared_memory("region", 24)
    with client.fails(400, "INVALID_ARGUMENT", "shared memory is not supported"):
        client.infer("double", {"x": X}, outputs=[in_shared_memory])


def test_upload_statistics_unload_and_reload(client):
    name = f"sent-by-{client.module.__name__}"

    def states():
        index = client.get("get_model_repository_index")
        models = index["models"] if client.is_grpc else index
        return [(each.get("version"), each["state"]) for each in models if each["name"] == name]

    client.stock.load_model(name, config="{}", files={"file:7/model.onnx": onnx_times(7)})
    assert states() == [("7", "READY")]
    for _ in range(3):
        np.testing.assert_array_equal(client.infer(name, {"x": X}).as_numpy("y"), 7 * X)
    with client.fails(400, "INVALID_ARGUMENT", "expected shape"):
        client.infer(name, {"x": X[0]})

    (counted,) = client.get("get_inference_statistics", name)["model_stats"]
    assert (counted["version"], counted["inference_count"], counted["execution_count"]) == (
        "7",
        6,
        3,
    )
    durations = counted["inference_stats"]
    stages = "success", "queue", "compute_input", "compute_infer", "compute_output"
    assert ({durations[key]["count"] for key in stages}, durations["fail"]["count"]) == ({3}, 1)
    assert durations["success"]["ns"] > durations["compute_infer"]["ns"] > 0
    assert {"cache_hit", "cache_miss"} < set(durations)
    assert [(b["batch_size"], b["compute_infer"]["count"]) for b in counted["batch_stats"]] == [
        (2, 3)
    ]
    assert counted in client.get("get_inference_statistics")["model_stats"]

    client.stock.unload_model(name)
    assert states() == []
    with client.fails(404, "NOT_FOUND", f"no model {name!r}"):
        client.stock.load_model(name)

    name = "mixing"
    client.stock.unload_model(name)
    assert states() == [(None, "UNAVAILABLE")]
    client.stock.load_model(name)
    assert client.stock.is_model_ready(name, "1")


@pytest.mark.parametrize("name", ["team/m", "my model", "stats", ".hidden", "a" * 129])
def test_a_name_that_some_route_could_not_reach_is_refused(client, name):
    with client.fails(400, "INVALID_ARGUMENT", "cannot name a model"):
        client.stock.load_model(name, config="{}", files={"file:1/model.onnx": onnx_times(1)})


def test_a_name_with_dots_works_on_every_route(server, client):
    client.stock.load_model("m-v1.0.1", config="{}", files={"file:1/model.onnx": onnx_times(4)})
    np.testing.assert_array_equal(client.infer("m-v1.0.1", {"x": X}).as_numpy("y"), 4 * X)
    for method in ("get_model_metadata", "get_model_config", "get_inference_statistics"):
        assert "m-v1.0.1" in json.dumps(client.get(method, "m-v1.0.1"))
    assert server.infer("m-v1.0.1", x=[[1]]).json()["outputs"]["y"] == [[4]]


def test_json_and_binary_tensors_mix(http):
    a = np.float32([[np.nan, np.inf, 1]])
    inputs = http.inputs({"a": a}, binary_data=False) + http.inputs({"b": X[:1]})
    wanted = [
        tritonclient.http.InferRequestedOutput("sum", binary_data=False),
        tritonclient.http.InferRequestedOutput("difference"),
    ]
    result = http.stock.infer("pair", inputs, outputs=wanted)
    assert result.get_output("sum")["data"] == ["NaN", "Infinity", 3]
    np.testing.assert_array_equal(result.as_numpy("sum"), a + X[:1])
    np.testing.assert_array_equal(result.as_numpy("difference"), a - X[:1])


def test_the_asyncio_client(server, http):
    async def talk():
        async with tritonclient.http.aio.InferenceServerClient(server.address) as client:
            assert (await client.get_model_config("double"))["name"] == "double"
            return await client.infer("double", http.inputs({"x": X}, binary_data=False))

    np.testing.assert_array_equal(asyncio.run(talk()).as_numpy("y"), 2 * X)


def test_a_stream_keeps_its_order_and_outlives_a_failure(rpc):
    replies = queue.Queue()
    rpc.stock.start_stream(lambda result, error: replies.put(error or result.as_numpy("y")))
    rpc.stock.async_stream_infer("heavy", rpc.inputs({"x": np.ones((500, 1), np.float32)}))
    rpc.stock.async_stream_infer("double", rpc.inputs({"z": X}))
    for step in range(100):
        rpc.stock.async_stream_infer("double", rpc.inputs({"x": X + step}))
    assert (replies.get(timeout=30) == 500**2).all()
    assert "no input 'z'" in str(replies.get(timeout=30))
    for step in range(100):
        np.testing.assert_array_equal(replies.get(timeout=30), 2 * (X + step))
    rpc.stock.stop_stream()


def test_typed_contents_and_broken_messages(server):
    with grpc.insecure_channel(server.started["grpc"]) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer

        def request(model, datatype, **contents):
            tensor = {"name": "x", "datatype": datatype, "shape": [1, 2], "contents": contents}
            return service_pb2.ModelInferRequest(model_name=model, inputs=[tensor])

        reply = infer(request("double", "FP32", fp32_contents=[1, 2.5]))
        assert reply.raw_output_contents == [np.float32([2, 5]).tobytes()]
        assert infer(request("s8", "INT8", int_contents=[-1, 2])).raw_output_contents == [b"\xff\2"]
        with pytest.raises(grpc.RpcError, match="got 300"):
            infer(request("s8", "INT8", int_contents=[300, 2]))
        with pytest.raises(grpc.RpcError, match="more than one kind of contents"):
            infer(request("s8", "INT8", int_contents=[1, 2], uint_contents=[1, 2]))
        with pytest.raises(grpc.RpcError, match="not a valid message"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff")
