"""A damaged node of ONNX Runtime's operators runs, or is refused with one of our errors."""

import contextlib
import os
import random

import numpy as np
import pytest

import primserve
from tests.formats import test_onnx_blocks as blocks
from tests.formats import test_onnx_fused_attention as attention
from tests.formats import test_onnx_fused_layers as layers
from tests.formats.one_node import Given, one_node
from tests.support import normal

ROUNDS = int(os.environ.get("FUZZ_EXAMPLES", "200")) // 20

QKV = [attention.tokens(seed=seed) for seed in range(3)]
MASK, HEADS = attention.masks(7)["flags"], {"num_heads": attention.HEADS}
PAST = Given(normal(3, 4, 2, 16), "b_p")
ANGLES, POSITIONS = attention.angles(8), Given(np.zeros((3, 5), np.int64), "bs")
STANDARD = {"domain": "", "opset": 24}
(CODES, SCALES, ZEROS), SIZES = blocks.stored(9, 64, 4, 16, "packed")
LSTM = [layers.int8_weights(1, 12, 8), layers.int8_weights(1, 2, 8), *[None] * 5]

NODES = [
    *layers.FLOAT_CASES,
    *layers.INT8_CASES,
    *(
        (name, [Given(normal(2, 3, 4, 12)), *rest], how)
        for name, rest, how, _ in layers.DEFINITIONS
    ),
    ("Attention", [QKV[0], normal(64, 48), normal(48), MASK, normal(2, 3, 4, 2, 4)], HEADS),
    ("MultiHeadAttention", [*QKV, normal(192), MASK, None, PAST, PAST], HEADS),
    (
        "GroupQueryAttention",
        attention.group_query(1, [7, 3], 6, np.int64([[6], [2]]), None, normal(4), pairs=8),
        attention.GROUPS | {"do_rotary": 1, "local_window_size": 3, "sliding_window_cache": 1},
    ),
    ("GroupQueryAttention", attention.group_query(2, [7], 5, packed=True), attention.GROUPS),
    ("RotaryEmbedding", [QKV[0], POSITIONS, *ANGLES], HEADS | {"rotary_embedding_dim": 16}),
    ("RotaryEmbedding", [QKV[0], *ANGLES, POSITIONS], HEADS | STANDARD),
    (
        "Attention",
        [*QKV, Given(normal(5, 7)), PAST, PAST],
        {"q_num_heads": 4, "kv_num_heads": 4, "is_causal": 1, "outputs": 4} | STANDARD,
    ),
    ("MatMulNBits", [QKV[0], CODES, SCALES, ZEROS, None, normal(9)], SIZES),
    ("MatMulBnb4", [QKV[0], CODES, SCALES], {"K": 64, "N": 9, "block_size": 16, "quant_type": 1}),
    (
        "GatherBlockQuantized",
        [CODES.reshape(9, -1), blocks.INDICES, SCALES, ZEROS],
        {"block_size": 16, "bits": 4, "gather_axis": 0, "quantize_axis": 1},
    ),
    (
        "DequantizeLinear",
        [CODES.reshape(9, -1), SCALES, CODES[..., 0]],
        {"block_size": 8, "axis": 1} | STANDARD,
    ),
    ("DynamicQuantizeLSTM", [layers.X, *LSTM, *[normal(1), np.int8([0])] * 2], {"hidden_size": 2}),
]


def damaged(array, choose):
    array = np.asarray(array)
    return choose(
        [
            array[None],
            array.ravel(),
            array.ravel()[:1].reshape(()),
            array.T,
            np.atleast_1d(array)[:0],
            np.atleast_1d(array)[..., :0],
            np.atleast_1d(array)[..., 1:],
            np.atleast_1d(array)[:1],
            array.astype(choose([np.int64, np.uint8, np.float32, np.float64, np.bool_])),
        ]
    )


@pytest.mark.parametrize(("operator", "inputs", "options"), NODES)
def test_damage(tmp_path, operator, inputs, options):
    for seed in range(ROUNDS):
        choose, given, attributes = random.Random(seed).choice, list(inputs), dict(options)
        numbers = [
            n for n, v in options.items() if type(v) is int and n not in ("outputs", "opset")
        ]
        target = choose([*range(len(given)), *numbers])
        if target in numbers:
            attributes[target] = choose([0, -1, -5, 1, 3, 2**31, 2**63 - 1])
        elif given[target] is None or choose(range(6)) == 0:
            given[target] = choose([None, None, normal(3)])
        else:
            array = damaged(getattr(given[target], "array", given[target]), choose)
            given[target] = choose([array, Given(array), Given(array, "wxyz"[: array.ndim])])
        path, feed = one_node(tmp_path, operator, *given, **attributes)
        with contextlib.suppress(primserve.Error):
            try:
                primserve.load(path).run(feed)
            except Exception as error:
                error.add_note(f"seed {seed} damaged {target}")
                raise
