"""Small ONNX models in the forms that exporters write, with seeded weights."""

import math

import numpy as np
import onnx
from onnx import TensorProto
from onnxruntime import quantization

from tests.support import OnnxBuilder, normal

WIDTH, HEADS, VOCABULARY, POSITIONS = 48, 3, 50, 40
LOWEST = float(np.finfo(np.float32).min)


def _convolve(b, x, inputs, outputs, kernel=3, stride=1, group=1):
    weights = b.weight(outputs, inputs // group, kernel, kernel)
    y = b.Conv(x, weights, pads=[kernel // 2] * 4, strides=[stride] * 2, group=group)
    gamma, beta, mean = (normal(outputs, seed=seed) for seed in range(3))
    return b.BatchNormalization(y, gamma, beta, mean, 1 + beta**2)


def convolutional(folder):
    """A residual block, an inverted bottleneck with squeeze and excitation, and a concatenation."""
    b = OnnxBuilder()
    x = b.Relu(_convolve(b, b.input("image", "batch", 3, "height", "width"), 3, 32, 7, 2))
    x = b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)
    x = b.Relu(b.Add(_convolve(b, b.Relu(_convolve(b, x, 32, 32)), 32, 32), x))
    y = b.Clip(_convolve(b, x, 32, 72, 1), 0.0, 6.0)
    y = _convolve(b, y, 72, 72, group=72)
    y = b.Mul(y, b.Sigmoid(y))
    y = b.Mul(y, b.Sigmoid(b.Conv(b.GlobalAveragePool(y), b.weight(72, 72, 1, 1))))
    x = b.Concat(b.Relu(_convolve(b, y, 72, 20, 1)), _convolve(b, x, 32, 12, group=4), x, axis=1)
    features = b.Flatten(b.GlobalAveragePool(b.AveragePool(x, kernel_shape=[2, 2])))
    return b.save(folder, b.Gemm(features, b.weight(10, 64), b.weight(10), transB=1))


def detector(folder):
    """An upsampling neck, and a head that works on patches."""
    b = OnnxBuilder()
    large = _convolve(b, b.input("image", "batch", 3, 8, 12), 3, 8)
    small = b.Resize(_convolve(b, large, 8, 48, 3, 2), "", np.float32([1, 1, 2, 2]), mode="linear")
    x = _convolve(b, b.Concat(small, large, axis=1), 56, 16, 1)
    x = b.Add(_convolve(b, x, 16, 16), x)
    x = b.Transpose(b.Reshape(x, [-1, 2, 6, 2]), perm=[0, 2, 1, 3])
    x = b.MatMul(b.Transpose(b.Reshape(x, [-1, 16, 24, 4]), perm=[0, 3, 2, 1]), b.weight(16, 5))
    return b.save(folder, b.Relu(b.Reshape(x, [-1, 96, 5])))


def one_hot_classifier(folder):
    b = OnnxBuilder()
    hot = b.OneHot(b.input("ids", "count", dtype=np.int64), 6, np.float32([0, 1]))
    return b.save(folder, _dense(b, hot, 6, 4))


def images(batch, height=33, width=30):
    return {"image": normal(batch, 3, height, width)}


def _dense(b, x, inputs=WIDTH, outputs=WIDTH):
    return b.Add(b.weight(outputs), b.MatMul(x, b.weight(inputs, outputs)))


def _layer_norm(b, x):
    gamma, beta = 1 + b.weight(WIDTH) / 4, b.weight(WIDTH)
    if b.opset >= 17:
        return b.LayerNormalization(x, gamma, beta)
    centred = b.Sub(x, b.ReduceMean(x, axes=[-1]))
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), axes=[-1]), 1e-12))
    return b.Add(b.Mul(b.Div(centred, deviation), gamma), beta)


def _attention(b, x, keep, style):
    """`keep` is the boolean mask [batch, 1, 1, sequence]."""
    leading = b.Slice(b.Shape(x), [0], [2])
    split = b.Concat(leading, [HEADS], [-1], axis=0)
    orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    q, k, v = (b.Transpose(b.Reshape(_dense(b, x), split), perm=order) for order in orders)
    root = math.sqrt(WIDTH / HEADS)
    if style == "additive":
        mask = b.Mul(b.Sub(1.0, b.Cast(keep, to=TensorProto.FLOAT)), LOWEST)
        weights = b.Softmax(b.Add(b.Div(b.MatMul(q, k), root), mask), axis=3)
    elif style == "masked_fill":
        scores = b.MatMul(b.Div(q, root), k)
        weights = b.Softmax(b.Where(b.Expand(b.Not(keep), b.Shape(scores)), LOWEST, scores), axis=3)
    else:
        merged = b.Reshape(
            b.Transpose(k, perm=[0, 1, 3, 2]), b.Concat([-1], b.Shape(v, start=2), axis=0)
        )
        k = b.Reshape(b.Transpose(merged, perm=[0, 2, 1]), b.Shape(k))
        scores = b.MatMul(b.Mul(q, root**-0.5), b.Mul(k, root**-0.5))
        if style == "causal":
            positions = b.Range(0, b.Gather(leading, 1), 1)
            keep = b.And(keep, b.LessOrEqual(positions, b.Reshape(positions, [-1, 1])))
        weights = b.Softmax(b.Add(scores, b.Where(keep, 0.0, -math.inf)), axis=3)
        weights = b.Where(b.IsNaN(weights), 0.0, weights)
    merged = b.Transpose(b.MatMul(weights, v), perm=[0, 2, 1, 3])
    return _dense(b, b.Reshape(merged, b.Concat(leading, [WIDTH], axis=0)))


