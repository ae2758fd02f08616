import io
import json
import math
import zipfile

import numpy as np
import onnxruntime
import pytest

from tests.architectures import tokens, transformer
from tests.harness import Server, refusal
from tests.support import assert_close


def post(server, model, content, **headers):
    return server.http.post(f"/models/{model}/infer", content=content, headers=headers)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize(
    "content_type", ["", "application/x-www-form-urlencoded", "application/x-npy"]
)
def test_the_content_type_is_ignored(server, content_type):
    reply = post(
        server, "double", '{"inputs": {"x": [[1, 2.5]]}}', **{"content-type": content_type}
    )
    assert reply.json() == {"outputs": {"y": [[2, 5]]}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(server, encoding):
    reply = post(server, "double", '{"inputs":\r\n{"x": [[3]]}}'.encode(encoding))
    assert reply.json() == {"outputs": {"y": [[6]]}}


@pytest.mark.parametrize(
    ("model", "values"),
    [
        ("s64", [[-(2**63), 2**63 - 1, 2**53 + 1]]),
        ("s8", [[-128, 127]]),
        ("u8", [[0], [255]]),
        ("boolean", [[True, False]]),
        ("scalar", 1.5),
        ("scalar", "-Infinity"),
        ("f32", [["NaN", "Infinity"], ["-Infinity", 0.1]]),
    ],
)
def test_values_come_back_exactly(server, model, values):
    for length in (0, 10_000):
        reply = post(server, model, json.dumps({"inputs": {"x": values}}).rjust(length))
        assert reply.json() == {"outputs": {"y": values}}


def test_every_bit_of_a_large_tensor_survives_json(server):
    bits = np.random.default_rng(0).integers(0, 2**32, (1, 3, 180, 320), np.uint32)
    image = np.nan_to_num(bits.view(np.float32))
    found = server.infer("image", x=image.tolist()).json()["outputs"]["y"]
    np.testing.assert_array_equal(np.float32(found), image)


def test_non_finite_results_are_strings_that_a_strict_parser_reads(server):
    text = server.infer("log", x=[[-1, 0, 1]]).text
    assert json.loads(text, parse_constant=pytest.fail)["outputs"]["y"] == [["NaN", "-Infinity", 0]]
    bare = post(server, "double", json.dumps({"inputs": {"x": [[math.nan, -math.inf]]}}))
    assert bare.json()["outputs"]["y"] == [["NaN", "-Infinity"]]


def test_an_empty_batch_gives_an_empty_answer(server):
    assert server.infer("digits", image=[]).json() == {"outputs": {"probabilities": []}}
    assert server.infer("double", x=[[], []]).json() == {"outputs": {"y": [[], []]}}


@pytest.mark.parametrize(
    ("model", "inputs", "cause"),
    [
        ("digits", {"image": [[1]]}, "input 'image': expected shape [batch, 1, 8, 8], got [1, 1]"),
        ("digits", {"imag": [[1]]}, "did you mean 'image'"),
        ("pair", {"a": [[1]]}, "missing input 'b'"),
        ("pair", {"a": [[1]], "b": [[1, 2]]}, "'a' has n = 1"),
        ("lookup", {"x": [[0.5]]}, "input 'x': expected s64 values, got 0.5"),
        ("lookup", {"x": [[7]]}, "Gather"),
        ("u8", {"x": [[256]]}, "got 256"),
        ("s64", {"x": [[2**63]]}, "expected s64"),
        ("s64", {"x": [[2**64]]}, "expected s64"),
        ("double", {"x": [[1e39]]}, "got 1e+39"),
        ("double", {"x": [["1"]]}, "got text"),
        ("double", {"x": [[1, None]]}, "got None"),
        ("double", {"x": {"data": [[1]]}}, "expected f32 numbers"),
        ("double", {"x": [[1, 2], [3], [4, 5, 6]]}, "rectangular"),
        ("double", {"x": [[1, 2], [[3], 4]]}, "rectangular"),
        ("double", {"x": [[1, 2], 3, 4]}, "rectangular"),
    ],
)
def test_bad_inputs_are_named(server, model, inputs, cause):
    for length in (0, 10_000):  # a long text has another parser
        assert cause in refusal(
            post(server, model, json.dumps({"inputs": inputs}).rjust(length)), 400
        )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty body"),
        (b"[1]", "expected a JSON object"),
        (b'{"x": [[1]]}', 'expected {"inputs": {"x": [...]}}'),
        (b'{"inputs": {"x": [[1', "cut off"),
        (b'{"inputs": {"x": [[1]], "x": [[2]]}}', "appears twice"),
        (b'{"inputs": {"\\ud800": [[1]]}}', "no input"),
        (b"\x80\x81", "invalid JSON"),
        (saved(np.save, np.ones((2, 2)))[:-1], "expected 32 bytes"),
        (saved(np.save, np.ones((2, 2)))[:20], "cut off"),
        (saved(np.save, np.array([[None]])), "of numbers"),
        (saved(np.savez, x=np.ones((2, 2)))[:-30], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bodies_are_explained(server, body, cause):
    assert cause in refusal(post(server, "double", body), 400)
    if body.startswith(b"{"):  # a long text has another parser
        assert cause in refusal(post(server, "double", body.rjust(10_000)), 400)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", "<i2"])
def test_npy_goes_in_and_comes_out(server, dtype):
    x = np.asfortranarray(np.arange(6).reshape(2, 3).astype(dtype))
    reply = post(server, "double", saved(np.save, x), accept="application/x-npy")
    assert reply.headers["content-type"] == "application/x-npy"
    np.testing.assert_array_equal(
        np.load(io.BytesIO(reply.content)), np.float32(2 * x), strict=True
    )
    assert post(server, "double", saved(np.save, x)).json()["outputs"]["y"] == (2 * x).tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_goes_in_and_comes_out(server, save):
    reply = post(server, "pair", saved(save, b=[[1.0]], a=[[5.0]]), accept="application/x-npz")
    with np.load(io.BytesIO(reply.content)) as outputs:
        assert dict(outputs) == {"sum": 6, "difference": 4}


def test_npy_is_for_one_array(server):
    assert "2 inputs" in refusal(post(server, "pair", saved(np.save, [[1.0]])), 400)
    both = saved(np.savez, a=[[1]], b=[[1]])
    assert "x-npz" in refusal(post(server, "pair", both, accept="application/x-npy"), 406)


def test_an_npz_file_must_be_one_that_numpy_would_write(server):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", saved(np.save, [[1.0]]))
    assert "stored or deflated" in refusal(post(server, "double", file.getvalue()), 400)


def test_padding_is_skipped_on_request(tmp_path):
    path, inputs = transformer(tmp_path), tokens(1, 12)
    inputs["mask"][:] = np.arange(12) < 7
    (expected,) = onnxruntime.InferenceSession(path).run(None, inputs)
    expected[:, 7:] = 0
    with Server(path, "--skip-padding") as server:
        reply = server.infer(tmp_path.name, **{n: array.tolist() for n, array in inputs.items()})
    assert_close(np.float32(*reply.json()["outputs"].values()), expected, 2e-5)


@pytest.mark.parametrize(("dtype", "rounded"), [("bf16", 256), ("f16", 257)])
def test_narrow_floats(server, dtype, rounded):
    reply = server.infer(dtype, x=[[0.5, 256.95, "-Infinity"]])
    assert reply.json() == {"outputs": {"y": [[0.5, rounded, "-Infinity"]]}}
