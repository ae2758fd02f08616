"""GGUF files, written by the gguf package, against the checkpoints that they were made from."""

import json
import re
import struct

import gguf
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer

import primserve
from primserve import formats
from primserve.formats.checkpoint import save_model
from primserve.formats.folders import read_document
from primserve.serving.layout import find_models
from tests.checkpoints import write_json, write_modules
from tests.decoders import CHATML, logits_of, write_decoder, write_gguf
from tests.support import assert_close

IDS = np.random.default_rng(0).integers(0, 320, 40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("llama"), attention_bias=True)


def document(path, name):
    return json.loads(read_document(path, name))


def tokenizer_of(path):
    return Tokenizer.from_str(read_document(path, "tokenizer.json").decode())


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q5_0", "Q4_0"])
def test_each_type_gives_the_logits_of_its_dequantised_weights(tmp_path, folder, kind):
    stored = gguf.GGMLQuantizationType[kind]
    weights = {
        name: gguf.dequantize(gguf.quantize(each, stored), stored) if each.ndim == 2 else each
        for name, each in safetensors.numpy.load_file(folder / "model.safetensors").items()
    }
    rounded = write_decoder(tmp_path / "rounded", attention_bias=True)
    safetensors.numpy.save_file(weights, rounded / "model.safetensors")
    found = logits_of(primserve.load(write_gguf(tmp_path / "a.gguf", folder, kind)), IDS)
    expected = logits_of(primserve.load(rounded), IDS)
    # Blocks multiply activations that are rounded to 8 bits, which is 0.5% for each matmul.
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert error < (0.03 if kind.startswith("Q") else 1e-5)


@pytest.mark.parametrize("kind", ["BF16", "Q4_0"])
def test_an_imported_file_is_the_same_model(tmp_path, folder, kind):
    path = write_gguf(tmp_path / "a.gguf", folder, kind)
    saved = save_model(formats.read(path), path, tmp_path / "saved", force=False)
    before, after = primserve.load(path), primserve.load(saved)
    assert (logits_of(after, IDS) == logits_of(before, IDS)).all()
    assert after.task == before.task is not None
    assert saved.with_name("weights.safetensors").stat().st_size < path.stat().st_size


def test_a_split_model_loads_from_its_first_part(tmp_path, folder):
    whole = primserve.load(write_gguf(tmp_path / "whole.gguf", folder))
    (parts := tmp_path / "parts").mkdir()
    write_gguf(parts / "big.gguf", folder, split_max_tensors=12)
    first, second, _ = sorted(parts.iterdir())
    assert (logits_of(primserve.load(parts), IDS) == logits_of(whole, IDS)).all()
    assert {name: each.file for name, each in find_models([parts]).items()} == {"big": first}
    with pytest.raises(primserve.ModelError, match="load the first part"):
        primserve.load(second)
    second.unlink()
    with pytest.raises(primserve.ModelError, match=f"{second.name}' is missing"):
        primserve.load(first)


def test_a_folder_with_a_configuration_and_no_checkpoint_holds_its_gguf_file(tmp_path, folder):
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    assert formats.find_model_file(tmp_path) != (path := write_gguf(tmp_path / "a.GGUF", folder))
    assert formats.find_model_file(tmp_path) == path


def test_the_documents_say_what_the_checkpoint_did(tmp_path, folder):
    metadata = {"general.sampling.temp": 0.5, "tokenizer.ggml.add_bos_token": True}
    path = write_gguf(tmp_path / "a.gguf", folder, metadata=metadata)
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = "The cat's  1234 things<|im_end|>\n\n naïve 🙂 \t"
    assert tokenizer_of(path).encode(text).ids == [1, *original.encode(text).ids]
    assert tokenizer_of(path).decode(original.encode(text).ids, False) == text
    assert document(path, "tokenizer_config.json")["chat_template"] == CHATML
    generation = document(path, "generation_config.json")
    assert (generation["eos_token_id"], generation["temperature"]) == ([0, 2], 0.5)


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes(tmp_path, folder):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "bc": -1, "ab": -2, "▁a": -3, "▁ab": -4}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *pieces]
    keys = {"model": "llama", "tokens": tokens, "merges": None, "unknown_token_id": 0}
    keys["token_type"] = [2, 3, 3, *[6] * 256, *[1] * len(pieces)]
    keys["scores"] = [0.0] * 259 + [float(each) for each in pieces.values()]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = tokenizer_of(write_gguf(tmp_path / "a.gguf", folder, metadata=metadata))
    encoding = tokenizer.encode("abc abé")
    assert encoding.tokens == ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoding.ids) == "abc abé"


def test_a_file_with_a_pooling_embeds(tmp_path, folder):
    path = write_gguf(tmp_path / "a.gguf", folder, metadata={"llama.pooling_type": 3})
    bare = write_decoder(tmp_path / "bare", attention_bias=True)
    write_modules(bare, ("Pooling", {"pooling_mode": "lasttoken"}))
    texts = ["hello", "the cat sat"]
    assert_close(
        primserve.load(path).embed(texts), primserve.load(bare).embed(texts, normalize=True)
    )


ONES = np.ones(64, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"general.architecture": "gemma3"}}, "architecture 'gemma3' is not"),
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_count = 8"),
        ({"metadata": {"llama.rope.scaling.attn_factor": 1.2}}, "attn_factor"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "whole head"),
        ({"metadata": {"llama.attention.causal": False}}, "is_causal"),
        ({"metadata": {"llama.pooling_type": 4}}, "pooling_type = 4"),
        ({"metadata": {"llama.block_count": None}}, "llama.block_count is missing"),
        ({"metadata": {"llama.block_count": 1}}, "no place for 'model.layers.1."),
        ({"metadata": {"tokenizer.ggml.pre": "default"}}, "pre-tokenizer 'default'"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "tokenizer model 'rwkv'"),
        ({"tensors": {"blk.0.attn_q_norm.weight": ONES}}, "no place for"),
        ({"tensors": {"blk.0.ssm_a.weight": ONES}}, "'blk.0.ssm_a.weight' is of a layer"),
        ({"tensors": {"output_norm.weight": None}}, "no tensor 'model.norm.weight'"),
        ({"kind": "MXFP4"}, "type MXFP4 is not supported"),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, folder, changes, message):
    with pytest.raises(primserve.ModelError, match=re.escape(message)):
        primserve.load(write_gguf(tmp_path / "a.gguf", folder, **changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "is cut off"),
        (lambda data: data[:500], "cut off within its header"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda _: b"<!doctype html>", "not a GGUF file"),
        (lambda data: b"GGUF" + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**40) + data[16:], "at most 65536 tensors"),
    ],
)
def test_a_broken_file_says_what_is_wrong(tmp_path, folder, damage, message):
    path = write_gguf(tmp_path / "a.gguf", folder)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(primserve.ModelError, match=message):
        primserve.load(path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_scaling": {"type": "longrope", "factor": 2.0}}, "rope_type 'longrope'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"model_type": "mixtral"}, "mixtral"),
    ],
)
def test_a_checkpoint_is_refused_by_name_too(tmp_path, settings, message):
    with pytest.raises(primserve.UnsupportedError, match=message):
        primserve.load(write_decoder(tmp_path, **settings))
