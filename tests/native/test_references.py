"""The references against outside oracles. The C++ harness holds the rest to the references."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from primserve.native import Engine, MemoryDesc, PostOp, PrimitiveError, operations
from tests.support import assert_close, normal

ENGINE = Engine()
SEEDS = range(12)


def check_reference(operation, expected, *, tolerance=1e-6, **named):
    arrays = {name: each for name, each in named.items() if isinstance(each, np.ndarray)}
    arrays["dst"] = np.empty(expected.shape, "f4" if expected.dtype.kind == "f" else expected.dtype)
    descs = {name: MemoryDesc.of(array) for name, array in arrays.items()}
    *_, reference = operation(ENGINE, **{**named, **descs}).implementations()
    assert reference.implementation == "ref:any"
    reference.execute(**arrays)
    assert_close(arrays["dst"], expected, tolerance)


def onnx_oracle(operator, *inputs, **attributes):
    names = [f"x{index}" for index in range(len(inputs))]
    node = helper.make_node(operator, names, ["y"], **attributes)
    return ReferenceEvaluator(node).run(None, dict(zip(names, inputs, strict=True)))[0]


def random_window(seed):
    """The same window as ONNX's attributes and as our parameters."""
    random, rank = np.random.default_rng(seed), seed % 3 + 1
    kernel, strides, dilations, begin, end = random.integers(
        [[2], [1], [1], [0], [0]], [[4], [3], [3], [2], [2]], (5, rank)
    ).tolist()
    theirs = {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": begin + end,
    }
    ours = {
        "strides": strides,
        "dilations": [d - 1 for d in dilations],
        "pads_begin": begin,
        "pads_end": end,
    }
    return random.integers(5, 8, rank).tolist(), theirs, ours


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(seed):
    sizes, theirs, ours = random_window(seed)
    groups = seed % 2 + 1
    x, w, bias = normal(2, 3 * groups, *sizes), normal(4, 3, *theirs["kernel_shape"]), normal(4)
    expected = onnx_oracle("Conv", x.astype(float), w, bias, group=groups, **theirs)
    weights = w.reshape(groups, -1, *w.shape[1:]) if groups > 1 else w
    check_reference(operations.convolution, expected, src=x, weights=weights, bias=bias, **ours)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("algorithm", ["max", "avg_include_padding", "avg_exclude_padding"])
def test_pooling(seed, algorithm):
    sizes, theirs, ours = random_window(seed)
    x, kernel, rank = normal(2, 3, *sizes), theirs["kernel_shape"], len(sizes)
    filler = 0 if "include" in algorithm else np.nan
    pads = [(0, 0), (0, 0), *zip(ours["pads_begin"], ours["pads_end"], strict=True)]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, theirs["dilations"], strict=True)]
    padded = np.pad(x.astype(float), pads, constant_values=filler)
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, 2 + rank))
    windows = windows[..., *(slice(None, None, s) for s in theirs["strides"] + theirs["dilations"])]
    expected = (np.nanmax if algorithm == "max" else np.nanmean)(windows, tuple(range(-rank, 0)))
    check_reference(
        operations.pooling, expected, algorithm=f"pooling_{algorithm}", src=x, kernel=kernel, **ours
    )


def test_inner_product():
    x, w, bias = normal(3, 4, 2, 5), normal(6, 4, 2, 5), normal(6)
    expected = np.einsum("nchw,ochw->no", x.astype(float), w) + bias
    check_reference(operations.inner_product, expected, src=x, weights=w, bias=bias)


def test_matmul_with_broadcasts_and_post_ops():
    a, b, bias = normal(2, 1, 7, 4).swapaxes(2, 3), normal(1, 3, 7, 5), normal(1, 3, 1, 5)
    post_ops = [(PostOp("eltwise_linear", 2, 1), None), (PostOp("eltwise_tanh"), None)]
    expected = np.tanh(2 * (a.astype(float) @ b + bias) + 1)
    check_reference(operations.matmul, expected, src=a, weights=b, bias=bias, post_ops=post_ops)


