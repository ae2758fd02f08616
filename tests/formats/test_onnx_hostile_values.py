"""Random models agree with ONNX Runtime on values that expose shortcuts in kernels and passes.

Where ONNX Runtime itself loses digits, ONNX's reference evaluator decides, in f64.
"""

import itertools
import random

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import primserve
from tests.architectures import LOWEST
from tests.support import OnnxBuilder, normal, unfused_onnxruntime

# Every tensor is [batch, CHANNELS, rows, WIDTH]. This is large enough for Winograd.
CHANNELS, ROWS, WIDTH = 32, 16, 24
KEPT_ROWS = np.arange(ROWS) % 5 != 3
MODELS_PER_LAYER = 3


def spelled_out_layer_norm(b, x):
    centred = b.Sub(x, b.ReduceMean(x, [-1]))
    return b.Div(centred, b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), [-1]), 1e-12)))


def per_channel(b):
    return 1 + b.weight(CHANNELS) / 4, b.weight(CHANNELS)


def attention(b, x, fill):
    """The masked rows of x are keys only, and the mask hides them."""
    clean = b.Where(KEPT_ROWS[:, None], x, 0.0)
    scores = b.Mul(b.MatMul(clean, b.Transpose(x, perm=[0, 1, 3, 2])), WIDTH**-0.5)
    return b.MatMul(b.Softmax(b.Where("keep", scores, fill)), clean)


# These magnify rounding errors in their input, so they come first.
NORMS = [
    lambda b, x: b.LayerNormalization(x, 1 + b.weight(WIDTH) / 4, b.weight(WIDTH), epsilon=1e-12),
    lambda b, x: b.LayerNormalization(x, np.ones((ROWS, WIDTH), np.float32), axis=2),
    lambda b, x: b.InstanceNormalization(x, *per_channel(b), epsilon=1e-12),
    lambda b, x: b.GroupNormalization(x, *per_channel(b), num_groups=4),
    spelled_out_layer_norm,
    lambda b, x: b.Softmax(x, axis=1),
    lambda b, x: b.LogSoftmax(x),
]
LAYERS = [
    lambda b, x: b.Conv(x, b.weight(CHANNELS, CHANNELS, 3, 3), pads=[1] * 4),
    lambda b, x: b.Conv(x, b.weight(CHANNELS, 1, 3, 3), pads=[1] * 4, group=CHANNELS),
    lambda b, x: b.Conv(x, b.weight(CHANNELS, CHANNELS, 1, 1), b.weight(CHANNELS)),
    lambda b, x: b.MatMul(x, b.weight(WIDTH, WIDTH)),
    lambda b, x: b.BatchNormalization(x, *per_channel(b), *per_channel(b)[::-1]),
    lambda b, x: b.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    lambda b, x: b.Add(b.Mul(x, b.weight(WIDTH)), b.weight(WIDTH)),
    lambda b, x: b.Add(b.Relu(x), x),
    lambda b, x: b.Clip(b.Mul(x, 0.0), -1.0),
]
MASKS = [
    lambda b, x: attention(b, x, -np.inf),
    lambda b, x: attention(b, x, LOWEST),
    lambda b, x: b.Where(KEPT_ROWS[:, None], b.MatMul(x, b.weight(WIDTH, WIDTH)), 0.0),
    lambda b, x: b.Where(KEPT_ROWS[:, None], NORMS[0](b, x), 0.0),
]
INTEGER_LAYERS = [
    lambda b, x: b.Add(b.Mul(x, 3), 2**24 + 1),
    lambda b, x: b.Mod(b.Pow(b.Mod(x, 2**30), 2.0), 2**31 - 1),
    lambda b, x: b.Div(b.Abs(x), 7),
    lambda b, x: b.CumSum(x, 3),
    lambda b, x: b.Sub(x, b.ReduceMax(x, [1])),
    lambda b, x: b.Where(b.Greater(x, 2**25 + 1), x, b.Neg(x)),
    lambda b, x: b.Clip(x, -(2**24) - 1, 2**25 + 1),
    lambda b, x: b.Cast(b.CumSum(b.Cast(b.Mul(x, 33), to=6), 2), to=7),
]


def noise(seed):
    return normal(2, CHANNELS, ROWS, WIDTH, seed=seed)


def flat_rows(seed):
    return np.full_like(noise(seed), [3.3, -1e4 / 3, 0.1][seed % 3])


