"""`quantize --bits`, against the gguf package's blocks and the definition of perplexity."""

import re

import gguf
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

import primserve
from tests.checkpoints import write_checkpoint, write_modules
from tests.decoders import logits_of, write_decoder
from tests.support import primserve_command

TEXT = "the cat sat on the mat,\nand then the dog said hello to the naïve world. " * 3


def perplexity_of(folder):
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    logits = np.float64(logits_of(primserve.load(folder), ids[:-1]))
    chosen = logits[np.arange(len(logits)), ids[1:]]
    return np.exp(np.mean(np.log(np.exp(logits).sum(1)) - chosen))


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_go_to_their_nearest_step_and_perplexity_is_reported(tmp_path, bits):
    folder, output = write_decoder(tmp_path / "f32", tie_word_embeddings=True), tmp_path / "q"
    (text := tmp_path / "text.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    printed = primserve_command(
        "quantize", folder, "-o", output, f"--bits={bits}", "--samples", text
    )
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert (before, after) == pytest.approx((perplexity_of(folder), perplexity_of(output)), 1e-4)

    originals = safetensors.numpy.load_file(folder / "model.safetensors")
    stored = safetensors.numpy.load_file(output / "weights.safetensors").values()
    blocks = [each for each in stored if each.dtype == np.uint8]
    matrices = {name: each for name, each in originals.items() if each.ndim == 2}
    assert len(blocks) == len(matrices)
    for name, matrix in matrices.items():
        kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else f"Q{bits}_0"]
        peer = gguf.quantize(matrix, kind)
        errors = [
            np.linalg.norm(gguf.dequantize(each, kind) - matrix)
            for each in (peer, *blocks)
            if each.shape == peer.shape
        ]
        assert min(errors[1:]) <= errors[0] * 1.001
    assert primserve.load(output).generate("the cat", max_tokens=3, ignore_eos=True).text


def test_a_decoder_that_embeds_is_judged_by_its_cosines(tmp_path):
    folder = write_decoder(tmp_path / "f32", "Qwen3")
    write_modules(folder, ("Pooling", {"pooling_mode": "lasttoken"}))
    printed = primserve_command("quantize", folder, "-o", tmp_path / "q", "--bits=8")
    assert "Cosine to f32: 0.99" in printed


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (write_checkpoint, ["--bits=4"], "from a decoder's checkpoint"),
        (write_decoder, ["--samples", "empty.txt"], "too few tokens"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, monkeypatch, write, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    assert message in primserve_command(
        "quantize", write(tmp_path / "f"), "-o", "q", *options, status=1
    )
    assert not (tmp_path / "q").exists()
