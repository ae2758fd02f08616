"""config.pbtxt. The expected answers are those that Triton's documentation gives."""

import asyncio
import json

import numpy as np
import pytest

from primserve import Error, InputError
from primserve.serving.core import Core
from primserve.serving.scheduler import Request
from primserve.serving.settings import Settings
from tests.harness import Server, identity, network, onnx_times, refusal, save, times
from tests.support import op

EVERYDAY = """
# Written for a machine with a GPU.
name: "m"
platform: "onnxruntime_onnx"
max_batch_size : 8
input [ { name: "x", data_type: TYPE_FP32, format: FORMAT_NONE, dims: [ -1 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ -1 ] } ]
instance_group [ { count: 2 kind: KIND_GPU gpus: [ 0, 1 ] }, { kind: KIND_CPU } ]
dynamic_batching {
  preferred_batch_size: [ 4, 8 ]
  max_queue_delay_microseconds: 100
  default_queue_policy { timeout_action: DELAY default_timeout_microseconds: 1000 }
}
optimization { graph: { level: 1 } execution_accelerators {
  gpu_execution_accelerator : [ { name : "tensorrt"
    parameters { key: "precision_mode" value: "FP16" } } ] } }
parameters { key: "intra_op_thread_count" value: { string_value: "0" } }
parameters [ { key: "note", value: { string_value: "version_policy { all {} }" } } ]
model_warmup [ { name: "zeros" batch_size: 1
  inputs { key: "x" value: { data_type: TYPE_FP32 dims: [ 3 ] zero_data: true } } } ]
response_cache { enable: True }
model_transaction_policy { decoupled: false }
"""


def with_versions(folder):
    """Each multiplies by its number."""
    for version in (1, 2, 10):
        (folder / "m" / str(version)).mkdir(parents=True)
        (folder / "m" / str(version) / "model.onnx").write_bytes(onnx_times(version))
    return folder


def started(folder, config, **settings):
    (folder / "m" / "config.pbtxt").write_bytes(config.encode() if type(config) is str else config)
    core = Core([folder], Settings(**settings))
    asyncio.run(core.repository.load_all())
    return core


def answer(core, x, version=""):
    async def infer():
        with core.begin("m", version) as inference:
            await inference.lease()
            return await inference.run(Request({"x": np.float32(x)}))

    return {name: array.tolist() for name, array in asyncio.run(infer()).items()}


@pytest.mark.parametrize(
    ("config", "all_versions", "expected"),
    [
        ("", False, [10]),
        ("", True, [1, 2, 10]),
        ("version_policy { specific { versions: [1] } }", True, [1]),
        ("version_policy: { specific: { versions: 2 versions: 1 versions: 7 }}", False, [1, 2]),
        ("version_policy: { latest: { num_versions: 2 } }", False, [2, 10]),
        ("version_policy: { latest: { num_versions: 4 } }", False, [1, 2, 10]),
        ("version_policy < all <> >", False, [1, 2, 10]),
        (EVERYDAY, False, [10]),
    ],
)
def test_the_version_policy_picks_the_versions(tmp_path, config, all_versions, expected):
    core = started(with_versions(tmp_path), config, all_versions=all_versions)
    assert [*core.repository.entry("m").versions] == [*map(str, expected)]
    assert answer(core, [[1]]) == {"y": [[expected[-1]]]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_are_read_as_editors_save_them(tmp_path, encoding):
    config = 'output [ {\r\n\tname: "y"\r\n\tlabel_filename: "é.txt" } ]  # café\r\n'
    (with_versions(tmp_path) / "m" / "é.txt").write_bytes("ant \r\n\r\nbée".encode(encoding))
    served = started(tmp_path, config.encode(encoding)).repository.find("m")
    assert served.labels == {"y": ["ant", "", "bée"]}


def test_a_file_in_another_encoding_is_refused_by_name(tmp_path):
    core = started(with_versions(tmp_path), "max_batch_size: 0".encode("utf-16"))
    with pytest.raises(Error, match=r"config\.pbtxt is not UTF-8"):
        core.repository.find("m")


def test_the_default_model_filename_picks_the_file(tmp_path):
    (with_versions(tmp_path) / "m" / "10" / "int8.onnx").write_bytes(onnx_times(8))
    assert answer(started(tmp_path, 'default_model_filename: "int8.onnx"'), [[1]]) == {"y": [[8]]}


def test_the_onnx_backend_takes_the_onnx_file_which_may_be_a_folder(tmp_path):
    save(with_versions(tmp_path) / "m" / "10", times(5))
    assert answer(started(tmp_path, 'backend: "onnxruntime"'), [[1]]) == {"y": [[10]]}
    (tmp_path / "m" / "11" / "model.onnx").mkdir(parents=True)
    (tmp_path / "m" / "11" / "model.onnx" / "model.onnx").write_bytes(onnx_times(11))
    assert answer(started(tmp_path, 'backend: "onnxruntime"'), [[1]]) == {"y": [[11]]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("sequence_batching { max_sequence_idle_microseconds: 5 }", "'sequence_batching'"),
        ("ensemble_scheduling { step [ { model_name: 'a' } ] }", "'ensemble_scheduling'"),
        ("model_repository_agents { agents [ { name: 'checksum' } ] }", "model_repository_agents"),
        ("batch_input [ { target_name: 'x' } ]", "is not supported"),
        ("model_transaction_policy { decoupled: true }", "'decoupled'"),
        ("input [ { name: 'x' allow_ragged_batch: true } ]", "'allow_ragged_batch'"),
        ("backend: 'python'", "backend 'python'"),
        ("platform: 'tensorrt_plan'", "platform 'tensorrt_plan'"),
        ("version_polcy { all {} }", "'version_polcy'"),
        ("version_policy { all {}", "config.pbtxt: 1:"),
        ("max_batch_size: 1 max_batch_size: 2", "multiple"),
        ("name: 'other'", "its name is 'other'"),
        ("version_policy { specific { versions: [3] } }", "picks none of [1, 2, 10]"),
        ("default_model_filename: 'absent.onnx'", "'absent.onnx' is missing"),
        ("default_model_filename: '../1/model.onnx'", "outside the model's folder"),
        ("output { name: 'y' label_filename: 'absent.txt' }", "'absent.txt' is missing"),
        ("output { name: 'y' label_filename: '/etc/passwd' }", "outside the model's folder"),
        ("output { name: 'z' }", "output 'z': the model has no such output"),
        ("input { name: 'x' data_type: TYPE_INT64 }", "the model has TYPE_FP32"),
        ("max_batch_size: 4 input { name: 'x' dims: [2, 2] }", "its shape is [-1, 2, 2]"),
        ("input { name: 'x' dims: [6] reshape { shape: [2, 2] } }", "cannot reshape"),
        ("#" * 2**21, "at most"),
    ],
    ids=lambda text: text[:40],
)
def test_what_cannot_be_honoured_fails_that_model_by_name(tmp_path, config, message):
    save(with_versions(tmp_path) / "other", times(2))
    core = started(tmp_path, config)
    assert core.unready_models() == ["m"]
    assert "config.pbtxt" in core.repository.entry("m").reason
    assert message in core.repository.entry("m").reason