def large_mean(seed):
    return noise(seed) + np.float32([1e3, -1e5, 3e4][seed % 3])


def outliers(seed):
    x = noise(seed)
    x[0, :, 5, 7] = [1e8, -1e15, -9999][seed % 3]
    return x


def not_finite(seed):
    x = noise(seed)
    x[0, 3, 5, 7] = [np.nan, np.inf, -np.inf][seed % 3]
    return x


def not_finite_under_the_mask(seed):
    return np.where(KEPT_ROWS[:, None], noise(seed), np.float32([np.nan, np.inf, 3e38][seed % 3]))


def integers_past_f32(seed):
    return (2**25 + 4 * noise(seed).astype(float)).astype(np.int64) * [1, -1, 9][seed % 3]


def empty_batch(seed):
    return noise(seed)[:0]


# For each kind of values: the layers that meet them first, and those that may follow.
KINDS = {
    flat_rows: (NORMS + LAYERS, LAYERS),
    large_mean: (NORMS, LAYERS),
    outliers: (NORMS + LAYERS, LAYERS),
    not_finite: (NORMS[:5] + LAYERS, LAYERS),
    not_finite_under_the_mask: (MASKS, LAYERS),
    integers_past_f32: (INTEGER_LAYERS, INTEGER_LAYERS),
    # ONNX Runtime cannot run GroupNormalization on an empty batch.
    empty_batch: (NORMS[:3] + NORMS[4:] + LAYERS + MASKS, LAYERS),
}


def agrees(found, expected):
    """The tolerance follows the median, so that an outlier excuses no error elsewhere."""
    if found.shape != expected.shape or found.dtype.kind != "f":
        return np.array_equal(found, expected)
    finite = np.abs(expected[np.isfinite(expected)])
    typical = max(np.median(finite), 1) if finite.size else 1
    # A sum that holds an outlier may cancel, so its error follows the largest value of its pixel.
    largest = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(1, keepdims=True)
    return np.isclose(found, expected, 0, 1e-4 * np.maximum(typical, largest), True).all()


def normalised(x, outer_shape, epsilon):
    rows = x.reshape(*outer_shape, -1)
    centred = rows - rows.mean(-1, keepdims=True)
    return (centred / np.sqrt(rows.var(-1, keepdims=True) + epsilon)).reshape(x.shape)


# The evaluator's own forms of these two compute in f32, whatever they are given.
class LayerNormalization(OpRun):
    def _run(self, x, scale, bias=0, *, axis, epsilon, stash_type):
        return (normalised(x, x.shape[:axis], epsilon) * scale + bias,)


class GroupNormalization(OpRun):
    def _run(self, x, scale, bias, *, num_groups, epsilon, stash_type):
        y = normalised(x, (len(x), num_groups), epsilon)
        return (y * scale[:, None, None] + bias[:, None, None],)


def in_f64(path, inputs):
    proto = onnx.load(path)
    for each in proto.graph.initializer:
        if each.data_type == onnx.TensorProto.FLOAT:
            values = onnx.numpy_helper.to_array(each).astype(float)
            each.CopyFrom(onnx.numpy_helper.from_array(values, each.name))
    evaluator = ReferenceEvaluator(proto, new_ops=[LayerNormalization, GroupNormalization])
    with np.errstate(all="ignore"):
        return evaluator.run(None, inputs | {"x": inputs["x"].astype(float)})[0]


@pytest.mark.parametrize("kind", KINDS)
def test_random_models(tmp_path, subtests, kind):
    first_layers, later_layers = KINDS[kind]
    for index, seed in itertools.product(range(len(first_layers)), range(MODELS_PER_LAYER)):
        with subtests.test(layer=index, seed=seed):
            b, inputs = OnnxBuilder(21), {"x": kind(seed), "keep": KEPT_ROWS}
            b.input("keep", ROWS, dtype=bool)
            y = b.input("x", "n", CHANNELS, ROWS, WIDTH, dtype=inputs["x"].dtype)
            later = random.Random(f"{index} {seed}").choices(later_layers, k=seed)
            for layer in (first_layers[index], *later):
                y = layer(b, y)
            path = b.save(tmp_path, y)
            (found,) = primserve.load(path).run(inputs).values()
            (expected,) = unfused_onnxruntime(path).run(None, inputs)
            assert agrees(found, expected) or agrees(found, in_f64(path, inputs))
