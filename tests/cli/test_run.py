"""`primserve run` on texts and images."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import primserve
from primserve.cli import app
from tests.checkpoints import write_checkpoint
from tests.tasks.support import noise, words


def run(*arguments):
    result = CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout and json.loads(result.stdout)


@pytest.fixture
def embedder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_checkpoint(tmp_path / "cat")


def test_texts_come_from_arguments_and_from_files(embedder, tmp_path):
    texts = ["cat", "é dog", "hello\u2028world", words(900), "see a.json"]
    expected = primserve.load(embedder).embed(texts, truncate=True, dimensions=4)
    (tmp_path / "Texts.TXT").write_bytes(f"\ufeff{texts[1]}\r\n{texts[2]}\r\n\r\n".encode())
    arguments = [embedder, texts[0], "Texts.TXT", *texts[3:], "--truncate", "--dimensions", 4]
    assert np.array_equal(np.float32(run(*arguments)["embeddings"]), expected)
    run(*arguments, "-o", "out.npz")
    with np.load("out.npz") as saved:
        assert np.array_equal(saved["embeddings"], expected)


def test_a_file_of_tensors_is_still_read(embedder, tmp_path):
    inputs = {"input_ids": [2, 5, 3], "token_type_ids": [0, 0, 0], "lengths": [3]}
    (tmp_path / "request").write_text(json.dumps({"inputs": inputs}))
    assert (
        run(embedder, "request")["outputs"]["sentence_embedding"]
        == run(embedder, "a")["embeddings"]
    )


def test_reranking_and_images(tmp_path):
    reranker = write_checkpoint(tmp_path / "r", "BertForSequenceClassification", labels=["x"])
    scores = run(reranker, "a dog", "the cat", "--query", "cat")["scores"]
    assert np.array_equal(
        np.float32(scores), primserve.load(reranker).rerank("cat", ["a dog", "the cat"])
    )
    images = write_checkpoint(tmp_path / "i", "ViTForImageClassification")
    noise(20, 30).save(photo := tmp_path / "photo.jpg")
    assert run(images, photo, "--top-k", 1)["results"] == primserve.load(images).classify(
        [photo], top_k=1
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["txets.txt"], "No such file"),
        (["reqest.json"], "No such file"),
        (["gap.txt"], "line 2 is empty"),
        (["wide.txt"], "not UTF-8"),
        (["a", "--query", "b"], "--query does not apply: the model does embedding"),
        ([words(99)], "101 tokens"),
    ],
)
def test_a_mistake_is_named(embedder, tmp_path, arguments, message):
    (tmp_path / "gap.txt").write_text("a\n\nb\n")
    (tmp_path / "wide.txt").write_text("a\nb\n", encoding="utf-16")
    with pytest.raises((primserve.Error, OSError), match=message):
        run(embedder, *arguments)
