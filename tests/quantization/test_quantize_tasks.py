"""`quantize` on models of texts and images."""

import numpy as np
import pytest
from PIL import Image

import primserve
from primserve.quantization.samples import prepared_texts
from tests.checkpoints import write_checkpoint
from tests.support import primserve_command

TEXTS = ["the cat sat on the mat", "hello", "a dog is 42 things, or none!", "a"]


def test_embeddings_are_judged_on_texts_and_keep_their_task_and_their_bits(tmp_path):
    folder = write_checkpoint(tmp_path / "f32", max_seq_length=40, prompts={"query": "query: "})
    printed = primserve_command("quantize", folder, "-o", tmp_path / "int8")
    assert "Error on built-in texts" in printed
    assert "Cosine to f32: 0.99" in printed
    before, after = primserve.load(folder), primserve.load(tmp_path / "int8", 3)
    assert (after.precision, after.task) == ("int8", before.task)
    together = after.embed(TEXTS * 9)
    assert np.vecdot(together[:4], before.embed(TEXTS)).min() > 0.99
    np.testing.assert_array_equal(together, [after.embed(each) for each in TEXTS] * 9)


@pytest.mark.parametrize(
    ("lines", "lengths"), [(["a\tcat dog", "the\tmat"], [6, 5]), (["a", "cat dog"], [6, 6])]
)
def test_a_reranker_is_calibrated_on_pairs(tmp_path, lines, lengths):
    folder = write_checkpoint(tmp_path / "f32", "BertForSequenceClassification", labels=["score"])
    before = primserve.load(folder)
    assert sorted(prepared_texts(before, lines)[0]["lengths"]) == sorted(lengths)
    (tmp_path / "texts.txt").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    options = "-o", tmp_path / "int8", "--calibration", tmp_path / "texts.txt"
    assert "Error on the samples" in primserve_command("quantize", folder, *options)
    found, expected = (m.rerank("a", ["cat dog"]) for m in (primserve.load(options[1]), before))
    np.testing.assert_allclose(found, expected, atol=0.05)


def test_an_image_model_is_calibrated_on_a_folder_of_images(tmp_path):
    folder, images = write_checkpoint(tmp_path / "f32", "ResNetModel"), tmp_path / "images"
    images.mkdir()
    for seed, name in enumerate(["a.png", "b.JPG"]):
        pixels = np.random.default_rng(seed).integers(256, size=(40, 50, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(images / name)
    command = "quantize", folder, "-o", tmp_path / "int8", "--calibration", images
    primserve_command(*command)
    found, expected = (primserve.load(m).embed([images / "a.png"]) for m in (command[3], folder))
    assert 0 < np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    (images / "c.png").write_bytes(b"not an image")
    assert "c.png" in primserve_command(*command, "--force", status=1)
