"""The encoder of `architectures`, in the forms that optimisers and quantisers write."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.architectures import HEADS, POSITIONS, VOCABULARY, WIDTH, transformer
from tests.support import OnnxBuilder, normal

MICROSOFT = {"domain": "com.microsoft"}
FUSED_STYLES = ("Attention", "MultiHeadAttention", "standard")


def _attention(b, x, mask, style):
    bias = b.weight(3 * WIDTH)
    if style == "Attention":
        return b.Attention(x, b.weight(WIDTH, 3 * WIDTH), bias, mask, num_heads=HEADS, **MICROSOFT)
    qkv = [b.MatMul(x, normal(WIDTH, WIDTH, seed=len(b.nodes)) / 7) for _ in range(3)]
    if style == "MultiHeadAttention":
        return b.MultiHeadAttention(*qkv, bias, mask, num_heads=HEADS, **MICROSOFT)
    rows = b.Expand(b.Unsqueeze(mask, [1, 2]), b.Concat(b.Shape(mask, start=1), [1], axis=0))
    return b.Attention(
        *qkv, b.Cast(rows, to=TensorProto.BOOL), q_num_heads=HEADS, kv_num_heads=HEADS
    )


def fused_transformer(folder, style="Attention", classify=False):
    b = OnnxBuilder(23 if style == "standard" else 17)
    ids, mask = (
        b.Cast(b.input(name, "batch", "sequence", dtype=np.int64), to=TensorProto.INT32)
        for name in ("ids", "mask")
    )

    def affine():
        return 1 + b.weight(WIDTH) / 4, b.weight(WIDTH)

    def add_and_norm(y, inputs, skip):
        y = b.MatMul(y, b.weight(inputs, WIDTH))
        return b.SkipLayerNormalization(y, skip, *affine(), b.weight(WIDTH), **MICROSOFT)

    tables = normal(VOCABULARY, WIDTH), normal(POSITIONS, WIDTH)
    x, _ = b.EmbedLayerNormalization(ids, "", *tables, "", *affine(), outputs=2, **MICROSOFT)
    for _ in range(2):
        x = add_and_norm(_attention(b, x, mask, style), WIDTH, x)
        hidden = b.MatMul(x, b.weight(WIDTH, 2 * WIDTH))
        x = add_and_norm(b.BiasGelu(hidden, b.weight(2 * WIDTH), **MICROSOFT), 2 * WIDTH, x)
    return b.save(folder, b.Gather(x, 0, axis=1) if classify else x)


def block_transformer(folder, accuracy_level=0):
    """The plain classifier, with random weights of 4 bits in its MatMuls."""
    model = onnx.load(transformer(folder, classify=True))
    shapes = {each.name: each.dims for each in model.graph.initializer}
    random = np.random.default_rng(0)
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in shapes:
            k, n = shapes[node.input[1]]
            codes = random.integers(0, 256, (n, k // 16, 8), np.uint8)
            scales = random.random((n, k // 16), np.float32) / 20
            names = [f"{node.input[1]}.{part}" for part in ("codes", "scales")]
            model.graph.initializer.extend(map(numpy_helper.from_array, (codes, scales), names))
            sizes = {"K": k, "N": n, "block_size": 16, "accuracy_level": accuracy_level}
            inputs = [node.input[0], *names]
            node.CopyFrom(
                helper.make_node("MatMulNBits", inputs, node.output, **sizes, **MICROSOFT)
            )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, folder / "blocks.onnx")
    return folder / "blocks.onnx"
