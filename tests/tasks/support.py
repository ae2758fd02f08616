"""What the tests of tasks share: texts, images, and an exported model."""

import io

import numpy as np
from onnx import TensorProto
from PIL import Image
from tokenizers import Tokenizer

from tests.checkpoints import VOCABULARY, WIDTH, WORDS, packed, write_json, write_tokenizer
from tests.support import OnnxBuilder, normal


def words(count, seed=0):
    """A text of that many tokens, without the two special ones."""
    return " ".join(np.random.default_rng([seed, count]).choice(WORDS, count))


def encoded(folder, *texts, limit=None, **options):
    """As the library itself joins and cuts a text or a pair."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if limit:
        tokenizer.enable_truncation(limit, **options)
    return tokenizer.encode(*texts)


def run_alone(model, encoding, **more):
    """The outputs of a packed model, by way of its tensors."""
    types = np.int32(encoding.type_ids)
    return model.run(packed(model, [encoding.ids], token_type_ids=types, **more))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def noise(width, height, seed=0):
    random = np.random.default_rng([seed, width, height])
    return Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def write_export(
    folder, shape=("batch", "tokens"), masked=True, scales_by_batch=False, pooled_for=None
):
    """An encoder of no known family, in which a token's state depends on all that it can see."""
    b = OnnxBuilder()
    ids = b.input("input_ids", *shape, dtype=np.int64)
    x = seen = b.Gather(normal(len(VOCABULARY), WIDTH), ids)
    if masked:
        mask = b.Cast(b.input("attention_mask", *shape, dtype=np.int64), to=TensorProto.FLOAT)
        seen = b.Mul(x, b.Unsqueeze(mask, [2]))
    x = b.Tanh(b.Add(x, b.MatMul(b.ReduceSum(seen, [1]), b.weight(WIDTH, WIDTH) / 8)))
    if scales_by_batch:  # as dynamic quantisation does
        x = b.Div(x, b.ReduceMax(x))
    if pooled_for:  # a further input of a graph that does its own pooling
        x = b.Mul(b.ReduceMean(x, axes=[1], keepdims=0), b.input(pooled_for, 1))
    b.Identity(x)
    b.nodes[-1].output[0] = output = "sentence_embedding" if pooled_for else "last_hidden_state"
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder)
    write_json(folder / "config.json", {"model_type": "novel", "pad_token_id": 0})
    return b.save(folder, output)
