"""Writes tiny decoders with random weights, as checkpoints and as GGUF files."""

import json
from functools import cache

import gguf
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.checkpoints import RandomWeights, write_json

CONTEXT = 512
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_CORPUS = (
    "system user assistant: the cat sat on the mat, and then the dog said hello to the world. "
    '{"name": "weather", "arguments": {"city": "nothing in this there that other thing isn\'t"}}'
)


@cache
def _tokenizer_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=CONFIG["vocab_size"],
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return tokenizer.to_str()


def write_tokenizer(folder, template=CHATML):
    """Byte-level BPE of 320 tokens, of which the first are SPECIAL_TOKENS."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    settings |= {"bos_token": "<|im_start|>", "pad_token": "<|endoftext|>"}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")


def _weights(family, config, seed):
    weights, width, inner = RandomWeights(seed), config["hidden_size"], config["intermediate_size"]
    size = config["head_dim"]
    queries, keys = (size * config[f"num_{each}_heads"] for each in ("attention", "key_value"))

    def norm(name, count=width):
        weights.add(f"{name}.weight", count, scale=0.1, mean=1)

    weights.add("model.embed_tokens.weight", config["vocab_size"], width, scale=2 * width**-0.5)
    for index in range(config["num_hidden_layers"]):
        layer, bias = f"model.layers.{index}", config.get("attention_bias", False)
        for name, count in {"q": queries, "k": keys, "v": keys}.items():
            has_bias = bias or family == "Qwen2"
            weights.linear(f"{layer}.self_attn.{name}_proj", count, width, bias=has_bias)
            if family == "Qwen3" and name != "v":
                norm(f"{layer}.self_attn.{name}_norm", size)
        weights.linear(f"{layer}.self_attn.o_proj", width, queries, bias=bias)
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        for name, shape in shapes.items():
            weights.linear(f"{layer}.mlp.{name}_proj", *shape, bias=config.get("mlp_bias", False))
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        weights.add("lm_head.weight", config["vocab_size"], width, scale=2 * width**-0.5)
    return weights


def write_decoder(folder, family="Llama", *, seed=0, template=CHATML, **settings):
    """A checkpoint of Llama, Mistral, Qwen2 or Qwen3. `settings` go into its config.json."""
    config = CONFIG | {"model_type": family.lower(), "architectures": [f"{family}ForCausalLM"]}
    config |= settings
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    _weights(family, config, seed).save(folder)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": config["eos_token_id"]})
    write_tokenizer(folder, template)
    return folder


def _gguf_metadata(folder, config, arch):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    tokens = sorted(tokenizer["vocab"], key=tokenizer["vocab"].get)
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    return {
        f"{arch}.block_count": config["num_hidden_layers"],
        f"{arch}.context_length": config["max_position_embeddings"],
        f"{arch}.embedding_length": config["hidden_size"],
        f"{arch}.feed_forward_length": config["intermediate_size"],
        f"{arch}.attention.head_count": config["num_attention_heads"],
        f"{arch}.attention.head_count_kv": config["num_key_value_heads"],
        f"{arch}.attention.key_length": config["head_dim"],
        f"{arch}.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        f"{arch}.rope.dimension_count": config["head_dim"],
        f"{arch}.rope.freq_base": config["rope_theta"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if each in SPECIAL_TOKENS else 1 for each in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": template,
    }


def write_gguf(path, folder, kind="F32", metadata=None, tensors=None, **options):
    """Converts a checkpoint of `write_decoder`. None in `metadata` or `tensors` leaves one out."""
    config = json.loads((folder / "config.json").read_bytes())
    arch = config["model_type"].replace("mistral", "llama")
    writer = gguf.GGUFWriter(path, arch, **options)
    for key, value in (_gguf_metadata(folder, config, arch) | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], config["num_hidden_layers"])
    arrays = {}
    for name, array in safetensors.numpy.load_file(folder / "model.safetensors").items():
        is_paired = arch == "llama" and ("q_proj" in name or "k_proj" in name)
        halves = np.arange(len(array))
        if is_paired:
            halves = halves.reshape(-1, 2, config["head_dim"] // 2).swapaxes(1, 2).ravel()
        arrays[names.get_name(name, (".weight", ".bias"))] = array[halves]
    for name, array in (arrays | (tensors or {})).items():
        if array is not None:
            stored = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def logits_of(model, ids, chunk=None):
    """The logits after every token, from steps of `chunk` tokens on a cache of its own."""
    (cache,) = (each for each in model.inputs if each.name == "kv_cache")
    pages = -(-len(ids) // cache.shape[4])
    store = np.zeros((pages, *cache.shape[1:]), {"f32": np.float32, "f16": np.float16}[cache.dtype])
    rows = []
    for start in range(0, len(ids), chunk or len(ids)):
        new = np.int32(ids[start : start + (chunk or len(ids))])
        inputs = {
            "input_ids": new,
            "lengths": np.int32([len(new)]),
            "past_lengths": np.int32([start]),
            "page_tables": np.arange(pages, dtype=np.int32)[None, ::-1].copy(),
            "logit_rows": np.arange(len(new), dtype=np.int32),
            "kv_cache": store,
        }
        rows.append(model.run(inputs)["logits"])
    return np.vstack(rows)
