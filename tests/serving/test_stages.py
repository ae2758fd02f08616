"""Served models whose work depends on the values in a request."""

import onnx
import onnx.parser
import pytest

from tests.harness import Server, eventually, refusal

MODELS = {
    "zeros": "(int64[2] shape) => (float[] y) { y = ConstantOfShape(shape) }",
    "sum": """(int64 count) => (int64 y) {
        y = Loop(count, , count) <body = b (int64 i, bool c, int64 s) => (bool d, int64 t) {
            d = GreaterOrEqual(s, i)
            t = Add(s, i)
        }>
    }""",
    "squeeze": "(float[N,M] x) => (float[] y) { y = Squeeze(x) }",
    "list": "(float[2] x) => (seq(float[]) y) { y = SequenceConstruct(x) }",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    for name, text in MODELS.items():
        proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
        onnx.save(proto, folder / f"{name}.onnx")
    with Server(folder, "--max-request-memory", "8MiB") as started:
        yield started


def test_a_stage_is_held_to_the_request_s_limit(server):
    assert server.infer("zeros", shape=[2, 1]).json()["outputs"]["y"] == [[0], [0]]
    assert "--max-request-memory" in refusal(server.infer("zeros", shape=[4000, 4000]), 413)
    assert "at least 0" in refusal(server.infer("zeros", shape=[-1, 2]), 400)


def test_a_loop_that_was_quick_before_can_still_be_stopped(server):
    for _ in range(5):
        assert server.infer("sum", count=4).json()["outputs"]["y"] == 4 + 0 + 1 + 2 + 3
    tensor = {"name": "count", "datatype": "INT64", "shape": [], "data": [2**40]}
    request = {"inputs": [tensor], "parameters": {"timeout": 50_000}}
    assert "timeout" in refusal(server.http.post("/v2/models/sum/infer", json=request), 504)
    eventually(lambda: server.infer("sum", count=1).json()["outputs"]["y"] == 1)


def test_an_output_may_change_its_rank(server):
    assert server.infer("squeeze", x=[[1, 2]]).json()["outputs"]["y"] == [1, 2]
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}
    reply = server.http.post("/v2/models/squeeze/infer", json={"inputs": [tensor]}).json()
    assert reply["outputs"][0]["shape"] == [2, 2]


def test_a_sequence_is_refused_by_name(server):
    assert "carry only tensors" in server.http.get("/models/list").text