erf = np.vectorize(math.erf)
ALPHA, BETA = 0.25, 1.5
ELTWISE = {
    "relu": lambda x: np.where(x > 0, x, ALPHA * x),
    "tanh": np.tanh,
    "elu": lambda x: np.where(x > 0, x, ALPHA * np.expm1(x)),
    "square": np.square,
    "abs": np.abs,
    "sqrt": lambda x: np.sqrt(x.clip(0)),
    "linear": lambda x: ALPHA * x + BETA,
    "bounded_relu": lambda x: x.clip(0, ALPHA),
    "soft_relu": lambda x: np.logaddexp(0, x),
    "hardsigmoid": lambda x: (ALPHA * x + BETA).clip(0, 1),
    "logistic": lambda x: (1 + np.tanh(x / 2)) / 2,
    "exp": np.exp,
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "swish": lambda x: x / (1 + np.exp(-ALPHA * x)),
    "log": np.log,
    "clip": lambda x: x.clip(ALPHA, BETA),
    "pow": lambda x: ALPHA * x**BETA,
    "gelu_erf": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "round": np.rint,
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hardswish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "erf": erf,
    "floor": np.floor,
    "ceil": np.ceil,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "soft_relu_v2": lambda x: np.logaddexp(0, ALPHA * x) / ALPHA,
    "logsigmoid": lambda x: -np.logaddexp(0, -x),
    "clip_v2": lambda x: x.clip(ALPHA, BETA),
    "sqrt_use_dst_for_bwd": np.sqrt,
}
BINARY = {
    "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "div": np.divide,
    "sub": np.subtract, "ge": np.greater_equal, "gt": np.greater, "le": np.less_equal,
    "lt": np.less, "eq": np.equal, "ne": np.not_equal, "mod": np.mod, "fmod": np.fmod,
    "pow": lambda a, b: np.float32(a.astype(float) ** b),
}  # fmt: skip
BITWISE = {
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "shift_left": np.left_shift, "shift_right": np.right_shift,
}  # fmt: skip
REDUCTIONS = {"max": np.max, "min": np.min, "sum": np.sum, "mul": np.prod, "mean": np.mean}


def algorithms(kind):
    """Asked of the library, so that a new algorithm fails here until it has an oracle."""
    (info,) = (each for each in ENGINE.primitives() if each.kind == kind)
    return [name.removeprefix(f"{kind}_") for name in info.algorithms]


@pytest.mark.parametrize("name", algorithms("eltwise"))
def test_eltwise(name):
    x = np.arange(-7, 4, 0.25, np.float32)
    with np.errstate(all="ignore"):
        expected = (ELTWISE.get(name) or ELTWISE[name.removesuffix("_use_dst_for_bwd")])(
            x.astype(float)
        )
    check_reference(
        operations.eltwise, expected, function=PostOp(f"eltwise_{name}", ALPHA, BETA), src=x
    )


