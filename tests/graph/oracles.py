"""A random case of each op, with the results that PyTorch gives in double precision."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from primserve.native import DTYPES

ORACLES = {}


class Case(NamedTuple):
    inputs: list
    attrs: dict
    outputs: list
    # The inputs from this one on are constants, and not of the case's float type.
    first_fixed: int | None = None


class Dice:
    """Seeded choices. Floats are exact in `dtype`."""

    def __init__(self, seed, dtype):
        self.random, self.dtype = np.random.default_rng(seed), DTYPES[dtype]

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def flip(self):
        return self.pick(False, True)

    def ints(self, low, high, count):
        return self.random.integers(low, high + 1, count).tolist()

    def shape(self, least=1, most=4):
        return self.ints(1, 6, self.random.integers(least, most + 1))

    def axis(self, rank):
        return int(self.random.integers(-rank, rank))

    def rounded(self, tensor):
        values = np.asarray(tensor.detach().numpy()).astype(self.dtype).astype(float)
        return torch.tensor(values, requires_grad=True)

    def tensor(self, shape, positive=False):
        values = torch.tensor(np.asarray(self.random.standard_normal(tuple(shape)) * 2))
        return self.rounded(values.abs() + 0.1 if positive else values)

    def stretching(self, shape):
        return [self.pick(1, size) for size in shape[self.random.integers(len(shape) + 1) :]]

    def data_format(self):
        """Returns a data format's name, and the conversion to it from channels first."""
        return self.pick(("NCX", lambda t: t), ("NXC", lambda t: t.movedim(1, -1)))


def oracle(*names):
    def add(function):
        ORACLES.update({name: partial(function, name) for name in names})
        return function

    return add


def gradients(y, dy, *inputs):
    return list(torch.autograd.grad(y, inputs, dy))


ELTWISE = {
    "Abs": (torch.abs, {}),
    "Atan": (torch.atan, {}),
    "Ceil": (torch.ceil, {}),
    "Clamp": (lambda x, min, max: functional.hardtanh(x, min, max), {"min": -1.0, "max": 0.5}),
    "Cos": (torch.cos, {}),
    "Elu": (functional.elu, {"alpha": 0.75}),
    "Erf": (torch.erf, {}),
    "Exp": (lambda x: x.exp(), {}),
    "Expm1": (torch.expm1, {}),
    "Floor": (torch.floor, {}),
    "GELU": (
        lambda x, mode: functional.gelu(x, approximate="tanh" if "tanh" in mode else "none"),
        {"mode": ("gelu_erf", "gelu_tanh")},
    ),
    "HardSigmoid": (
        lambda x, alpha, beta: functional.hardtanh(alpha * x + beta, 0, 1),
        {"alpha": 0.25, "beta": 0.375},
    ),
    "HardSwish": (functional.hardswish, {}),
    "LeakyReLU": (lambda x, alpha: functional.leaky_relu(x, alpha), {"alpha": (0.1, 3.0)}),
    "Log": (torch.log, {}),
    "Log1p": (torch.log1p, {}),
    "Mish": (functional.mish, {}),
    "Pow": (lambda x, beta: x**beta, {"beta": (3.0, -0.5, 1.7)}),
    "Reciprocal": (torch.reciprocal, {}),
    "ReLU": (torch.relu, {}),
    "Round": (torch.round, {}),
    "Sigmoid": (torch.sigmoid, {}),
    "Sin": (torch.sin, {}),
    "SoftPlus": (functional.softplus, {"beta": (1.0, 2.0, 0.5)}),
    "Sqrt": (torch.sqrt, {}),
    "Square": (torch.square, {}),
    "Swish": (functional.silu, {}),
    "Tanh": (torch.tanh, {}),
}
FROM_Y = ("Clamp", "Elu", "ReLU", "Sigmoid", "Sqrt", "Tanh")
FROM_X = ("Abs", "GELU", "HardSigmoid", "HardSwish", "Mish", "SoftPlus")


@oracle(*ELTWISE, *(f"{name}Backward" for name in FROM_X + FROM_Y))
def _eltwise(name, dice):
    forward = name.removesuffix("Backward")
    function, choices = ELTWISE[forward]
    attrs = {key: dice.pick(*v) if isinstance(v, tuple) else v for key, v in choices.items()}
    x = dice.tensor(
        dice.shape(0), positive=forward in ("Log", "Log1p", "Pow", "Reciprocal", "Sqrt")
    )
    y, dy = function(x, **attrs), dice.tensor(x.shape)
    if name == forward:
        return Case([x], attrs, [y])
    use_dst = forward in FROM_Y and dice.flip()
    attrs |= {"use_dst": False} if forward in FROM_Y and not use_dst else {}
    return Case([y if use_dst else x, dy], attrs, gradients(y, dy, x))


