import gc
import json
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import primserve
from tests.architectures import VOCABULARY, convolutional, images, tokens, transformer
from tests.support import DIGITS, assert_close, load_network, network, normal, op


def test_the_digits_sample_shows_a_two():
    model = primserve.load(DIGITS)
    assert model.inputs == [primserve.TensorInfo("image", "f32", ("batch", 1, 8, 8))]
    assert model.outputs == [primserve.TensorInfo("probabilities", "f32", ("batch", 10))]
    request = json.loads((DIGITS / "request.json").read_text())
    assert model.run(request["inputs"])["probabilities"][0, 2] > 0.99


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return primserve.load(transformer(tmp_path_factory.mktemp("encoder")))


ONES = [[1, 1]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": ONES}, "missing input 'mask'"),
        ({"ids": ONES, "masks": ONES}, "no input 'masks'; did you mean 'mask'"),
        ({"ids": [1, 1], "mask": ONES}, r"'ids': expected shape \[batch, sequence\], got \[2\]"),
        ({"ids": ONES, "mask": [[1]]}, r"'mask'.*got \[1, 1\], but 'ids' has sequence = 2"),
        ({"ids": [[1, 2.5]], "mask": ONES}, r"'ids': expected s64 values, got 2.5 at \[0, 1\]"),
        ({"ids": [[1, np.nan]], "mask": ONES}, "'ids': expected s64 values, got nan"),
        ({"ids": [[1, 2**70]], "mask": ONES}, "'ids'.*too large"),
        ({"ids": [[1, "2"]], "mask": ONES}, "'ids': expected s64 numbers, got text"),
        ({"ids": [[1, None]], "mask": ONES}, "'ids': expected s64 numbers, got None"),
        ({"ids": [[1], [1, 2]], "mask": ONES}, "'ids': expected a rectangular array"),
        ({"ids": [[1, VOCABULARY]], "mask": ONES}, "Gather .*index 50 is outside a table of 50"),
        (tokens(1, 41), "sequence = 41.*expected 41 or 1, got 40"),
        ([ONES], "expected a dict"),
    ],
)
def test_a_bad_input_is_named(encoder, inputs, message):
    with pytest.raises(primserve.InputError, match=message):
        encoder.run(inputs)


def test_text_stands_for_the_floats_that_json_lacks(tmp_path):
    model = load_network(tmp_path, network({"x": [3]}, op("Abs", "x")))
    assert_close(model.run({"x": ["NaN", "-Infinity", -2]})["y"], [np.nan, np.inf, 2])


def test_a_large_integer_beside_a_float_stays_exact(tmp_path):
    model = load_network(tmp_path, network({"x": ("s64", [2])}, op("Reorder", "x")))
    assert model.run({"x": [2**60 + 1, 2.0]})["y"].tolist() == [2**60 + 1, 2]


def test_a_float_too_large_for_f32_is_refused():
    with pytest.raises(primserve.InputError, match=r"got 1e\+300"):
        primserve.load(DIGITS).run({"image": np.full((1, 1, 8, 8), 1e300)})


def test_a_shape_that_needs_too_much_memory_is_refused(tmp_path):
    ops = [op("Broadcast", "x", shape=["n", "n", "n", "n"])]
    with pytest.raises(primserve.InputError, match="too much memory"):
        load_network(tmp_path, network({"x": ["n"]}, *ops)).run({"x": np.zeros(6000)})


@pytest.mark.parametrize("shape", [(0, 3, 8), (1, 0, 8)])
def test_empty_inputs_give_empty_outputs(tmp_path, shape):
    ops = op("MatMul", "x w", "h"), op("SoftMax", "h")
    model = load_network(tmp_path, network({"x": ["n", "m", 8]}, *ops, w=normal(8, 5)))
    assert model.run({"x": np.zeros(shape)})["y"].shape == (*shape[:2], 5)


def test_arrays_in_any_layout_are_read_and_never_shared(tmp_path):
    ops = op("Reorder", "x", "same"), op("Abs", "x", "a"), op("Abs", "x", "b")
    model = load_network(
        tmp_path, network({"x": [2, 3]}, *ops, outputs=["same", "a", "b", "c"], c=normal(2))
    )
    x = normal(2, 3)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(2, 3)
    for given in (x, np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(">f4"), unaligned):
        same, a, b, c = model.run({"x": given}).values()
        assert [each.tolist() for each in (same, a, b, c)] == [
            each.tolist() for each in (x, abs(x), abs(x), normal(2))
        ]
        assert not np.shares_memory(same, given)
        assert not np.shares_memory(a, b)
        c[:] = 0


@pytest.mark.parametrize(
    ("build", "inputs"), [(convolutional, images(3, 64, 64)), (transformer, tokens(9, 40))]
)
def test_results_have_the_same_bits_on_any_number_of_threads(tmp_path, build, inputs):
    path = build(tmp_path)
    results = [next(iter(primserve.load(path, n).run(inputs).values())) for n in (1, 2, 3, 7)]
    assert len({result.tobytes() for result in results}) == 1


def test_concurrent_callers_get_their_own_answers(encoder):
    requests = [tokens(1 + index % 3, 1 + index % 40) for index in range(150)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(encoder.run, requests))
    for request, answer in zip(requests, answers, strict=True):
        assert_close(*answer.values(), *encoder.run(request).values(), 0)


def test_weights_are_released_with_the_model():
    gc.disable()
    try:
        model = primserve.load(DIGITS)
        model.run(model.sample_inputs())
        weights = weakref.ref(next(iter(model._plans)).constants)
        del model
        assert weights() is None
    finally:
        gc.enable()


def run_script(code, **environment):
    setup = f"import os, primserve; model = primserve.load({str(DIGITS)!r}, 2); "
    setup += "inputs = model.sample_inputs({'batch': 64})\n"
    command = [sys.executable, "-W", "ignore", "-c", setup + code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=60
    )


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_forked_child_gets_a_new_pool():
    result = run_script("""
before = model.run(inputs)["probabilities"]
if os.fork() == 0:
    print((model.run(inputs)["probabilities"] == before).all(), len(os.listdir("/proc/self/task")))
else:
    print(os.wait()[1])
""")
    assert result.stdout.split() == ["True", str(min(2, len(os.sched_getaffinity(0)))), "0"]


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
def test_threads_follow_the_affinity():
    code = "os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})\n"
    code += "print(primserve.native.Engine().threads)"
    assert run_script(code).stdout == "1\n"


def test_the_environment_caps_the_instruction_set_and_traces():
    lines = run_script(
        "model.run(inputs)", PRIMSERVE_MAX_ISA="portable", PRIMSERVE_VERBOSE="1"
    ).stdout
    assert lines.startswith(f"ps_verbose,info,primserve v{primserve.__version__}")
    assert ",exec,convolution,gemm:portable,forward_inference," in lines
    assert ",mb64_ic1oc16_ih8oh8kh3sh1dh0ph1_iw8ow8kw3sw1dw0pw1," in lines
    assert (
        "PRIMSERVE_MAX_ISA is 'avx3'; expected" in run_script("", PRIMSERVE_MAX_ISA="avx3").stderr
    )