@pytest.mark.parametrize("name", BITWISE)
def test_bitwise(name):
    a, b = np.array([[-7], [2], [2**62 + 1]]), np.array([[2, -3, 0, 63, 64]])
    operands = {"algorithm": f"binary_{name}", "src": a, "src_1": b}
    check_reference(operations.binary, BITWISE[name](a, b), **operands)
    with pytest.raises(PrimitiveError, match="takes integers"):
        check_reference(operations.binary, a + b, **operands | {"src": a / 2, "src_1": b / 2})


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("name", [each for each in algorithms("binary") if each not in BITWISE])
def test_binary(name, dtype):
    a, b = np.array([[-7], [2], [2**53 + 1]], dtype), np.array([[2, -3, 1]], dtype)
    extra = {"src_2": np.eye(3, dtype=bool)} if name == "select" else {}
    expected = np.where(extra["src_2"], a, b) if extra else BINARY[name](a, b)
    if (name, dtype) == ("pow", np.int64):
        expected = np.where(b < 0, 0, a ** abs(b))
    if (name, dtype) == ("div", np.int64):
        expected = np.sign(a * b) * (abs(a) // abs(b))
    check_reference(
        operations.binary,
        expected,
        tolerance=0,
        algorithm=f"binary_{name}",
        src=a,
        src_1=b,
        **extra,
    )


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("name", algorithms("reduction"))
def test_reduction(name, axes):
    x = normal(3, 4, 5)
    expected = REDUCTIONS[name](x.astype(float), axes, keepdims=True)
    check_reference(operations.reduction, expected, algorithm=f"reduction_{name}", src=x)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("name", algorithms("softmax"))
def test_softmax(name, axis):
    x = normal(3, 4, 5)
    x[1] = -np.inf
    with np.errstate(all="ignore"):
        expected = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(axis, keepdims=True)
        expected = {
            "accurate": expected,
            "log": np.log(expected),
            "nan_as_zero": np.nan_to_num(expected),
        }[name]
    check_reference(operations.softmax, expected, algorithm=f"softmax_{name}", src=x, axis=axis)


@pytest.mark.parametrize("given", [False, True])
def test_batch_normalization(given):
    x, scale, shift = normal(4, 3, 2, 5), normal(3), normal(3, seed=1)
    statistics = {"mean": normal(3, seed=2), "variance": 1 + scale**2} if given else {}
    mean, variance = statistics.values() or (x.mean((0, 2, 3)), x.var((0, 2, 3)))
    expected = (x.transpose(0, 2, 3, 1) - mean) / np.sqrt(variance + 0.01) * scale + shift
    arguments = {"src": x, "scale": scale, "shift": shift, "epsilon": 0.01, **statistics}
    check_reference(operations.batch_normalization, expected.transpose(0, 3, 1, 2), **arguments)


def test_layer_normalization():
    x, scale, shift = normal(2, 3, 7), normal(7), normal(7, seed=1)
    expected = onnx_oracle("LayerNormalization", x.astype(float), scale, shift, epsilon=0.01)
    check_reference(
        operations.layer_normalization, expected, src=x, scale=scale, shift=shift, epsilon=0.01
    )


def test_reorder_transposes_rounds_and_saturates():
    x = np.array([[0.5, 1.5, -2.5], [300, -300, np.nan]], np.float32).T
    check_reference(operations.reorder, np.array([[0, 127], [2, -128], [-2, 0]], np.int8), src=x)


def test_an_integer_product_keeps_every_digit():
    a, b = np.full((1, 1001), 255, np.uint8), np.full((1001, 1), 127, np.int8)
    check_reference(operations.matmul, np.array([[1001 * 255 * 127]], np.int32), src=a, weights=b)


@pytest.mark.parametrize("axis", range(3))
def test_concat_and_gather(axis):
    x, y, indices = normal(3, 4, 5), normal(5, 4, 3).T, np.array([[0, -1], [2, 2]])
    inputs = {"input:0": x, "input:1": y}
    check_reference(
        operations.concat, np.concatenate([x, y], axis), tolerance=0, axis=axis, **inputs
    )
    check_reference(
        operations.gather, x.take(indices, axis), tolerance=0, axis=axis, src=x, src_1=indices
    )


def test_attention():
    q, k, v, mask = normal(2, 3, 4, 5), normal(2, 3, 6, 5), normal(2, 3, 6, 7), normal(2, 1, 4, 6)
    live = normal(2, 1, 1, 6) > -0.5
    weights = np.exp(0.5 * q.astype(float) @ k.mT + mask) * live
    expected = weights / weights.sum(-1, keepdims=True) @ v
    tensors = {"queries": q, "keys": k, "values": v, "mask": mask, "live_keys": live}
    check_reference(
        operations.attention, expected, scale=0.5, softmax="softmax_accurate", **tensors
    )


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (1, 2)])
@pytest.mark.parametrize("queries", [9, 4])
def test_attention_in_windows_with_grouped_heads_and_a_relative_bias(window, queries):
    q, k, v, bias = (
        normal(1, 4, queries, 5),
        normal(1, 2, 9, 5),
        normal(1, 2, 9, 7),
        normal(1, 4, 1, 5),
    )
    tensors = {"queries": q, "keys": k, "values": v, "bias": bias}
    distance = np.arange(9) - np.arange(9 - queries, 9)[:, None]
    left, right = (side if side >= 0 else 9 for side in window)
    seen = (distance >= -left) & (distance <= right)
    if queries == 9:
        tensors["lengths"], owner = np.int32([4, 0, 2]), np.repeat([0, 2, 3], [4, 2, 3])
        seen &= owner == owner[:, None]
    scores = 0.5 * q.astype(float) @ k.repeat(2, 1).mT + bias[:, :, 0, distance.clip(-2, 2) + 2]
    weights = np.exp(scores) * seen
    expected = weights / weights.sum(-1, keepdims=True) @ v.repeat(2, 1)
    options = {"scale": 0.5, "softmax": "softmax_accurate", "window": window}
    check_reference(operations.attention, expected, **options, **tensors)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(interleaved):
    x, cos, sin = normal(2, 3, 4, 10), normal(2, 4, 3), normal(2, 4, 3, seed=1)
    expected = onnx_oracle(
        "RotaryEmbedding", x, cos, sin, interleaved=int(interleaved), rotary_embedding_dim=6
    )
    angles = {"src_1": cos[:, None], "src_2": sin[:, None]}
    check_reference(operations.rotary_embedding, expected, src=x, interleaved=interleaved, **angles)


@pytest.mark.parametrize(
    ("algorithm", "axes"), [("across_channels", (1,)), ("within_channel", (2, 3))]
)
def test_lrn(algorithm, axes):
    x = normal(2, 6, 4, 5)
    squares = np.pad(
        x.astype(float) ** 2, [(1, 1) if axis in axes else (0, 0) for axis in range(4)]
    )
    windows = np.lib.stride_tricks.sliding_window_view(squares, [3] * len(axes), axes)
    expected = x * (2 + 0.5 * windows.reshape(*x.shape, -1).mean(-1)) ** -0.75
    check_reference(
        operations.lrn,
        expected,
        algorithm=f"lrn_{algorithm}",
        src=x,
        size=3,
        alpha=0.5,
        beta=0.75,
        k=2,
    )


@pytest.mark.parametrize("x", [normal(3, 4, 5), 2**55 + np.arange(24).reshape(2, 3, 4)])
def test_prefix_sum(x):
    check_reference(operations.prefix_sum, x.cumsum(1), src=x, axis=1)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_narrow_float_and_every_tie_between_two(dtype):
    narrow = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = narrow.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        # Denormal f32 counts as zero in a primitive.
        near = np.concatenate(
            [ties, *(np.nextafter(ties, end) for end in np.float32([-1e38, 1e38])), [65520]],
            dtype="f4",
        )
        near = near[~(abs(near) < 2**-126)]
        pairs = (narrow, wide), (near, near.astype(dtype))
    for x, expected in pairs:
        y = np.empty_like(expected)
        operations.reorder(ENGINE, src=MemoryDesc.of(x), dst=MemoryDesc.of(y)).execute(src=x, dst=y)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(y.astype(np.float32), expected.astype(np.float32))
