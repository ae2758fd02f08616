"""The random operators have the right distributions, and draw anew in every run."""

import math

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from tests.support import onnx_model

COUNT = 40_000


def load(folder, compute, x, **options):
    return primserve.load(onnx_model(folder, compute, {"x": x}), **options)


def draw(model, x):
    return [*model.run({"x": x}).values()]


def assert_follows(samples, cdf):
    """Kolmogorov's test. By the DKW inequality, a right generator fails one time in 10^9."""
    ordered = np.sort(samples.ravel().astype(float))
    distance = np.abs(cdf(ordered) - (np.arange(ordered.size) + 0.5) / ordered.size).max()
    assert distance < math.sqrt(math.log(2e9) / (2 * ordered.size))


def assert_frequent(flags, chance):
    assert abs(flags.mean() - chance) <= 6.5 * math.sqrt(chance * (1 - chance) / flags.size)


def normal_cdf(x, mean=0, scale=1):
    return np.vectorize(math.erfc)((mean - x) / scale / math.sqrt(2)) / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distributions(tmp_path, dtype):
    def compute(b, x):
        code = TensorProto.FLOAT if dtype is np.float32 else TensorProto.DOUBLE
        return [
            b.RandomUniformLike(x, low=-2.0, high=6.0),
            b.RandomNormalLike(x, mean=3.0, scale=0.5, seed=1.0),
            b.RandomUniform(shape=x_shape, dtype=code),
            b.RandomNormal(shape=x_shape, dtype=code),
        ]

    x = np.zeros(x_shape := (4, COUNT // 4), dtype)
    cdfs = [lambda y: (y + 2) / 8, lambda y: normal_cdf(y, 3, 0.5), lambda y: y, normal_cdf]
    for found, cdf in zip(draw(load(tmp_path, compute, x), x), cdfs, strict=True):
        assert (found.dtype, found.shape) == (x.dtype, x.shape)
        assert_follows(found, cdf)
        assert (found != found.astype(np.float32)).any() == (dtype is np.float64)


def test_equal_nodes_are_independent_and_each_run_is_new(tmp_path):
    def compute(b, x):
        fixed = b.RandomNormalLike(np.zeros(COUNT, np.float32))
        return [b.Sub(b.RandomNormalLike(x), b.RandomNormalLike(x)), b.Add(fixed, x)]

    x = np.zeros(COUNT, np.float32)
    model = load(tmp_path, compute, x)
    saved = primserve.load(write_network(formats.read(tmp_path), tmp_path / "saved"))
    (difference, first), (_, second), (again, third) = (
        draw(model, x),
        draw(model, x),
        draw(saved, x),
    )
    for each in (difference, again, first - second, first - third):
        assert_follows(each, lambda y: normal_cdf(y, scale=math.sqrt(2)))


def test_a_seed_starts_one_stream_for_all_shapes_and_any_number_of_threads(tmp_path):
    def runs(seed, threads, *sizes):
        x = np.zeros(2, np.float32)
        model = load(tmp_path, lambda b, x: b.RandomUniformLike(x, seed=seed), x, threads=threads)
        return np.concatenate([draw(model, np.zeros(size, np.float32))[0] for size in sizes])

    whole = runs(0.5, 2, 2 * COUNT + 7)
    np.testing.assert_array_equal(runs(0.5, 1, COUNT, 7, 0, COUNT), whole)
    assert abs(np.corrcoef(runs(0.25, 1, whole.size), whole)[0, 1]) < 0.03


@pytest.mark.parametrize("seed", ["", "<seed = 1.0>"])
@pytest.mark.parametrize("count", [4, 16], ids=["unrolled", "a loop"])
def test_each_iteration_draws_anew_and_a_body_sees_what_was_drawn_outside(tmp_path, count, seed):
    text = f"""<ir_version: 9, opset_import: ["": 17]>
    walk (float[N] x) => (float[N] sum, float[N] outside, float[N] inside) {{
        count = Constant <value_int = {count}> ()
        outside = RandomUniformLike(x)
        sum, inside = Loop(count, , x, x) <body = step (int64 i, bool go, float[N] a, float[N] b)
            => (bool on, float[N] moved, float[N] seen) {{
            on = Identity(go)
            noise = RandomNormalLike {seed} (x)
            moved = Add(a, noise)
            seen = Identity(outside)
        }}>
    }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    total, outside, inside = draw(primserve.load(tmp_path), np.zeros(COUNT, np.float32))
    assert_follows(total, lambda y: normal_cdf(y, scale=math.sqrt(count)))
    np.testing.assert_array_equal(inside, outside)


def test_bernoulli(tmp_path):
    chances = np.repeat(np.float32([[0], [0.1], [0.5], [1]]), COUNT, axis=1)
    model = load(tmp_path, lambda b, x: b.Bernoulli(x, dtype=TensorProto.BOOL), chances)
    for flags, chance in zip(*draw(model, chances), chances[:, 0], strict=True):
        assert flags.dtype == bool
        assert_frequent(flags, chance)


def test_multinomial(tmp_path):
    chances = np.array([[0, 0.25, 0.75, 0], [0.1, 0.2, 0.3, 0.4]])
    with np.errstate(divide="ignore"):
        logits = np.log(chances).astype(np.float32) + 200
    (found,) = draw(
        load(tmp_path, lambda b, x: b.Multinomial(x, sample_size=COUNT), logits), logits
    )
    assert (found.dtype, found.shape) == (np.int32, (2, COUNT))
    for (row, label), chance in np.ndenumerate(chances):
        assert_frequent(found[row] == label, chance)


def test_dropout_in_training_mode(tmp_path):
    x = np.arange(1, COUNT + 1, dtype=np.float32)
    model = load(tmp_path, lambda b, x: b.Dropout(x, 0.75, True, outputs=2), x)
    y, kept = draw(model, x)
    assert_frequent(kept, 0.25)
    np.testing.assert_array_equal(y, np.where(kept, 4 * x, 0))
