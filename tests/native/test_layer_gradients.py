"""The layers, forward and backward, against PyTorch: every implementation, in mixed layouts."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from primserve.native import Engine, MemoryDesc, PostOp, PrimitiveError, operations
from tests.native.test_references import algorithms, random_window
from tests.support import assert_close, normal

ENGINE = Engine()
SEEDS = range(6)


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if array.ndim > 2 else array


def lay(array, seed, gradient=False):
    """Row-major or channels last, and for every third seed with gradients the other way."""
    return channels_last(array) if (seed + (gradient and seed % 3 == 0)) % 2 else array.copy()


def random_shape(seed, rank):
    return np.random.default_rng(seed).integers(2, 7, rank).tolist()


def differentiate(function, seed, *inputs):
    """The result, a random gradient of it, and the gradients of the inputs that follow."""
    leaves = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in inputs]
    y = function(*leaves)
    dy = normal(*y.shape, seed=seed + 100)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(dy, dtype=torch.float64))
    y, *gradients = (
        each.detach().numpy().astype(np.float32, order="C") for each in (y, *gradients)
    )
    return lay(y, seed), *(lay(each, seed, True) for each in (dy, *gradients))


def check(operation, expected, tolerance=3e-6, **named):
    """`expected` holds the outputs, in the layouts that they are to have."""
    inputs = {name: each for name, each in named.items() if isinstance(each, np.ndarray)}
    descs = {name: MemoryDesc.of(array) for name, array in (inputs | expected).items()}
    for primitive in operation(ENGINE, **named | descs).implementations():
        outputs = {name: np.full_like(array, 99) for name, array in expected.items()}
        primitive.execute(**inputs, **outputs)
        for name, array in expected.items():
            assert_close(outputs[name], array, tolerance)
        if "diff_src" in expected and operation in IN_PLACE:
            shared = inputs["diff_dst"].copy("K")
            primitive.execute(**inputs | outputs | {"diff_dst": shared, "diff_src": shared})
            for name, array in (outputs | {"diff_src": shared}).items():
                assert_close(array, expected[name], tolerance)


IN_PLACE = {
    operations.eltwise_backward,
    operations.softmax_backward,
    operations.batch_normalization_backward,
    operations.layer_normalization_backward,
    operations.prelu_backward,
}
ALPHA, BETA = 0.25, 1.5
ELTWISE = {
    "relu": lambda x: functional.leaky_relu(x, ALPHA),
    "elu": lambda x: functional.elu(x, ALPHA),
    "linear": lambda x: ALPHA * x + BETA,
    "bounded_relu": lambda x: functional.hardtanh(x, 0, ALPHA),
    "soft_relu": functional.softplus,
    "soft_relu_v2": lambda x: functional.softplus(x, ALPHA),
    "hardsigmoid": lambda x: (ALPHA * x + BETA).clamp(0, 1),
    "logistic": torch.sigmoid,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "swish": lambda x: x * torch.sigmoid(ALPHA * x),
    "clip": lambda x: x.clamp(ALPHA, BETA),
    "clip_v2": lambda x: x.clamp(ALPHA, BETA),
    "pow": lambda x: ALPHA * x**BETA,
}


@pytest.mark.parametrize("name", algorithms("eltwise"))
def test_eltwise(name):
    base = name.removesuffix("_use_dst_for_bwd")
    function = ELTWISE.get(base) or getattr(torch, base, None) or getattr(functional, base)
    x = 3 * normal(3, 5, 19)
    x = abs(x) if base in {"sqrt", "log", "pow"} else x
    y, dy, dx = differentiate(function, 0, x)
    saved = {"src": x} if base == name else {"dst": y}
    ours = PostOp(f"eltwise_{base}", ALPHA, BETA)
    check(operations.eltwise_backward, {"diff_src": dx}, function=ours, diff_dst=dy, **saved)


@pytest.mark.parametrize(
    ("function", "saved", "values", "slopes"),
    [
        (PostOp("eltwise_abs"), "src", [-1, 0, 1], [-1, 0, 1]),
        (PostOp("eltwise_relu"), "dst", [0, 1], [0, 1]),
        (PostOp("eltwise_bounded_relu", 2), "src", [0, 1, 2], [0, 1, 0]),
        (PostOp("eltwise_clip", 1, 3), "src", [1, 2, 3], [0, 1, 1]),
        (PostOp("eltwise_clip_v2", 1, 3), "src", [1, 2, 3], [0, 1, 0]),
        (PostOp("eltwise_clip_v2", 1, 3), "dst", [1, 2, 3], [0, 1, 0]),
        (PostOp("eltwise_hardsigmoid", 0.2, 0.5), "src", [-2.5, 0, 2.5], [0, 0.2, 0]),
        (PostOp("eltwise_hardswish"), "src", [-3, 0, 3], [0, 0.5, 1]),
        (PostOp("eltwise_sqrt"), "src", [-1, 0, 4], [0, 0, 0.25]),
        (PostOp("eltwise_sqrt"), "dst", [0, 2], [np.inf, 0.25]),
        (PostOp("eltwise_pow", 1, 0.5), "src", [-1, 0, 4], [np.nan, np.inf, 0.25]),
        (PostOp("eltwise_pow", 1, 0), "src", [0, 2], [0, 0]),
    ],
)
def test_slopes_at_corners(function, saved, values, slopes):
    x, slopes = np.array([values, slopes], np.float32)
    arguments = {"function": function, saved: x, "diff_dst": np.ones_like(x)}
    check(operations.eltwise_backward, {"diff_src": slopes}, **arguments)


def test_eltwise_backward_says_what_it_needs():
    x, other = MemoryDesc.strided("f32", [3]), MemoryDesc.strided("f32", [4])
    gradients = {"diff_dst": x, "diff_src": x}
    with pytest.raises(PrimitiveError, match="no algorithm eltwise_abs_use_dst"):
        operations.eltwise_backward(ENGINE, function=PostOp("eltwise_abs"), dst=x, **gradients)
    with pytest.raises(PrimitiveError, match="either src or dst"):
        operations.eltwise_backward(ENGINE, function=PostOp("eltwise_abs"), **gradients)
    with pytest.raises(PrimitiveError, match="negative alpha"):
        operations.eltwise_backward(ENGINE, function=PostOp("eltwise_relu", -1), dst=x, **gradients)
    with pytest.raises(PrimitiveError, match="does not suit"):
        operations.eltwise_backward(ENGINE, function=PostOp("eltwise_abs"), src=other, **gradients)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32])
def test_relu_of_integers(dtype):
    x = np.array([np.iinfo(dtype).min, 0, 7, np.iinfo(dtype).max - 1], dtype)
    check(operations.eltwise, {"dst": x.clip(0)}, function=PostOp("eltwise_relu"), src=x)
    leaky = np.where(x > 0, x, x // 2)
    check(operations.eltwise, {"dst": leaky}, function=PostOp("eltwise_relu", 0.5), src=x)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("name", "function"), [("accurate", torch.softmax), ("log", torch.log_softmax)]
)
def test_softmax(seed, name, function):
    axis = seed % 4
    y, dy, dx = differentiate(lambda x: function(x, axis), seed, normal(*random_shape(seed, 4)))
    arguments = {"algorithm": f"softmax_{name}", "dst": y, "diff_dst": dy, "axis": axis}
    check(operations.softmax_backward, {"diff_src": dx}, **arguments)


def windows(x, filler, kernel, strides, dilations, pads_begin, pads_end):
    """[N, C, outputs..., taps]"""
    pads = [pad for pair in zip(pads_begin[::-1], pads_end[::-1], strict=True) for pad in pair]
    x = functional.pad(x, pads, value=filler)
    for axis, (size, stride, gap) in enumerate(zip(kernel, strides, dilations, strict=True)):
        x = x.unfold(2 + axis, (size - 1) * (gap + 1) + 1, stride)[..., :: gap + 1]
    return x.flatten(-len(kernel))


def check_pooling(algorithm, x, seed, window):
    pool = {
        "max": lambda x: windows(x, -np.inf, **window).max(-1).values,
        "avg_include_padding": lambda x: windows(x, 0, **window).mean(-1),
        "avg_exclude_padding": lambda x: windows(x, np.nan, **window).nanmean(-1),
    }[algorithm]
    y, dy, dx = differentiate(pool, seed, x)
    saved = {}
    if algorithm == "max":
        winners = windows(torch.tensor(x), -np.inf, **window).numpy().argmax(-1)
        dtype = np.uint8 if np.prod(window["kernel"]) < 256 else np.int32
        saved["workspace"] = channels_last(winners.astype(dtype, order="C"))
    arguments = {"algorithm": f"pooling_{algorithm}", **window}
    check(operations.pooling, {"dst": y, **saved}, src=lay(x, seed), **arguments)
    check(operations.pooling_backward, {"diff_src": dx}, diff_dst=dy, **saved, **arguments)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("algorithm", algorithms("pooling"))
def test_pooling(seed, algorithm):
    sizes, theirs, ours = random_window(seed)
    ties = normal(2, 19, *sizes).round()
    check_pooling(algorithm, ties, seed, {"kernel": theirs["kernel_shape"], **ours})


def dense_window(*kernel):
    zeros = [0] * len(kernel)
    return {
        "kernel": kernel,
        "strides": kernel,
        "dilations": zeros,
        "pads_begin": zeros,
        "pads_end": zeros,
    }


@pytest.mark.parametrize("kernel", [(15, 17), (16, 16), (20, 20)])
def test_pooling_of_many_taps(kernel):
    check_pooling("max", channels_last(normal(1, 9, 40, 40)), 1, dense_window(*kernel))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_pooling_of_integers(dtype):
    top = np.iinfo(dtype).max
    x = np.array([[[1, 2, 2, 3, top, top - 2]]], dtype)
    for name, y in {"max": [2, 3, top], "avg_exclude_padding": [2, 2, top - 1]}.items():
        expected = {"dst": np.array([[y]], dtype)}
        check(operations.pooling, expected, algorithm=f"pooling_{name}", src=x, **dense_window(2))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("algorithm", algorithms("lrn"))
def test_lrn(seed, algorithm):
    size = [3, 5, 4][seed % 3]
    reach, across = (size - 1) // 2, algorithm == "across_channels"
    box = (2 * reach + 1, 1, 1) if across else (1, 2 * reach + 1, 2 * reach + 1)

    def lrn(x):
        ones = torch.ones(1, 1, *box, dtype=x.dtype)
        sums = functional.conv3d(x[:, None] ** 2, ones, padding="same")[:, 0]
        return x * (2 + 0.5 * sums / (size if across else size**2)) ** -0.75

    x = lay(normal(*random_shape(seed, 4)), seed)
    y, dy, dx = differentiate(lrn, seed, x)
    named = {"algorithm": f"lrn_{algorithm}", "size": size, "alpha": 0.5, "beta": 0.75, "k": 2}
    check(operations.lrn, {"dst": y}, src=x, **named)
    check(operations.lrn_backward, {"diff_src": dx}, src=x, diff_dst=dy, **named)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", ["plain", "relu", "global_stats"])
def test_batch_normalization(seed, mode):
    x = lay(normal(*random_shape(seed, [4, 2, 5][seed % 3])), seed)
    others, given, relu = (0, *range(2, x.ndim)), mode == "global_stats", mode == "relu"
    scale, shift = normal(x.shape[1]), normal(x.shape[1], seed=1)
    saved = {"mean": x.mean(others) + given, "variance": x.var(others) + given}

    def normalise(x, scale, shift):
        statistics = (torch.tensor(each, dtype=x.dtype) for each in saved.values())
        y = functional.batch_norm(x, *statistics, scale, shift, training=not given, eps=0.01)
        return y.relu() if relu else y

    y, dy, dx, diff_scale, diff_shift = differentiate(normalise, seed, x, scale, shift)
    if relu:
        saved["workspace"] = (y > 0).astype(np.uint8)
    named = {"src": x, "scale": scale, "epsilon": 0.01}
    if not given:
        forward = {"shift": shift, "training": True, "relu": relu}
        check(operations.batch_normalization, {"dst": y, **saved}, **named, **forward)
    named |= {"diff_dst": dy, "global_stats": given, **saved}
    for more in {}, {"diff_scale": diff_scale, "diff_shift": diff_shift}:
        check(operations.batch_normalization_backward, {"diff_src": dx, **more}, **named)


@pytest.mark.parametrize("seed", SEEDS)
def test_layer_normalization(seed):
    x = lay(normal(*random_shape(seed, seed % 3 + 1), 11), seed)
    scale, shift = normal(11), normal(11, seed=1)
    y, dy, dx, diff_scale, diff_shift = differentiate(
        lambda x, *affine: functional.layer_norm(x, [11], *affine, eps=0.01), seed, x, scale, shift
    )
    saved = {"mean": x.mean(-1), "variance": x.var(-1)}
    named = {"src": x, "scale": scale, "epsilon": 0.01}
    check(operations.layer_normalization, {"dst": y, **saved}, shift=shift, **named)
    named |= {"diff_dst": dy, **saved}
    for more in {}, {"diff_scale": diff_scale, "diff_shift": diff_shift}:
        check(operations.layer_normalization_backward, {"diff_src": dx, **more}, **named)


@pytest.mark.parametrize("seed", range(16))
def test_prelu(seed):
    x = lay(normal(*random_shape(seed, 4)), seed)
    w = lay(normal(*(size if seed >> axis & 1 else 1 for axis, size in enumerate(x.shape))), seed)
    y, dy, dx, dw = differentiate(lambda x, w: torch.where(x > 0, x, w * x), seed, x, w)
    check(operations.prelu, {"dst": y}, src=x, weights=w)
    gradients = {"diff_src": dx, "diff_weights": dw}
    check(operations.prelu_backward, gradients, src=x, weights=w, diff_dst=dy)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("algorithm", algorithms("resampling"))
def test_resampling(seed, algorithm):
    rank = seed % 3 + 1
    inputs, outputs = np.random.default_rng(seed).integers(1, 12, (2, rank)).tolist()

    def resample(x):
        if algorithm == "nearest":
            return functional.interpolate(x, outputs, mode="nearest-exact")
        if algorithm != "nearest_align_corners":
            mode = ["linear", "bilinear", "trilinear"][rank - 1]
            return functional.interpolate(x, outputs, mode=mode, align_corners="align" in algorithm)
        for axis, (old, new) in enumerate(zip(inputs, outputs, strict=True)):
            sources = torch.arange(new) * (old - 1) / max(new - 1, 1) + 0.5
            x = x.index_select(2 + axis, sources.long())
        return x

    x = lay(normal(2, 11, *inputs), seed)
    y, dy, dx = differentiate(resample, seed, x)
    name = f"resampling_{algorithm}"
    check(operations.resampling, {"dst": y}, algorithm=name, src=x)
    check(operations.resampling_backward, {"diff_src": dx}, algorithm=name, diff_dst=dy)
