"""ONNX Runtime's fused norms, activations and int8 operators."""

import numpy as np
import onnx
import pytest

import primserve
from tests.formats.one_node import Given, assert_gives, check_node, integers, one_node
from tests.support import OnnxBuilder, normal, unfused_onnxruntime

X = Given(normal(2, 5, 12), "bs")
VECTORS = [normal(12, seed=seed) for seed in range(3)]
IMAGE = Given(normal(2, 4, 6, 6), "b_hw")
IDS = Given(integers(np.int32, 2, 5, low=0, high=8), "bs")
SEGMENTS = Given(integers(np.int32, 2, 5, low=0, high=1), "bs")
MASK = Given(np.int32([[1, 1, 1, 0, 0], [1] * 5]), "bs")
TABLES = normal(9, 12), normal(10, 12), normal(2, 12)

FLOAT_CASES = [
    ("Gelu", [X], {}),
    ("BiasGelu", [X, VECTORS[0]], {}),
    ("FastGelu", [X], {}),
    ("FastGelu", [X, VECTORS[0]], {}),
    ("QuickGelu", [X], {}),
    ("QuickGelu", [X], {"alpha": 1.0}),
    ("FusedMatMul", [X, normal(7, 12)], {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [X, Given(normal(2, 5, 3), "bs")], {"transA": 1}),
    (
        "FusedMatMul",
        [Given(normal(3, 2, 4, 5)), Given(normal(6, 2, 4, 3))],
        {"transBatchA": 1, "transBatchB": 1, "transA": 1, "transB": 1},
    ),
    ("TransposeMatMul", [X, normal(7, 12)], {"transB": 1}),
    ("FusedGemm", [Given(normal(3, 5), "b"), normal(5, 12), VECTORS[0]], {"activation": "Relu"}),
    (
        "FusedGemm",
        [Given(normal(3, 5), "b"), normal(12, 5), VECTORS[0]],
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4, "transB": 1},
    ),
    ("FusedConv", [IMAGE, normal(3, 4, 3, 3)], {"activation": "Tanh", "pads": [1] * 4}),
    (
        "FusedConv",
        [IMAGE, normal(4, 2, 1, 1), normal(4), Given(normal(2, 4, 6, 6, seed=1), "b_hw")],
        {"activation": "Clip", "activation_params": [-0.5, 1.0], "group": 2},
    ),
    ("SkipLayerNormalization", [X, Given(normal(2, 5, 12, seed=1), "bs"), VECTORS[0]], {}),
    ("SkipLayerNormalization", [X, Given(normal(5, 12), "s"), *VECTORS], {"outputs": [0, 3]}),
    (
        "SkipSimplifiedLayerNormalization",
        [X, Given(normal(2, 5, 12, seed=1), "bs"), *VECTORS[:2]],
        {"outputs": [0, 3], "epsilon": 0.1},
    ),
    ("SimplifiedLayerNormalization", [X, VECTORS[0]], {"domain": "", "outputs": 2}),
    ("SimplifiedLayerNormalization", [Given(X.array), normal(5, 12)], {"domain": "", "axis": 1}),
    ("EmbedLayerNormalization", [IDS, SEGMENTS, *TABLES, *VECTORS[:2], MASK], {"outputs": 3}),
    (
        "EmbedLayerNormalization",
        [
            IDS,
            None,
            *TABLES[:2],
            None,
            *VECTORS[:2],
            None,
            Given(np.int32([[9, 1, 4, 4, 0]]), "_s"),
        ],
        {"outputs": 2, "epsilon": 0.1},
    ),
]


@pytest.mark.parametrize(("operator", "inputs", "options"), FLOAT_CASES)
def test_float_operator(tmp_path, operator, inputs, options):
    check_node(tmp_path, operator, *inputs, **options)


@pytest.mark.parametrize("operator", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_norms_of_doubles_are_not_narrowed(tmp_path, operator):
    x, gamma = normal(3, 12).astype(float) / 3 + 1, VECTORS[0].astype(float) / 3
    centred = x - x.mean(-1, keepdims=True) * (operator == "LayerNormalization")
    expected = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 0.25) * gamma
    node = one_node(tmp_path, operator, Given(x, "b"), gamma, domain="", epsilon=0.25)
    assert_gives(*node, [expected], tolerance=1e-14)


