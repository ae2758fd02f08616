"""Strings in requests and replies. test_string_clients.py has Triton's own clients."""

import io
import json
import random
import sys
from concurrent.futures import Future

import grpc
import numpy as np
import pytest

import primserve
from primserve.api.grpc.messages import INFERENCE, MESSAGES
from primserve.ledger import Charge
from primserve.serving.batching import Job, run_together
from primserve.serving.served import Cost
from primserve.tensors import json_spans, json_writer
from primserve.tensors.inputs import as_input
from primserve.tensors.json_reader import SHORT_TEXT, read_object
from tests.harness import eventually, refusal
from tests.support import primserve_command
from tests.tabular.models import strings

AWKWARD = ["", "NaN", "null", 'a"b\\', "],[", "{x: 1}", "née 🙂", "\0\n", "%b%s"]


def echoed(response):
    assert response.status_code == 200, response.text
    return next(iter(response.json()["outputs"].values()))


@pytest.mark.parametrize(
    "texts",
    [AWKWARD, [], ["NaN"] * 5000, AWKWARD * 30_000, ["a", "é," * 2_500_000, "b"]],
    ids=["short", "none", "like numbers", "many", "long"],
)
def test_plain_json(string_server, texts):
    assert echoed(string_server.infer("echo", x=texts)) == texts
    eventually(lambda: string_server.metric("memory_used_bytes") < 2**20)


def test_a_classifier_gives_its_label_and_names_its_scores(string_server):
    reply = string_server.infer("colours", x=["Blue", "RED"]).json()["outputs"]
    assert reply == {"label": ["kühl", "warm"], "scores": [[0, 2], [1, 0]]}
    labels = string_server.http.get("/models/colours/example").json()["labels"]
    assert labels == {"label": [], "scores": ["warm", "kühl"]}
    assert "'pink' is not among" in refusal(string_server.infer("colours", x=["pink"]), 400)


@pytest.mark.parametrize("repeats", [1, 5000])
@pytest.mark.parametrize(
    ("last", "message"),
    [
        (b'"\\ud800"', "is not valid UTF-8"),
        (b'"\xff"', "can't decode byte 0xff"),
        (b"7", "expected strings, got 7"),
        (b"null", "expected strings, got None"),
        (b'["a"]', "rectangular array of strings"),
        (b'"a', "cut off"),
    ],
)
def test_json_that_holds_no_strings_is_refused(string_server, repeats, last, message):
    body = b'{"inputs": {"x": [%b%b]}}' % (b'"a", ' * repeats, last)
    assert message in refusal(string_server.http.post("/models/echo/infer", content=body), 400)


@pytest.mark.parametrize("piece", [3, 16, json_spans.PIECE])
def test_long_arrays_of_strings_are_read_as_the_json_module_reads_them(monkeypatch, piece):
    monkeypatch.setattr(json_spans, "PIECE", piece)
    chance = random.Random(piece)
    for shape in [(60,), (1, 60), (60, 1), (5, 4, 3)]:
        texts = ["".join(chance.choices(AWKWARD, k=chance.randrange(4))) for _ in range(60)]
        nested = np.array(texts, object).reshape(shape).tolist()
        document = {"inputs": {"x": nested, "]": ["b"]}}
        text = json.dumps(document, indent=chance.choice([None, 1]), ensure_ascii=False)
        charge = Charge()
        span = read_object(text.encode() + b" " * SHORT_TEXT, 32, charge)["inputs"]["x"]
        assert isinstance(span, json_spans.StringArraySpan)
        before = charge.size
        assert as_input(span, "string", charge).tolist() == nested
        assert charge.size - before == 8 * 60 + sum(map(sys.getsizeof, texts))


def test_a_reply_of_long_strings_is_written_in_pieces():
    texts = np.array(["a" * 20_000] * 40, object)
    pieces = [*json_writer.write_pieces(texts)]
    assert json.loads(b"".join(pieces)) == texts.tolist()
    assert max(map(len, pieces)) < 50_000


def test_strings_count_against_the_budget_at_their_real_size(string_server):
    """Each takes 5 bytes to send, and 59 to hold."""
    body = b'{"inputs": {"x": [%b"ab"]}}' % (b'"ab",' * 5_000_000)
    reply = string_server.http.post("/models/echo/infer", content=body)
    assert reply.status_code in (413, 503)
    assert "--memory-budget" in reply.text


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_numpy_files_hold_text_of_a_fixed_width(string_server):
    def post(body):
        headers = {"accept": "application/x-npy"}
        return string_server.http.post("/models/echo/infer", content=body, headers=headers)

    for given in (
        np.array(["né", "a"]),
        np.array(["né".encode(), b"a"]),
        np.array(["né", "a"], ">U3"),
    ):
        assert np.load(io.BytesIO(post(npy(given)).content)).tolist() == ["né", "a"]
    assert "not valid UTF-8" in refusal(post(npy(np.array([b"\xff"]))), 400)
    assert "not valid UTF-32" in refusal(post(npy(np.uint32([2**31]).view("U1"))), 400)
    assert "expected string values, got numbers" in refusal(post(npy(np.ones(2))), 400)


def v2_post(server, data, count):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [count]}
    head = json.dumps(
        {"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]}
    ).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    return server.http.post("/v2/models/echo/infer", content=head + data, headers=headers)


@pytest.mark.parametrize(
    ("data", "count", "message"),
    [
        (b"\1\0\0\0a\1\0\0\0\xff", 2, "the string at [1] is not valid UTF-8"),
        (b"\1\0\0\0a\5\0\0\0b", 2, "string 1 of 2 is cut off"),
        (b"\1\0\0\0ab", 1, "1 more bytes follow"),
        (b"\0\0\0\0", 2**31 - 1, "each after its length, got 4 bytes"),
    ],
)
def test_malformed_bytes_are_refused(string_server, data, count, message):
    assert message in refusal(v2_post(string_server, data, count), 400)


def test_grpc_contents(string_server):
    def infer(*contents):
        tensor = {"name": "x", "datatype": "BYTES", "shape": [len(contents)]}
        tensor["contents"] = {"bytes_contents": contents}
        request = MESSAGES["inference.InferRequest"](model_name="echo", inputs=[tensor])
        call = channel.unary_unary(f"/{INFERENCE}/ModelInfer")
        return MESSAGES["inference.InferResponse"].FromString(call(request.SerializeToString()))

    with grpc.insecure_channel(string_server.started["grpc"]) as channel:
        assert infer("é\0".encode(), b"").raw_output_contents == [b"\3\0\0\0\xc3\xa9\0\0\0\0\0"]
        with pytest.raises(grpc.RpcError, match="not valid UTF-8") as failure:
            infer(b"\xc3")
        assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_requests_with_strings_merge(string_models):
    model = primserve.load(string_models / "colours")
    assert model.batching_obstacle is None
    jobs = [
        Job(model, {"x": strings(texts)}, Cost(len(texts), ((),), 0), 0, 0, Future())
        for texts in (["red"], ["blue", "green"])
    ]
    results = run_together(jobs).results
    assert [each["label"].tolist() for each in results] == [["warm"], ["kühl", "kühl"]]


def test_the_commands_take_and_give_strings(string_models, tmp_path):
    (tmp_path / "in.json").write_text('{"inputs": {"x": ["green"]}}')
    printed = primserve_command("run", string_models / "colours", tmp_path / "in.json")
    assert json.loads(printed)["outputs"] == {"label": ["kühl"], "scores": [[0, 0.5]]}
    assert (
        primserve.load(string_models / "echo").sample_inputs({"rows": 2})["x"].tolist() == ["1"] * 2
    )
