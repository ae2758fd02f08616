"""gRPC with bare messages. test_triton_clients.py has the stock clients."""

import asyncio
import gc
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from primserve.api.grpc.messages import HEALTH, INFERENCE, MESSAGES
from primserve.api.grpc.reads import Reads
from primserve.ledger import ledger
from tests.api.test_slow_clients import MIB, OUTER, used
from tests.harness import Server, eventually, identity, save

Request = MESSAGES["inference.InferRequest"]
Reply, StreamReply = MESSAGES["inference.InferResponse"], MESSAGES["inference.StreamResponse"]

# The health protocol's replies, whose one field is an enum.
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def test_a_read_is_charged_like_the_last_message_though_a_stream_has_ended_since():
    gc.collect()  # or what other tests have left could be credited meanwhile
    charged, before = [], ledger.used

    async def read(message):
        charged.append(ledger.used - before)
        return message

    async def read_all():
        reads = Reads(None, 4 * MIB, 1)
        for message in (bytes(MIB), grpc.aio.EOF, bytes(MIB)):
            await reads.read(SimpleNamespace(read=partial(read, message)))

    asyncio.run(read_all())
    assert charged == [0, 3 * MIB, 3 * MIB]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save(folder / "echo", identity())
    save(folder / "outer", OUTER)
    return folder


@pytest.fixture(scope="module")
def small(models):
    with Server(models, "--grpc-port", 0, "--memory-budget", "128MiB") as server:
        yield server


def connect(server):
    return grpc.insecure_channel(server.started["grpc"], [("grpc.max_receive_message_length", -1)])


@pytest.fixture
def channel(small):
    with connect(small) as opened:
        yield opened
    eventually(lambda: used(small) < MIB)


def request(x, model="echo", **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": np.shape(x)}
    contents = [np.float32(x).tobytes()]
    return Request(
        model_name=model, inputs=[tensor], raw_input_contents=contents, **fields
    ).SerializeToString()


def infer(channel):
    return channel.unary_unary(f"/{INFERENCE}/ModelInfer", None, Reply.FromString)


def stream(channel):
    return channel.stream_stream(f"/{INFERENCE}/ModelStreamInfer", None, StreamReply.FromString)


def test_health_needs_no_key_and_follows_readiness(models):
    flags = "--grpc-port", 0, "--api-key", "k", "--shutdown-delay", 2
    with Server(models, *flags) as server, connect(server) as channel:
        check = channel.unary_unary(f"/{HEALTH}/Check")
        assert check(b"") == check(b"\x0a\x1e" + INFERENCE.encode()) == SERVING
        assert check.future(b"\x0a\x01x").code() == grpc.StatusCode.NOT_FOUND
        changes = channel.unary_stream(f"/{HEALTH}/Watch")(b"")
        assert next(changes) == SERVING
        server.process.terminate()
        assert list(changes) == [NOT_SERVING]
        assert server.process.wait(30) == 0


def test_each_reply_of_a_stream_is_final_and_in_order(channel):
    x = np.arange(600_000, dtype=np.float32).reshape(2, -1)
    sent = [request(x, id="large"), request([1], id="bad"), request([[5]], id="small")]
    large, bad, last = replies = list(stream(channel)(iter(sent)))
    assert [each.infer_response.id for each in replies] == ["large", "bad", "small"]
    assert all(
        each.infer_response.parameters["triton_final_response"].bool_param for each in replies
    )
    assert large.infer_response.raw_output_contents == [x.tobytes()]
    assert "expected shape" in bad.error_message
    assert last.infer_response.raw_output_contents == [np.float32(5).tobytes()]


def test_long_typed_contents(channel):
    x = np.arange(100_000, dtype=np.float32)
    tensor = {
        "name": "x",
        "datatype": "FP32",
        "shape": [1, x.size],
        "contents": {"fp32_contents": x.tolist()},
    }
    reply = infer(channel)(Request(model_name="echo", inputs=[tensor]).SerializeToString())
    assert reply.raw_output_contents == [x.tobytes()]


def test_each_of_thousands_of_calls_is_answered_or_refused_and_counted(small, channel):
    def counted():
        labels = {"model": "echo", "version": "1"}, {"model": "", "version": ""}
        return sum(small.metric("requests_total", **each) for each in labels)

    before, message = counted(), request([[1]])
    codes = Counter(
        call.code().name for call in [infer(channel).future(message) for _ in range(2500)]
    )
    assert codes["OK"] and codes["OK"] + codes["UNAVAILABLE"] == 2500  # noqa: PT018
    assert counted() - before == 2500


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        (b"\x2a\x00" * 10**6, "INVALID_ARGUMENT", "more than 100000 fields"),
        (request([[1]]) + b"\x2a\x00" * 10**4, "INVALID_ARGUMENT", "more than 1000 tensors"),
        (request([[1]], id="a" * 5 * MIB), "INVALID_ARGUMENT", "bytes of text"),
        (request(np.ones((1, 10**5)))[:-1], "INVALID_ARGUMENT", "not a valid message"),
        (
            Request(inputs=[{"shape": [0] * 5 * MIB}]).SerializeToString(),
            "RESOURCE_EXHAUSTED",
            "--memory-budget",
        ),
        (
            Request(
                model_name="echo",
                inputs=[
                    {
                        "name": "x",
                        "datatype": "FP32",
                        "shape": [2],
                        "contents": {"bytes_contents": [b"", b"a" * 4000]},
                    }
                ],
            ).SerializeToString(),
            "INVALID_ARGUMENT",
            "expected f32 values, got text",
        ),
    ],
    ids=["fields", "tensors", "text", "cut", "varints", "bytes"],
)
def test_a_message_that_would_swell_is_refused(channel, message, code, cause):
    call = infer(channel).future(message)
    assert call.code().name == code
    assert cause in call.details()


def test_an_unread_stream_is_charged_until_it_is_cancelled(small, channel):
    call = stream(channel)(iter([request(np.ones((1500, 1)), "outer")] * 30))
    eventually(lambda: used(small) > 16 * MIB)
    assert eventually(lambda: small.infer("echo", x=[[1]]).is_success)
    call.cancel()
    eventually(lambda: used(small) < MIB)


def test_calls_that_send_nothing_keep_no_other_waiting_for_good(channel):
    over = threading.Event()

    def nothing():
        yield from () if over.wait(60) else [b""]

    silent = [
        channel.stream_unary(f"/{INFERENCE}/ModelInfer").future(nothing()) for _ in range(100)
    ]
    idle = [stream(channel)(nothing()) for _ in range(20)]
    try:
        assert infer(channel)(request([[1]]), timeout=20).raw_output_contents
    finally:
        for call in (*silent, *idle):
            call.cancel()
        over.set()
