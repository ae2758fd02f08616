"""Doubles keep their digits, and unsigned integers their bits, at run time and when folded."""

import itertools

import numpy as np
import pytest
from onnx import helper

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from tests.support import OnnxBuilder, onnx_model, run_onnx

INTEGERS = [np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)]
UNSIGNED = [np.dtype(f"u{size}") for size in (2, 4, 8)]
code_of = helper.np_dtype_to_tensor_dtype


def results(folder, compute, *arrays, opset=21):
    """Of a model on inputs, of its saved form, and of the same model on constants."""
    inputs = {f"x{index}": array for index, array in enumerate(arrays)}
    path = onnx_model(folder, compute, inputs, opset)
    for source in (path, write_network(formats.read(path), folder / "saved")):
        yield [*primserve.load(source).run(inputs).values()]
    path = onnx_model(folder, lambda b: compute(b, *arrays), {}, opset)
    yield [*primserve.load(path).run({}).values()]


def check(folder, compute, expected, *arrays, rtol=0, opset=21):
    for found in results(folder, compute, *arrays, opset=opset):
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if rtol:
                np.testing.assert_allclose(ours, theirs, rtol)
            else:
                np.testing.assert_array_equal(ours, theirs)


def edges(dtype):
    """Values at both ends of a type, around its middle, and anywhere."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    drawn = np.random.default_rng(0).integers(low, high, 5, dtype, endpoint=True).tolist()
    return np.array(
        [low, low + 1, 0, 1, 7, high // 2, high // 2 + 1, high - 1, high, *drawn], dtype
    )


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_casts_of_integers_keep_the_low_bits(tmp_path, dtype):
    x, targets = edges(dtype), [*INTEGERS, *map(np.dtype, "?fd")]

    def compute(b, x):
        return [b.Cast(x, to=code_of(each)) for each in targets]

    check(tmp_path, compute, [x.astype(each) for each in targets], x)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_casts_of_doubles_round_toward_zero_and_saturate(tmp_path, dtype):
    x = np.array([0.9, -0.9, 126.99999999999, 2**31 - 0.5, 2**53 - 1, 2**63 + 2048, -1e30, 1e30])
    limits = np.iinfo(dtype)
    expected = np.array([min(max(int(each), limits.min), limits.max) for each in x], dtype)
    check(tmp_path, lambda b, x: b.Cast(x, to=code_of(dtype)), [expected], x)


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_unsigned_arithmetic(tmp_path, dtype):
    x, y = edges(dtype)[:, None], edges(dtype)[3:]
    functions = {
        "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.floor_divide,
        "Mod": np.mod, "Max": np.maximum, "Min": np.minimum, "Less": np.less, "Equal": np.equal,
    }  # fmt: skip

    def compute(b, x, y):
        found = [getattr(b, name)(x, y) for name in functions]
        return [*found, b.Sign(x), b.Abs(x), b.ArgMax(y), b.TopK(y, [3], outputs=2)[0]]

    expected = [function(x, y) for function in functions.values()]
    expected += [np.sign(x), x, y.argmax(keepdims=True), np.sort(y)[:-4:-1]]
    check(tmp_path, compute, expected, x, y)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_bits(tmp_path, dtype):
    bits = 8 * dtype.itemsize
    x, counts = edges(dtype)[:, None], np.array([0, 1, bits - 1, bits, 64, 100, -1]).astype(dtype)

    def compute(b, x, y):
        shifts = [b.BitShift(x, y, direction=each) for each in ("LEFT", "RIGHT")]
        return [b.BitwiseAnd(x, y), b.BitwiseOr(x, y), b.BitwiseXor(x, y), b.BitwiseNot(x), *shifts]

    moves = [count if 0 <= count < bits else bits for count in counts.tolist()]
    left = np.array([[(each << n) % 2**bits for n in moves] for each in x[:, 0].tolist()], "u8")
    right = np.array([[each >> n for n in moves] for each in x[:, 0].tolist()], dtype)
    expected = [x & counts, x | counts, x ^ counts, ~x, left.astype(dtype), right]
    check(tmp_path, compute, expected, x, counts, opset=28)


@pytest.mark.parametrize("pair", [("f2", "i2"), ("f4", "u4"), ("f8", "i8"), ("i1", "u1")], ids=str)
def test_bit_casts(tmp_path, pair):
    for source, target in itertools.permutations(map(np.dtype, pair)):
        x = np.array([[1, -2.5, 0], [-0.0, 96, 7]]).astype(pair[0]).view(source)

        def compute(b, x, target=target):
            return b.BitCast(b.Transpose(x), to=code_of(target))

        check(tmp_path, compute, [x.T.view(target)], x, opset=26)


@pytest.mark.parametrize("dtype", ["i4", "i8", "u4", "u8"])
def test_integer_products_are_exact_and_wrap(tmp_path, dtype):
    x = edges(dtype).reshape(2, 1, 7)
    w, c = edges(dtype)[::-1].reshape(2, 7), edges(dtype)[7:9]

    def compute(b, x, w, c):
        gemm = b.Gemm(w, w, c, transB=1, alpha=3.0, beta=2.0)
        return [b.MatMul(x, b.Transpose(w)), b.MatMul(c, w), gemm, b.Einsum(w, c, equation="ij,i")]

    check(tmp_path, compute, [x @ w.T, c @ w, 3 * (w @ w.T) + 2 * c, c @ w], x, w, c)


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_norms_of_integers(tmp_path, dtype):
    x = np.array([[-(2**26) - 1, 2, 0], [-3, 4, 1]], dtype)

    def compute(b, x):
        return [b.ReduceL1(x, [1], keepdims=0), b.ReduceL2(x, [1], keepdims=0)]

    check(tmp_path, compute, np.array([[2**26 + 3, 8], [2**26 + 1, 5]], dtype), x)


def test_an_integer_gemm_refuses_a_fraction(tmp_path):
    with pytest.raises(primserve.UnsupportedError, match=r"with the number 0\.5"):
        run_onnx(tmp_path, lambda b, x: b.Gemm(x, x, alpha=0.5), x=np.eye(2, dtype=np.int32))


def test_doubles_are_never_narrowed(tmp_path):
    """Any step in f32 would lose the differences between these values, and their size."""
    x = 1e200 * (1 + 1e-10 * np.random.default_rng(0).permutation(12).reshape(3, 4))
    low, high = np.sort(x.ravel())[[3, 8]]
    w, small = np.random.default_rng(1).uniform(1, 2, (2, 4, 4))
    exponentials = np.exp(small)

    def compute(b, x, w, small):
        return [
            b.Clip(x, np.array(low), np.array(high)),
            b.Greater(x, np.array(low)),
            b.Pow(x, np.array(0.1)),
            b.Div(b.Sub(x, np.array(low)), np.array(3.0)),
            b.Mod(small, np.array(0.1), fmod=1),
            b.ReduceMean(x, [0], keepdims=0),
            b.ReduceMax(x, [1], keepdims=0),
            b.ReduceL2(small, keepdims=0),
            b.CumSum(x, 1, reverse=1),
            b.ArgMin(x, axis=1, keepdims=0),
            b.TopK(x, [2], outputs=2)[0],
            b.Add(b.MatMul(x, w), b.Gather(x, 0)),
            b.Gemm(x, w, x, transB=1, alpha=0.5),
            b.Softmax(small),
            b.PRelu(b.Neg(x), b.Gather(w, 0)),
            b.Pad(x, [0, 1, 0, 0], np.array(low)),
            b.MaxPool(b.Unsqueeze(x, [0]), kernel_shape=[2], strides=[2]),
        ]

    expected = [
        x.clip(low, high),
        x > low,
        x**0.1,
        (x - low) / 3,
        np.fmod(small, 0.1),
        x.mean(0),
        x.max(1),
        np.linalg.norm(small),
        x[:, ::-1].cumsum(1)[:, ::-1],
        x.argmin(1),
        np.sort(x)[:, :-3:-1],
        x @ w + x[0],
        x @ w.T / 2 + x,
        exponentials / exponentials.sum(1, keepdims=True),
        -x * w[0],
        np.pad(x, [(0, 0), (1, 0)], constant_values=low),
        x.reshape(1, 3, 2, 2).max(3),
    ]
    check(tmp_path, compute, expected, x, w, small, rtol=1e-15)


def test_the_statistics_of_doubles_have_the_stash_type(tmp_path):
    x = np.array([[1.0, 3.0], [2.0, 10.0]])

    def compute(b, x):
        return b.LayerNormalization(x, np.ones(2), epsilon=0.0, outputs=3)

    expected = [np.array([[-1.0, 1.0]] * 2), np.float32([[2], [6]]), np.float32([[1], [0.25]])]
    check(tmp_path, compute, expected, x)


def test_an_operator_that_would_narrow_doubles_is_refused_by_name(tmp_path):
    with pytest.raises(primserve.UnsupportedError, match=r"Conv .* is f64"):
        run_onnx(tmp_path, lambda b, x: b.Conv(x, np.ones((1, 1, 2))), x=np.ones((1, 1, 4)))


@pytest.mark.parametrize("dtype", [*UNSIGNED, np.dtype("f8")], ids=str)
def test_values_that_are_listed_in_the_file(tmp_path, dtype):
    values = edges(dtype) if dtype.kind == "u" else np.array([0.1, 1e300])
    b = OnnxBuilder()
    b.initializers.append(helper.make_tensor("w", code_of(dtype), values.shape, values.tolist()))
    (found,) = primserve.load(b.save(tmp_path, b.Identity("w"))).run({}).values()
    assert (found.dtype, found.tolist()) == (dtype, values.tolist())


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2"])
def test_quantisation_by_blocks_with_a_short_last_one(tmp_path, dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    x = (random.standard_normal((7, 3)) * limits.max).astype(np.float32)
    scales = random.uniform(0.5, 2, (3, 3)).astype(np.float32)
    zeros = random.integers(0, 100, (3, 3)).astype(dtype)

    def compute(b, x, *parameters):
        q = b.QuantizeLinear(x, *parameters, axis=0, block_size=3)
        return [q, b.DequantizeLinear(q, *parameters, axis=0, block_size=3)]

    scale, zero = (each.repeat(3, 0)[:7].astype(np.float32) for each in (scales, zeros))
    q = (np.rint(x / scale) + zero).clip(limits.min, limits.max)
    check(tmp_path, compute, [q.astype(dtype), (q - zero) * scale], x, scales, zeros)
