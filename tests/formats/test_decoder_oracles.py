"""Small random decoders of every family, against transformers and sentence-transformers."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import SentenceTransformer

import primserve
from tests.checkpoints import edit_json, write_modules
from tests.decoders import logits_of, write_decoder, write_gguf
from tests.support import assert_close

IDS = np.random.default_rng(0).integers(0, 320, 150)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
WINDOWS = {"use_sliding_window": True, "sliding_window": 40}
CASES = {
    "llama": ("Llama", {}),
    "tied": ("Llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama3": ("Llama", {"rope_scaling": LLAMA3, "rope_theta": 500000.0, "head_dim": 32}),
    "linear": ("Llama", {"rope_scaling": {"type": "linear", "factor": 2.5}}),
    "dynamic": ("Llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "new spelling": ("Llama", {"rope_parameters": LLAMA3 | {"rope_theta": 300.0}}),
    "mistral": ("Mistral", {"sliding_window": 33, "num_key_value_heads": 1}),
    "no window": ("Mistral", {"sliding_window": None}),
    "qwen2": ("Qwen2", {"sliding_window": 7, "max_window_layers": 0}),
    "upper windows": ("Qwen2", WINDOWS | {"max_window_layers": 1}),
    "yarn": ("Qwen2", {"rope_scaling": YARN}),
    "tuned yarn": (
        "Qwen3",
        {"rope_scaling": YARN | {"beta_fast": 8, "truncate": False, "attention_factor": 1.3}},
    ),
    "qwen3": ("Qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "layer types": ("Qwen3", WINDOWS | {"layer_types": ["sliding_attention", "full_attention"]}),
}


def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def expected_logits(folder):
    with torch.no_grad():
        return oracle(folder)(torch.tensor(IDS)[None]).logits[0].numpy()


@pytest.mark.parametrize(("family", "settings"), CASES.values(), ids=CASES)
def test_logits_are_those_of_transformers(tmp_path, family, settings):
    model = primserve.load(write_decoder(tmp_path, family, **settings))
    assert_close(logits_of(model, IDS, chunk=47), expected_logits(tmp_path), 1e-4)


@pytest.mark.parametrize("case", ["llama3", "mistral", "upper windows", "qwen3"])
def test_greedy_text_is_that_of_transformers(tmp_path, case):
    folder = write_decoder(tmp_path, CASES[case][0], **CASES[case][1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "the cat sat on the mat"}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = oracle(folder).generate(**prompt, max_new_tokens=60, do_sample=False)[0]
    expected = tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert primserve.load(folder).generate(messages, max_tokens=60, temperature=0).text == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_are_widened_exactly(tmp_path, dtype):
    file = write_decoder(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    wide = primserve.load(tmp_path).memory["weights"]
    weights = {name: each.to(dtype) for name, each in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    model = primserve.load(tmp_path)
    assert_close(logits_of(model, IDS), expected_logits(tmp_path), 1e-4)
    assert dtype != torch.bfloat16 or model.memory["weights"] < 0.55 * wide


def test_a_stored_head_that_differs_wins_over_tying(tmp_path):
    edit_json(write_decoder(tmp_path) / "config.json", tie_word_embeddings=True)
    assert_close(logits_of(primserve.load(tmp_path), IDS), expected_logits(tmp_path), 1e-4)


@pytest.mark.parametrize("case", ["llama", "tied", "qwen2", "qwen3", "linear", "yarn", "llama3"])
def test_a_gguf_file_gives_the_logits_of_its_checkpoint(tmp_path, case):
    family, settings = CASES[case]
    folder, arch = write_decoder(tmp_path / "hf", family, **settings), family.lower()
    metadata, tensors = {}, {}
    if case == "llama3":
        plain = 500000 ** -(np.arange(16) / 16)
        scaled = oracle(folder).model.rotary_emb.inv_freq.numpy()
        tensors = {"rope_freqs.weight": np.float32(plain / scaled)}
    elif scaling := settings.get("rope_scaling"):
        metadata = {f"{arch}.rope.scaling.{key}": scaling[key] for key in ("type", "factor")}
        metadata[f"{arch}.rope.scaling.original_context_length"] = 128
    model = primserve.load(write_gguf(tmp_path / "a.gguf", folder, "F32", metadata, tensors))
    assert_close(logits_of(model, IDS), expected_logits(folder), 1e-4)


@pytest.mark.parametrize("case", ["mistral", "qwen3"])
def test_last_token_embeddings_are_those_of_sentence_transformers(tmp_path, case):
    folder = write_decoder(tmp_path, CASES[case][0], **CASES[case][1])
    pooling = {"pooling_mode": "lasttoken", "embedding_dimension": 64}
    write_modules(folder, ("Pooling", pooling), ("Normalize", None))
    texts = ["hello", "the cat sat on the mat, " * 12, "naïve 🙂"]
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    assert_close(primserve.load(folder).embed(texts), expected, 2e-5)


@pytest.mark.parametrize("case", ["tied", "mistral", "qwen3"])
def test_a_model_that_generates_embeds_by_its_last_token(tmp_path, case):
    folder = write_decoder(tmp_path, CASES[case][0], **CASES[case][1])
    # The escape is the one that keeps a chat's text apart from control tokens.
    texts = ["hello", "the cat sat on the mat, " * 12, "naïve 🙂", "a\N{SYMBOL FOR ESCAPE}0b"] * 9
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    bare = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        states = [bare(tokenizer(text, return_tensors="pt").input_ids)[0] for text in texts]
    model = primserve.load(folder)
    found = model.embed(texts)
    assert_close(found, np.stack([each[0, -1] for each in states]), 2e-5)
    for text, vector in zip(texts[:4], found, strict=False):
        np.testing.assert_array_equal(model.embed(text), vector)