def plain(folder, compute, **feed):
    """ONNX Runtime's results for standard operators."""
    b = OnnxBuilder(opset=21)
    results = compute(b, *(b.input(name, *array.shape) for name, array in feed.items()))
    return unfused_onnxruntime(b.save(folder, *results)).run(None, feed)


def group_norm(b, x):
    y = b.GroupNormalization(b.Transpose(x, perm=[0, 3, 1, 2]), *VECTORS[:2], num_groups=3)
    return b.Transpose(b.Mul(y, b.Sigmoid(y)), perm=[0, 2, 3, 1])


def split_gelu(b, x):
    left, right = b.Split(b.Add(x, VECTORS[0]), axis=-1, num_outputs=2, outputs=2)
    return [b.Mul(left, b.Gelu(right))]


def skip_group_norm(b, x):
    total = b.Add(b.Add(x, normal(2, 12)[:, None, None]), VECTORS[2])
    return [group_norm(b, total), total]


def channels_last_convolution(b, x):
    y = b.Conv(b.Transpose(x, perm=[0, 3, 1, 2]), normal(5, 2, 2, 12).transpose(0, 3, 1, 2))
    return [b.Transpose(y, perm=[0, 2, 3, 1])]


NORM = {"groups": 3, "activation": 1}
# ONNX Runtime has no CPU kernel for these, so their definitions stand in.
DEFINITIONS = [
    ("GroupNorm", VECTORS[:2], NORM, lambda b, x: [group_norm(b, x)]),
    (
        "SkipGroupNorm",
        [*VECTORS[:2], normal(2, 12), VECTORS[2]],
        NORM | {"outputs": 2},
        skip_group_norm,
    ),
    ("BiasAdd", VECTORS[:2], {}, lambda b, x: [b.Sum(x, *VECTORS[:2])]),
    ("BiasSplitGelu", VECTORS[:1], {}, split_gelu),
    (
        "GemmFastGelu",
        [normal(12, 12), VECTORS[0]],
        {},
        lambda b, x: [b.Gelu(b.Add(b.MatMul(x, normal(12, 12)), VECTORS[0]), approximate="tanh")],
    ),
    ("NhwcConv", [normal(5, 2, 2, 12)], {}, channels_last_convolution),
]


@pytest.mark.parametrize(("operator", "weights", "options", "definition"), DEFINITIONS)
def test_operator_against_its_definition(tmp_path, operator, weights, options, definition):
    x = normal(2, 3, 4, 12)
    expected = plain(tmp_path, definition, x=x)
    assert_gives(*one_node(tmp_path, operator, Given(x), *weights, **options), expected)


def test_an_unknown_activation_is_refused_by_name(tmp_path):
    path, _ = one_node(tmp_path, "FusedConv", IMAGE, normal(3, 4, 1, 1), activation="Wobble")
    with pytest.raises(primserve.UnsupportedError, match="Wobble"):
        primserve.load(path)


BYTES = Given(integers(np.uint8, 2, 5, 12), "bs")
SCALE, ZERO = np.float32(0.02), np.uint8(120)


def int8_weights(*shape, seed=0):
    """Within 7 bits, where ONNX Runtime's products cannot saturate on any CPU."""
    return integers(np.int8, *shape, low=-63, high=63, seed=seed)


def column_scales(*shape):
    return np.abs(normal(*shape)) / 200 + 0.001


INT8_CASES = [
    ("DynamicQuantizeMatMul", [X, int8_weights(12, 12), column_scales(12), None, VECTORS[0]], {}),
    ("DynamicQuantizeMatMul", [X, integers(np.uint8, 12, 7), SCALE, ZERO], {}),
    (
        "MatMulIntegerToFloat",
        [
            BYTES,
            int8_weights(12, 12),
            Given(SCALE),
            column_scales(12),
            Given(ZERO),
            None,
            VECTORS[0],
        ],
        {},
    ),
    (
        "MatMulIntegerToFloat",
        [BYTES, int8_weights(12, 7), column_scales(7), Given(SCALE), ZERO],
        {},
    ),
    (
        "QAttention",
        [BYTES, int8_weights(12, 36), normal(36), Given(SCALE), column_scales(36), MASK, ZERO],
        {"num_heads": 3},
    ),
    (
        "QAttention",
        [
            *(BYTES, integers(np.uint8, 12, 36), normal(36), SCALE, SCALE / 9, None, ZERO, ZERO),
            Given(normal(2, 2, 3, 4, 4), "_b_p"),
        ],
        {"num_heads": 3, "unidirectional": 1, "outputs": 2},
    ),
]