def test_a_request_keeps_to_the_batch_size_and_the_dims(tmp_path):
    core = started(with_versions(tmp_path), "max_batch_size: 2 input { name: 'x' dims: [3] }")
    assert core.repository.find("m").inputs["x"].shape == ("batch", 3)
    assert answer(core, [[1, 2, 3]] * 2) == {"y": [[10, 20, 30]] * 2}
    for x, message in ([[1, 2, 3]] * 3, "max_batch_size of 2"), ([[1, 2]], r"\[-1, 3\]"):
        with pytest.raises(InputError, match=message):
            answer(core, x)


def test_a_model_that_cannot_batch_is_not_said_to(tmp_path):
    save(tmp_path / "m", identity(shape=(1, 3)))
    with pytest.raises(Error, match="max_batch_size is 4, but 'x' has no free first dimension"):
        started(tmp_path, "max_batch_size: 4").repository.find("m")


@pytest.mark.parametrize(
    ("shape", "config", "x", "y"),
    [
        (
            ("batch", 2, 2),
            """max_batch_size: 4 input { name: 'x' dims: [4] reshape { shape: [2, 2] } }
            output { name: 'y' dims: [4, 1] reshape { shape: [2, 2] } }""",
            [[1, 2, 3, 4]],
            [[[1], [2], [3], [4]]],
        ),
        (
            ("batch",),
            "max_batch_size: 4 input { name: 'x' dims: [1] reshape { shape: [] } }",
            [[1], [2]],
            [1, 2],
        ),
        (
            (1, "n"),
            "max_batch_size: 0 input { name: 'x' dims: [-1] reshape { shape: [1, -1] } }",
            [1, 2, 3],
            [[1, 2, 3]],
        ),
        ((), "input { name: 'x' dims: [1] } output { name: 'y' dims: [1] }", [7], [7]),
    ],
)
def test_reshape_stands_between_the_client_and_the_model(tmp_path, shape, config, x, y):
    save(tmp_path / "m", identity(shape=shape))
    assert answer(started(tmp_path, config), x) == {"y": y}


def test_only_the_listed_outputs_are_served_each_with_its_own_labels(tmp_path):
    save(tmp_path / "m", network([op("Abs", "x", name) for name in "abc"], "a b c"))
    (tmp_path / "m" / "labels.txt").write_text("usual")
    (tmp_path / "m" / "b.txt").write_text("own")
    core = started(tmp_path, "output [ { name: 'b' label_filename: 'b.txt' }, { name: 'a' } ]")
    assert answer(core, [[-1]]) == {"b": [[1]], "a": [[1]]}
    assert core.repository.find("m").labels == {"b": ["own"], "a": []}


def test_a_loads_config_stands_in_for_the_file_until_a_plain_load(tmp_path):
    def classes():
        x = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 4, 3]}
        wanted = {"name": "y", "parameters": {"classification": 1}}
        reply = server.http.post("/v2/models/m/infer", json={"inputs": [x], "outputs": [wanted]})
        return reply.json()["outputs"][0]["data"]

    def load(config):
        body = {"parameters": {"config": json.dumps(config)}} if config else {}
        return server.http.post("/v2/repository/models/m/load", json=body)

    (with_versions(tmp_path) / "m" / "names.txt").write_text("a\nb\nc\nd\n")
    (tmp_path / "m" / "config.pbtxt").write_text("version_policy { specific { versions: 2 } }")
    with Server(tmp_path) as server:
        assert classes() == ["4.000000:1", "8.000000:0"]
        # With no batch axis, the classes are those of the whole tensor.
        unbatched = {
            "max_batch_size": 0,
            "output": [{"name": "y", "dims": [-1, -1], "label_filename": "names.txt"}],
        }
        load(unbatched).raise_for_status()
        assert classes() == ["40.000000:2:c"]
        described = server.http.get("/v2/models/m/config").json()
        assert (described["max_batch_size"], described["input"][0]["dims"]) == (0, [-1, -1])
        assert "'sequence_batching'" in refusal(load({"sequence_batching": {}}), 400)
        for malformed in ([1], "text", {"input": 3}, {"name": "\ud800"}):
            assert "the load's config" in refusal(load(malformed), 400)
        load(described).raise_for_status()
        load(None).raise_for_status()
        assert classes() == ["4.000000:1", "8.000000:0"]