BINARY = {
    "Add": torch.add,
    "Divide": torch.div,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterEqual": torch.ge,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Multiply": torch.mul,
    "NotEqual": torch.ne,
    "SquaredDifference": lambda a, b: (a - b) ** 2,
    "Subtract": torch.sub,
}


@oracle(*BINARY, "Select", "Mod", "Power")
def _binary(name, dice):
    shape, mode = dice.shape(), dice.pick("numpy", "numpy", "none")
    a, b, c = (dice.tensor(shape if mode == "none" else dice.stretching(shape)) for _ in range(3))
    attrs = {"auto_broadcast": mode}
    if name == "Select":
        return Case([c > 0, a, b], attrs, [torch.where(c > 0, a, b)])
    if name == "Mod":
        fmod = dice.flip()
        return Case([a, b], attrs | {"fmod": fmod}, [a.fmod(b) if fmod else a.remainder(b)])
    if name == "Power":
        a, b = a.abs().ceil(), b.clamp(-2, 2)
        return Case([a, b], attrs, [a**b])
    a, b = (a.round(), b.round()) if "Equal" in name else (a, b)
    return Case([a, b], attrs, [BINARY[name](a, b)])


BITWISE = {
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "ShiftLeft": torch.bitwise_left_shift,
    "ShiftRight": torch.bitwise_right_shift,
}


@oracle(*BITWISE, "BitCast", "WideMatMul")
def _integers(name, dice):
    dtype = dice.pick(np.int32, np.int64, *[np.uint8] * (name != "WideMatMul"))

    def draw(shape, high=None):
        limits = np.iinfo(dtype)
        bounds = (0, high) if high else (limits.min, limits.max)
        return torch.tensor(dice.random.integers(*bounds, shape, dtype))

    shape = dice.shape(2)
    a = draw(shape)
    if name == "BitCast":
        return Case([a.byte()], {"dtype": "s8"}, [a.byte().view(torch.int8)])
    if name == "WideMatMul":
        b = draw([*dice.stretching(shape[:-2]), shape[-1], 3])
        return Case([a, b], {}, [a @ b])
    b = draw(dice.stretching(shape), 8 if name.startswith("Shift") else None)
    return Case([a, b], {}, [BITWISE[name](a, b)])


@oracle("RandomUniform")
def _random(name, dice):
    """SplitMix64, in Python's integers."""
    shape, seed, values = dice.shape(0), dice.ints(0, 2**62, 1)[0], []
    for index in range(math.prod(shape)):
        bits = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        values.append((bits >> 40) / 2**24)
    return Case([], {"shape": shape, "seed": seed}, [torch.tensor(values).reshape(shape)])


@oracle("Sum")
def _sum(name, dice):
    shape, scales = dice.shape(), dice.ints(-3, 3, dice.pick(1, 2, 5))
    terms = [dice.tensor(shape) for _ in scales]
    if dice.flip():
        return Case(terms, {}, [sum(terms)])
    return Case(terms, {"scales": scales}, [sum(map(torch.mul, terms, scales))])


@oracle("BiasAdd", "BiasAddBackward", "PReLU", "PReLUBackward")
def _per_channel(name, dice):
    x, (data_format, arranged) = dice.tensor(dice.shape(2)), dice.data_format()
    vector, dy, attrs = (
        dice.tensor(x.shape[1:2]),
        dice.tensor(x.shape),
        {"data_format": data_format},
    )
    if name.startswith("Bias"):
        y = (x.movedim(1, -1) + vector).movedim(-1, 1)
        if name == "BiasAdd":
            return Case([arranged(x), vector], attrs, [arranged(y)])
        return Case([arranged(dy)], attrs, gradients(y, dy, vector))
    y = arranged(functional.prelu(x, vector))
    if dice.flip():
        vector = dice.tensor([dice.pick(1, size) for size in y.shape])
        y = torch.where(arranged(x) > 0, arranged(x), arranged(x) * vector)
    elif name == "PReLU" and dice.flip():
        vector, attrs["per_channel_broadcast"] = dice.tensor(y.shape[-1:]), False
        y = torch.where(arranged(x) > 0, arranged(x), arranged(x) * vector)
    if name == "PReLU":
        return Case([arranged(x), vector], attrs, [y])
    dx, dslope = gradients(y, arranged(dy), x, vector)
    return Case([arranged(x), vector, arranged(dy)], attrs, [arranged(dx), dslope])