@pytest.mark.parametrize(("operator", "inputs", "options"), INT8_CASES)
def test_int8_matmul(tmp_path, operator, inputs, options):
    assert check_node(tmp_path, operator, *inputs, **options).precision == "int8"


def test_quantized_embeddings(tmp_path):
    shapes = (9, 12), (10, 12), (2, 12), (12,), (12,)
    stored = [integers(np.uint8, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    scales, zeros = [SCALE * (i + 1) for i in range(5)], [ZERO + np.uint8(i) for i in range(5)]
    inputs = IDS, SEGMENTS, *stored, MASK, *scales, *zeros
    check_node(tmp_path, "QEmbedLayerNormalization", *inputs, outputs=2)


def assert_within_one(path, feed, expected):
    (found,) = primserve.load(path).run(feed).values()
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert np.abs(found.astype(int) - expected).max() <= 1
    assert np.ptp(expected) > 10


@pytest.mark.parametrize(
    ("operator", "inputs", "options"),
    [
        ("QLinearSoftmax", [BYTES, SCALE, ZERO, np.float32(1 / 256), np.uint8(0)], {"axis": 1}),
        (
            "QLinearWhere",
            [
                Given(X.array > 0, "bs"),
                BYTES,
                SCALE,
                ZERO,
                BYTES,
                SCALE / 2,
                ZERO // 2,
                SCALE,
                ZERO,
            ],
            {},
        ),
    ],
)
@pytest.mark.parametrize("opset", [11, 13])
def test_operator_between_bytes(tmp_path, operator, inputs, options, opset):
    path, feed = one_node(tmp_path, operator, *inputs, **options)
    if operator == "QLinearSoftmax":
        model = onnx.load(path)
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
        onnx.save(model, path)
    assert_within_one(path, feed, *unfused_onnxruntime(path).run(None, feed))


PIXELS = Given(integers(np.uint8, 2, 5, 6, 4), "bhw")
BETWEEN = [PIXELS, SCALE, ZERO, SCALE / 2, ZERO]


@pytest.mark.parametrize(
    ("operator", "inputs", "options"),
    [
        ("NhwcMaxPool", [PIXELS], {"kernel_shape": [2, 3]}),
        ("QLinearAveragePool", BETWEEN, {"kernel_shape": [2, 3], "channels_last": 1}),
        ("QLinearGlobalAveragePool", BETWEEN, {"channels_last": 1}),
        (
            "QLinearConv",
            [*BETWEEN[:3], int8_weights(3, 4, 2, 2), SCALE, np.int8(0), SCALE * 9, ZERO],
            {"channels_last": 1},
        ),
    ],
)
def test_bytes_with_their_channels_last(tmp_path, operator, inputs, options):
    path, feed = one_node(tmp_path, operator, *inputs, **options)
    assert_within_one(path, feed, *unfused_onnxruntime(path).run(None, feed))


def test_quantized_mean(tmp_path):
    inputs = BYTES, SCALE, ZERO, SCALE, ZERO
    path, feed = one_node(tmp_path, "QLinearReduceMean", *inputs, axes=[1], keepdims=0)
    assert_within_one(path, feed, np.rint(BYTES.array.mean(1)).astype(np.uint8))


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantized_lstm(tmp_path, per_channel):
    """It equals an LSTM of the dequantised weights. ONNX Runtime also rounds the activations."""
    x, bias = Given(normal(6, 2, 5), "tb"), normal(2, 32) / 4
    stored = int8_weights(2, 5, 16), int8_weights(2, 4, 16, seed=1)
    scales = column_scales(2, 16) if per_channel else column_scales(2)
    options = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}
    weights = [(each * scales.reshape(2, 1, -1)).transpose(0, 2, 1) for each in stored]
    path, feed = one_node(tmp_path, "LSTM", x, *weights, bias, domain="", **options)
    expected = unfused_onnxruntime(path).run(None, feed)
    parameters = [scales, np.zeros(scales.shape, np.int8)] * 2
    inputs = x, *stored, bias, *[None] * 4, *parameters
    assert_gives(*one_node(tmp_path, "DynamicQuantizeLSTM", *inputs, **options), expected)
    check_node(tmp_path, "DynamicQuantizeLSTM", *inputs, **options, tolerance=0.02)
