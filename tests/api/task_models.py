"""Small random checkpoints for the task routes, and their answers by way of the tensor route."""

import io

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from tests import harness
from tests.checkpoints import write_checkpoint

# The routes that need a model with a task.
TASK_PATHS = {"/v1/embeddings", "/v1/rerank", "/v2/rerank", "/models/{name}/classify"}
TASK_PATHS |= {"/info", "/embed", "/rerank", "/predict", "/tokenize"}

WIDTH, MOST_TOKENS = 32, 24
MOODS = ["sad", "<b>calm</b>", "glad"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
ANIMALS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu"]

TEXTS = ["the cat", "a dog and 2 cats", "b", "café 猫 \U0001f408 a"]
LONG = "a b c " * 20
# What is left of it within the limit, beside two special tokens.
CUT = " ".join(LONG.split()[: MOST_TOKENS - 2])


def write_models(folder):
    write_checkpoint(
        folder / "embedder",
        hidden_size=WIDTH,
        normalize=False,
        max_seq_length=MOST_TOKENS,
        prompts={"query": "q é "},
    )
    write_checkpoint(folder / "reranker", "BertForSequenceClassification", labels=["LABEL_0"])
    write_checkpoint(folder / "sentiment", "BertForSequenceClassification", labels=MOODS)
    write_checkpoint(folder / "entities", "BertForTokenClassification", labels=TAGS)
    write_checkpoint(folder / "pictures", "ResNetForImageClassification", labels=ANIMALS)
    harness.save(folder / "double", harness.times(2))
    return folder


class Oracle:
    """Tokenises by itself, and runs one text at a time as tensors."""

    def __init__(self, server, folder):
        self._server, self._folder = server, folder

    def encode(self, model, *texts):
        tokenizer = Tokenizer.from_file(str(self._folder / model / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer.encode(*texts)

    def run(self, model, output, *texts):
        tokens = self.encode(model, *texts)
        reply = self._server.infer(
            model, input_ids=tokens.ids, token_type_ids=tokens.type_ids, lengths=[len(tokens)]
        )
        return np.float64(reply.raise_for_status().json()["outputs"][output][0])

    def vectors(self, texts):
        return np.array([self.run("embedder", "sentence_embedding", text) for text in texts])

    def logits(self, query, documents):
        return np.array([self.run("reranker", "logits", query, each)[0] for each in documents])

    def relevance(self, query, documents):
        return 1 / (1 + np.exp(-self.logits(query, documents)))

    def moods(self, *texts):
        weights = np.exp(self.run("sentiment", "logits", *texts))
        return dict(zip(MOODS, weights / weights.sum(), strict=True))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def picture(seed=0, kind="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    Image.fromarray(pixels).resize((50, 40)).save(file := io.BytesIO(), kind)
    return file.getvalue()