class Window:
    def __init__(self, dice, dilated=True):
        self.rank = rank = dice.pick(1, 2, 3)
        self.kernel, self.strides = dice.ints(1, 3, rank), dice.ints(1, 3, rank)
        self.dilations = dice.ints(1, 1 + dilated, rank)
        self.spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        self.sizes = dice.ints(5, 8, rank)
        self.auto_pad = dice.pick("None", "None", "VALID", "SAME_UPPER", "SAME_LOWER")
        self.given = [[dice.ints(0, k - 1, 1)[0] for k in self.kernel] for _ in range(2)]
        data_format, self.arranged = dice.data_format()
        self.attrs = {
            "strides": self.strides,
            "pads_begin": self.given[0],
            "pads_end": self.given[1],
            "auto_pad": self.auto_pad,
            "data_format": data_format,
        } | ({"dilations": self.dilations} if dilated else {})

    def pads(self, transposed=False):
        """The beginning and the end of each axis."""
        if self.auto_pad == "None":
            return list(zip(*self.given, strict=True))
        pads = []
        for size, stride, span in zip(self.sizes, self.strides, self.spans, strict=True):
            wanted = (
                span - stride if transposed else (-(-size // stride) - 1) * stride + span - size
            )
            total = 0 if self.auto_pad == "VALID" else max(wanted, 0)
            begin = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
            pads.append((begin, total - begin))
        return pads


def padded(x, pads, value=0.0):
    return functional.pad(x, [each for pair in reversed(pads) for each in pair], value=value)


def with_shape(dice, inputs, attrs, outputs, attribute):
    """States the result's shape as an attribute, or as one more input."""
    shape = list(outputs[0].shape)
    if dice.flip():
        return Case(inputs, attrs | {attribute: shape}, outputs)
    return Case([*inputs, torch.tensor(shape, dtype=torch.int32)], attrs, outputs, len(inputs))


@oracle(
    *(
        kind + part
        for kind in ("Convolution", "ConvTranspose")
        for part in ("", "BackwardData", "BackwardWeights")
    )
)
def _convolution(name, dice):
    window, groups, transposed = Window(dice), dice.pick(1, 1, 3), "Transpose" in name
    inputs, outputs = dice.pick(1, 2, 9), dice.pick(1, 4, 17)
    x, bias = dice.tensor([2, inputs * groups, *window.sizes]), dice.tensor([outputs * groups])
    options = {"stride": window.strides, "dilation": window.dilations, "groups": groups}
    attrs = window.attrs | {"groups": groups}
    if transposed:
        w = dice.tensor([inputs * groups, outputs, *window.kernel])
        extras = [0] * window.rank
        if name == "ConvTranspose":
            attrs["output_padding"] = extras = dice.ints(0, 2, window.rank)
        elif window.auto_pad.startswith("SAME"):
            # The gradients pad as a convolution of dy does, which agrees only if windows overlap.
            attrs["auto_pad"] = window.auto_pad = "VALID"
        y = getattr(functional, f"conv_transpose{window.rank}d")(x, w, **options)
        y = padded(
            padded(y, [(0, extra) for extra in extras]),
            [(-begin, -end) for begin, end in window.pads(True)],
        )
    else:
        w = dice.tensor([outputs * groups, inputs, *window.kernel])
        y = getattr(functional, f"conv{window.rank}d")(padded(x, window.pads()), w, **options)
    taps_first = dice.flip()
    attrs["weights_format"] = [["OIX", "XIO"], ["IOX", "XOI"]][transposed][taps_first]

    def stored(weights):
        return weights.permute(*range(2, weights.ndim), 1, 0) if taps_first else weights

    arranged, dy = window.arranged, dice.tensor(y.shape)
    dx, dw = gradients(y, dy, x, w)
    if name.endswith("Weights"):
        return with_shape(dice, [arranged(x), arranged(dy)], attrs, [stored(dw)], "weights_shape")
    if name == "ConvolutionBackwardData":
        return with_shape(dice, [arranged(dy), stored(w)], attrs, [arranged(dx)], "dst_shape")
    if name.endswith("Data"):
        return Case([arranged(dy), stored(w)], attrs, [arranged(dx)])
    if dice.flip():
        return Case([arranged(x), stored(w)], attrs, [arranged(y)])
    return Case(
        [arranged(x), stored(w), bias], attrs, [arranged(y + bias.view(-1, *[1] * window.rank))]
    )


@oracle("MaxPool", "MaxPoolBackward", "AvgPool", "AvgPoolBackward")
def _pooling(name, dice):
    window = Window(dice, dilated="Max" in name)
    # Whole numbers produce ties, where the first maximum must be chosen.
    x = dice.rounded(dice.tensor([2, dice.pick(1, 3, 19), *window.sizes]).round())
    attrs, pads, arranged = window.attrs | {"kernel": window.kernel}, window.pads(), window.arranged
    overlaps = all(map(int.__ge__, window.kernel, window.strides))
    if "Backward" not in name and overlaps and not any(end for _, end in pads) and dice.flip():
        attrs["rounding_type"] = "ceil"
        axes = zip(pads, window.sizes, window.spans, window.strides, strict=True)
        pads = [(begin, (span - size - begin) % step) for (begin, _), size, span, step in axes]
    if "Max" in name:
        pool = getattr(functional, f"max_pool{window.rank}d")
        y = pool(padded(x, pads, -math.inf), window.kernel, window.strides, 0, window.dilations)
    else:
        pool = partial(
            getattr(functional, f"avg_pool{window.rank}d"),
            kernel_size=window.kernel,
            stride=window.strides,
        )
        attrs["exclude_pad"] = dice.flip()
        y = pool(padded(x, pads))
        y = y / pool(padded(torch.ones_like(x), pads)) if attrs["exclude_pad"] else y
    if "Backward" not in name:
        return Case([arranged(x)], attrs, [arranged(y)])
    dy = dice.tensor(y.shape)
    dx = [arranged(each) for each in gradients(y, dy, x)]
    if "Max" in name:
        return Case([arranged(x), arranged(dy)], attrs, dx)
    return with_shape(dice, [arranged(dy)], attrs, dx, "src_shape")


@oracle("Interpolate", "InterpolateBackward")
def _interpolate(name, dice):
    x, (data_format, arranged) = (
        dice.tensor([2, dice.pick(1, 11), *dice.shape(1, 3)]),
        dice.data_format(),
    )
    rank, corners = x.ndim - 2, dice.flip()
    mode = dice.pick("linear", "linear" if corners else "nearest")
    attrs = {"mode": mode, "data_format": data_format}
    attrs["coordinate_transformation_mode"] = "align_corners" if corners else "half_pixel"
    scales = [dice.pick(1, 1.5, 2.3) for _ in range(rank)]
    sizes = [int(size * scale) for size, scale in zip(x.shape[2:], scales, strict=True)]
    form = dice.pick("scales", "sizes", "input")
    sizes = sizes if form == "scales" else dice.ints(1, 9, rank)
    theirs = ["linear", "bilinear", "trilinear"][rank - 1] if mode == "linear" else "nearest-exact"
    y = functional.interpolate(x, sizes, mode=theirs, align_corners=corners or None)
    dy = dice.tensor(y.shape)
    inputs, output = ([x], y) if name == "Interpolate" else ([x, dy], *gradients(y, dy, x))
    inputs, outputs = [*map(arranged, inputs)], [arranged(output)]
    if form == "input":
        return Case([*inputs, torch.tensor(sizes, dtype=torch.int32)], attrs, outputs, len(inputs))
    return Case(inputs, attrs | {form: scales if form == "scales" else sizes}, outputs)


@oracle("MatMul")
def _matmul(name, dice):
    batch, (rows, depth, cols) = dice.shape(0, 2), dice.ints(1, 20, 3)
    a = dice.tensor(dice.pick([depth], [*dice.stretching(batch), rows, depth]))
    b = dice.tensor(dice.pick([depth], [*dice.stretching(batch), depth, cols]))
    attrs = {
        "transpose_a": dice.flip(),
        "transpose_b": dice.flip(),
        "accumulation_mode": dice.pick("strict", "any"),
    }
    given = [
        each.mT if flag and each.ndim > 1 else each
        for each, flag in zip((a, b), attrs.values(), strict=False)
    ]
    bias = [dice.tensor(dice.stretching((a @ b).shape))] * dice.flip()
    return Case(given + bias, attrs, [sum(bias, a @ b)])


@oracle("SoftMax", "SoftMaxBackward", "LogSoftmax", "LogSoftmaxBackward")
def _softmax(name, dice):
    x = dice.tensor(dice.shape())
    axis, dy = dice.axis(x.ndim), dice.tensor(x.shape)
    y = x.log_softmax(axis) if "Log" in name else x.softmax(axis)
    if "Backward" in name:
        return Case([dy, y], {"axis": axis}, gradients(y, dy, x))
    return Case([x], {"axis": axis}, [y] if "Log" in name else [y, x.logsumexp(axis, True)])


@oracle("BatchNormInference", "BatchNormForwardTraining", "BatchNormTrainingBackward")
def _batch_norm(name, dice):
    x, (data_format, arranged) = dice.tensor([5, *dice.shape(1)]), dice.data_format()
    gamma, beta, mean, variance = (dice.tensor(x.shape[1:2], positive=True) for _ in range(4))
    attrs = {"epsilon": 0.01, "data_format": data_format}
    if name == "BatchNormInference":
        y = functional.batch_norm(x, mean.detach(), variance.detach(), gamma, beta, eps=0.01)
        return Case([arranged(x), gamma, beta, mean, variance], attrs, [arranged(y)])
    affine, dy = [gamma, beta] * dice.flip(), dice.tensor(x.shape)
    y = functional.batch_norm(x, None, None, *affine, training=True, eps=0.01)
    own = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)[::-1]
    if name == "BatchNormForwardTraining":
        running = (0.9 * old + 0.1 * new for old, new in zip((mean, variance), own, strict=True))
        return Case(
            [arranged(x), mean, variance, *affine],
            attrs | {"momentum": 0.9},
            [arranged(y), *running, *own],
        )
    dx, *rest = gradients(y, dy, x, *affine)
    return Case([arranged(x), arranged(dy), *own, *affine[:1]], attrs, [arranged(dx), *rest], 2)


@oracle("LayerNorm", "LayerNormBackward", "RMSNorm")
def _layer_norm(name, dice):
    x = dice.tensor([*dice.shape(0, 3), dice.pick(5, 20)])
    axis, use_affine, dy = dice.axis(x.ndim), dice.flip(), dice.tensor(x.shape)
    inner, attrs = x.shape[axis:], {"begin_norm_axis": axis, "epsilon": 0.01}
    affine = [dice.tensor([math.prod(inner)]) for _ in range(2 * use_affine)]
    shaped = [each.view(inner) for each in affine]
    if name == "RMSNorm":
        return Case([x, *affine[:1]], attrs, [functional.rms_norm(x, inner, *shaped[:1], eps=0.01)])
    y, attrs["use_affine"] = functional.layer_norm(x, inner, *shaped, eps=0.01), use_affine
    own = torch.var_mean(x.flatten(axis), -1, correction=0)[::-1]
    if name == "LayerNormBackward":
        return Case(
            [x, dy, *own, *affine[: dice.pick(1, 2)]], attrs, gradients(y, dy, x, *affine), 2
        )
    keep_stats = dice.flip()
    return Case([x, *affine], attrs | {"keep_stats": keep_stats}, [y, *own * keep_stats])


@oracle("GroupNorm")
def _group_norm(name, dice):
    groups, (data_format, arranged) = dice.pick(1, 2, 3), dice.data_format()
    x, use_affine = dice.tensor([2, 4 * groups, *dice.shape(0, 3)]), dice.flip()
    affine = [dice.tensor(x.shape[1:2]) for _ in range(2 * use_affine)]
    own = torch.var_mean(x.reshape(2, groups, -1), -1, correction=0)[::-1]
    attrs = {"groups": groups, "use_affine": use_affine, "data_format": data_format}
    return Case(
        [arranged(x), *affine], attrs, [arranged(functional.group_norm(x, groups, *affine)), *own]
    )


@oracle("LRN")
def _lrn(name, dice):
    x, (data_format, arranged) = dice.tensor(dice.shape(4)), dice.data_format()
    size, within = dice.pick(1, 3, 5), dice.flip()
    y = functional.local_response_norm(x, size, 0.3, 0.6, 2)
    if within:
        y = x * (2 + 0.3 * functional.avg_pool2d(x * x, size, 1, size // 2)) ** -0.6
    attrs = {"size": size, "alpha": 0.3, "beta": 0.6, "k": 2, "within_channel": within}
    return Case([arranged(x)], attrs | {"data_format": data_format}, [arranged(y)])


REDUCTIONS = {
    "ReduceL1": partial(torch.linalg.vector_norm, ord=1),
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceProd": lambda x, dim, keepdim: x.log().sum(dim, keepdim).exp(),
    "ReduceSum": torch.sum,
}


@oracle(*REDUCTIONS)
def _reduction(name, dice):
    x = dice.tensor(dice.shape())
    x = dice.rounded(1 + x.tanh() / 8) if name == "ReduceProd" else x
    axes = [axis - x.ndim * dice.flip() for axis in {dice.axis(x.ndim) % x.ndim for _ in range(2)}]
    attrs = {"keep_dims": dice.flip()}
    y = REDUCTIONS[name](x, dim=axes, keepdim=attrs["keep_dims"])
    if dice.flip():
        return Case([x, torch.tensor(axes, dtype=torch.int32)], attrs, [y], 1)
    return Case([x], attrs | {"axes": axes}, [y])


@oracle(
    "Broadcast",
    "Concat",
    "CumSum",
    "Gather",
    "GenIndex",
    "Pad",
    "Reorder",
    "Scatter",
    "Shuffle",
    "Slice",
    "StaticReshape",
    "StaticTranspose",
    "TopK",
    "TypeCast",
)
def _movement(name, dice):
    x = dice.tensor(dice.shape())
    axis, order = dice.axis(x.ndim), dice.random.permutation(x.ndim).tolist()
    dim, along = x.shape[axis], {"axis": axis}
    count, largest = dice.ints(1, dim, 1)[0], dice.flip()
    size = dice.pick(*(each for each in range(1, 7) if dim % each == 0))
    indices, first = torch.tensor(dice.ints(0, dim - 1, 3)), x.movedim(axis, 0)
    counted = torch.arange(dim, dtype=torch.int32).expand(x.movedim(axis, -1).shape)
    shuffled = first.reshape(-1, size, *first.shape[1:]).transpose(0, 1).reshape(first.shape)
    best = [
        each.narrow(axis, 0, count) for each in x.sort(dim=axis, descending=largest, stable=True)
    ]
    updates = dice.tensor([3, *first.shape[1:]])
    filler = torch.ones_like(x.narrow(axis, 0, 1))
    return {
        "Broadcast": Case([x], {"shape": [2, *x.shape]}, [x.expand(2, *x.shape)]),
        "Concat": Case([x, -x, x], along, [torch.cat([x, -x, x], axis)]),
        "CumSum": Case([x], along, [x.cumsum(axis)]),
        "Gather": Case([x, indices], along, [x.index_select(axis, indices)]),
        "GenIndex": Case([x], along, [counted.movedim(-1, axis)]),
        "Pad": Case(
            [x, x.new_ones(())],
            along | {"begin": 1, "end": 2},
            [torch.cat([filler, x, filler, filler], axis)],
        ),
        "Reorder": Case([x], {}, [x]),
        "Scatter": Case(
            [first, indices, updates], {"reduction": "add"}, [first.index_add(0, indices, updates)]
        ),
        "Shuffle": Case([x], along | {"group_size": size}, [shuffled.movedim(0, axis)]),
        "Slice": Case(
            [x], along | {"start": -count, "step": 2}, [first[-count::2].movedim(0, axis)]
        ),
        "StaticReshape": Case(
            [x], {"shape": [0, -1], "special_zero": True}, [x.reshape(len(x), -1)]
        ),
        "StaticTranspose": Case([x], {"order": order}, [x.permute(order)]),
        "TopK": Case([x], along | {"k": count, "largest": largest}, best),
        "TypeCast": Case([x], {"dtype": "s8"}, [x.round().to(torch.int8)]),
    }[name]


@oracle("Range", "Extents")
def _generated(name, dice):
    (start, stop), step = sorted(dice.ints(-9, 9, 2)), dice.pick(1, 2, 3)
    y = torch.arange(start, stop, step)
    if name == "Range":
        return Case([], {"start": start, "stop": stop, "step": step}, [y])
    return Case([], {"values": y.tolist(), "shape": [1, len(y)]}, [y[None]])


@oracle("Quantize", "Dequantize", "DynamicQuantize", "DynamicDequantize")
def _quantization(name, dice):
    x, (dtype, theirs) = (
        dice.tensor(dice.shape(2)),
        dice.pick(("s8", torch.int8), ("u8", torch.uint8)),
    )
    axis, per_channel, limits = dice.axis(x.ndim), dice.flip(), torch.iinfo(theirs)
    count = x.shape[axis] if per_channel else 1
    scales = torch.tensor(
        [dice.pick(2**-6, 0.125, 0.375) for _ in range(count)], dtype=torch.double
    )
    # Even ones, so that it does not matter whether they are added before or after rounding.
    zeros = torch.tensor(dice.ints(0, 20 * dice.flip(), count), dtype=torch.int32) * 2
    attrs = {"qtype": "per_channel" if per_channel else "per_tensor", "axis": axis}
    last = x.movedim(axis, -1)
    q = ((last / scales).round() + zeros).clamp(limits.min, limits.max)
    restored, q = (((q - zeros) * scales).movedim(-1, axis), q.movedim(-1, axis).to(theirs))
    given, result = (q, restored.float()) if "Dequantize" in name else (x, q)
    attrs |= {} if "Dequantize" in name else {"dtype": dtype}
    if name.startswith("Dynamic"):
        return Case([given, scales, zeros][: 2 + bool(zeros.any())], attrs, [result], 1)
    return Case([given], attrs | {"scales": scales.tolist(), "zps": zeros.tolist()}, [result])


@oracle("QuantizeByRange")
def _quantize_by_range(name, dice):
    x = dice.tensor(dice.shape())
    axis = dice.axis(x.ndim)
    shared, narrow = list(range(axis % x.ndim, x.ndim)), x.float()
    low, high = narrow.amin(shared, True).clamp(max=0), narrow.amax(shared, True).clamp(min=0)
    scales = (high - low) / 255
    zeros = (-low / scales).round()
    q = ((narrow / scales).round() + zeros).clamp(0, 255)
    return Case([x], {"begin_axis": axis}, [q.to(torch.uint8), scales, zeros.to(torch.uint8)])


@oracle("RNN", "LSTM", "GRU")
def _recurrent(name, dice):
    (steps, batch, channels), units = dice.ints(1, 7, 3), dice.pick(3, 20)
    direction = dice.pick("forward", "reverse", "bidirectional", "bidirectional_sum")
    attrs, count = {"direction": direction}, 1 + direction.startswith("bi")
    options = {"nonlinearity": dice.pick("tanh", "relu")} if name == "RNN" else {}
    layer = getattr(torch.nn, name)(channels, units, bidirectional=count == 2, **options).double()
    for key, parameter in layer.named_parameters():
        # Only the new gate of a GRU tells the second bias from the first.
        second = "bias_hh" in key and (torch.arange(len(parameter)) >= 2 * units) * (name == "GRU")
        parameter.data = (
            dice.tensor(parameter.shape).detach() / 8 * (1 if second is False else second)
        )

    def gathered(kind):
        stacked = torch.stack(
            [each for key, each in layer.named_parameters() if key.startswith(kind)]
        )
        gates = stacked.unflatten(1, (-1, units))
        return gates[:, [1, 0, 2]] if name == "GRU" else gates

    bias = gathered("bias_ih")
    if name == "GRU":
        bias, attrs["linear_before_reset"] = torch.cat([bias, gathered("bias_hh")[:, 2:]], 1), True
    attrs |= {"activation": options["nonlinearity"]} if options else {}
    x = dice.tensor([steps, batch, channels])
    states = [
        dice.tensor([count, batch, units]) for _ in range((1 + (name == "LSTM")) * dice.flip())
    ]
    in_run_order = (lambda t: t.flip(0)) if direction == "reverse" else (lambda t: t)
    y, last = layer(
        in_run_order(x), (tuple(states) if name == "LSTM" else states[0]) if states else None
    )
    y = y[..., :units] + y[..., units:] if direction == "bidirectional_sum" else in_run_order(y)
    weights = [gathered(kind).permute(0, 3, 1, 2) for kind in ("weight_ih", "weight_hh")]
    return Case([x, *weights, bias, *states], attrs, [y, *(last if name == "LSTM" else [last])])


# These register their oracles in ORACLES.
from tests.graph import classical_oracles, fused_oracles, sampling_oracles  # noqa: E402, F401