def _gelu(b, x, style):
    if style != "causal":
        return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1.0)), 0.5)
    inner = b.Mul(b.Add(x, b.Mul(b.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(inner), 1.0))


def _spread(b, mask, style):
    """To [batch, 1, 1, sequence]. Newer exporters do it by indexing with ranges."""
    if b.opset < 17:
        return b.Reshape(mask, [0, 1, 1, -1])
    batch, length = (b.Gather(b.Shape(mask), axis) for axis in (0, 1))
    rows = b.Unsqueeze(b.Range(0, batch, 1), [1, 2, 3])
    columns = b.Unsqueeze(b.Range(0, length, 1), [0, 1, 2])
    if style == "sdpa":
        return b.Gather(b.Reshape(mask, [-1]), b.Add(columns, b.Mul(rows, length)))
    pairs = [
        b.Unsqueeze(b.Expand(each, b.Shape(b.Add(rows, columns))), [4]) for each in (rows, columns)
    ]
    return b.GatherND(mask, b.Concat(*pairs, axis=4))


TRANSFORMER_STYLES = ("additive", "masked_fill", "sdpa", "causal")


def transformer(folder, style="additive", classify=False):
    """Two encoder layers. The output is every token's state, or a function of the first one's."""
    b = OnnxBuilder(11 if style in ("additive", "masked_fill") else 17)
    ids, mask = (b.input(name, "batch", "sequence", dtype=np.int64) for name in ("ids", "mask"))
    positions = b.Slice(np.arange(POSITIONS)[None], [0], b.Slice(b.Shape(ids), [1], [2]), [1])
    x = b.Add(
        b.Gather(normal(VOCABULARY, WIDTH), ids), b.Gather(normal(POSITIONS, WIDTH), positions)
    )
    keep = _spread(b, b.Cast(mask, to=TensorProto.BOOL), style)
    for _ in range(2):
        x = _layer_norm(b, b.Add(_attention(b, x, keep, style), x))
        hidden = _gelu(b, _dense(b, x, WIDTH, 2 * WIDTH), style)
        x = _layer_norm(b, b.Add(_dense(b, hidden, 2 * WIDTH), x))
    return b.save(folder, _dense(b, b.Gather(x, 0, axis=1), WIDTH, 2) if classify else x)


def tokens(batch, length):
    """Rows take turns: full, padded at the end, with holes, padded at the front, and all masked."""
    random, at = np.random.default_rng(length), np.arange(length)
    masks = [at >= 0, at <= length // 3, random.random(length) < 0.6, at >= length // 2, at < 0]
    mask = np.array([masks[row % len(masks)] for row in range(batch)], np.int64).reshape(
        batch, length
    )
    return {"ids": random.integers(0, VOCABULARY, (batch, length)), "mask": mask}


def residual(folder):
    """Every kind of layer that runs in int8."""
    b = OnnxBuilder()
    x = b.Relu(
        b.Conv(
            b.input("image", "n", 3, "h", "w"), b.weight(24, 3, 3, 3), b.weight(24), strides=[2, 2]
        )
    )
    x = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = b.Relu(b.Conv(x, b.weight(24, 1, 3, 3), b.weight(24), group=24, pads=[1] * 4))
    x = b.Relu(b.Add(x, b.Conv(y, b.weight(24, 24, 1, 1), b.weight(24))))
    x = b.Flatten(b.GlobalAveragePool(b.Conv(x, b.weight(20, 24, 3, 3), pads=[1] * 4)))
    return b.save(folder, b.Gemm(x, b.weight(10, 20), b.weight(10), transB=1))


QUANTIZED_FORMS = ["QDQ", "QOperator"]


def quantized(folder, form="QDQ", activations="QUInt8"):
    """`residual`, as ONNX Runtime's tool quantises it."""

    class Samples(quantization.CalibrationDataReader):
        left = iter([images(8)])

        def get_next(self):
            return next(self.left, None)

    path, types = folder / f"{form}.onnx", quantization.QuantType
    options = {
        "quant_format": quantization.QuantFormat[form],
        "activation_type": types[activations],
    }
    quantization.quantize_static(
        _typed(residual(folder)), path, Samples(), per_channel=True, **options
    )
    return path


def requantized(b, x, scale, zero):
    parameters = np.float32(scale), zero
    return b.DequantizeLinear(b.QuantizeLinear(x, *parameters), *parameters)


def quantized_activation(folder):
    b = OnnxBuilder()
    x = requantized(b, b.input("image", "n", 3, "h", "w"), 1 / 32, np.uint8(128))
    return b.save(folder, requantized(b, b.Sigmoid(x), 1 / 255, np.uint8(0)))


def quantized_transformer(folder):
    """In ONNX's dynamic form. With weights of 7 bits, ONNX Runtime does not saturate either."""
    path = folder / "dynamic.onnx"
    quantization.quantize_dynamic(
        _typed(transformer(folder)), path, per_channel=True, reduce_range=True
    )
    return path


def _typed(path):
    model = onnx.load(path)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path
