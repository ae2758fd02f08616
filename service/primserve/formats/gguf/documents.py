"""A GGUF file's metadata, as the JSON files that a checkpoint's folder would hold."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.folders import CONFIG_FILE
from primserve.formats.gguf.header import StoredList, read_header
from primserve.formats.gguf.tokenizer import Json, Vocabulary
from primserve.formats.network_schema import validate
from primserve.ledger import Charge

# Mistral's files say "llama".
_ARCHITECTURES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}

_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "rope.freq_base": "rope_theta",
}
_REQUIRED = ("block_count", "context_length", "attention.head_count")
_ROPE_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# The tensors' shapes tell the first five, and the others are read below or change no result.
_OTHER_KEYS = (
    *("vocab_size", "embedding_length", "feed_forward_length"),
    *("attention.key_length", "attention.value_length"),
    *("rope.dimension_count", "attention.sliding_window", "pooling_type"),
    *("rope.scaling.finetuned", "tensor_data_layout"),
)
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
_POOLING_FOLDER = "1_Pooling"

_TOKENIZER = "tokenizer.json"
_FROM_VOCABULARY = (_TOKENIZER, "tokenizer_config.json", "generation_config.json")
# The long lists that no other file needs.
_TOKENIZER_LISTS = ("merges", "scores")

# An item of a list becomes a Python object, and for the tokenizer a key of a table and JSON too.
_LISTED_PER_BYTE, _TOKENIZER_PER_BYTE = 6, 24


def _under(path: Path, prefix: str) -> Json:
    items = read_header(path).metadata.items()
    return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}


def _renamed(found: Json, names: dict[str, str]) -> Json:
    return {names[key]: value for key, value in found.items() if key in names}


def _architecture(path: Path) -> tuple[str, Json]:
    """Its name, and the settings under that name."""
    if (name := read_header(path).metadata.get("general.architecture")) not in _ARCHITECTURES:
        raise UnsupportedError(
            f"the architecture {name!r:.200} is not supported; {', '.join(_ARCHITECTURES)} are"
        )
    settings = _under(path, f"{name}.")
    for key, value in settings.items():
        if value and key not in (*_CONFIG_KEYS, *_ROPE_KEYS, *_OTHER_KEYS):
            raise UnsupportedError(
                f"the setting {name}.{key:.200} = {value!r:.200} is not supported"
            )
    for key in _REQUIRED:
        if key not in settings:
            raise ModelError(f"the setting {name}.{key} is missing")
    return name, settings


def config(path: Path) -> Json:
    name, settings = _architecture(path)
    found = _renamed(settings, _CONFIG_KEYS)
    heads, width = found["num_attention_heads"], settings.get("embedding_length")
    rotated, size = settings.get("rope.dimension_count"), settings.get("attention.key_length")
    if rotated and rotated != size and not (isinstance(heads, int) and width == rotated * heads):
        raise UnsupportedError(f"{name}.rope.dimension_count must be the size of a whole head")
    rope = {"rope_type": "linear"} | _renamed(settings, _ROPE_KEYS)
    prefix = _ARCHITECTURES[name]
    if window := settings.get("attention.sliding_window"):
        if name != "llama":
            raise UnsupportedError(f"the setting {name}.attention.sliding_window is not supported")
        prefix = "Mistral"
    return (
        {"num_key_value_heads": None}
        | found
        | {
            "model_type": prefix.lower(),
            "architectures": [prefix + ("Model" if _pooling(path) else "ForCausalLM")],
            "rope_parameters": rope if rope.get("factor") and rope["rope_type"] != "none" else None,
            "sliding_window": window or None,
            # Each layer has a bias, and the head a matrix of its own, if the file holds one.
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
        }
    )


def _pooling(path: Path) -> str | None:
    name, settings = _architecture(path)
    if (kind := settings.get("pooling_type")) and kind not in _POOLINGS:
        raise UnsupportedError(f"the setting {name}.pooling_type = {kind!r:.200} is not supported")
    return _POOLINGS.get(kind or 0)


def _modules(path: Path) -> list[Json]:
    """llama.cpp normalises an embedding unless it is asked not to."""
    modules = {"Transformer": "", "Pooling": _POOLING_FOLDER, "Normalize": "2_Normalize"}
    return [
        {"idx": i, "name": str(i), "path": folder, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, folder) in enumerate(modules.items())
    ]


def _vocabulary(path: Path, *unread: str) -> Vocabulary:
    keys = _under(path, "tokenizer.ggml.")
    try:
        values = {
            key: value.read(path) if isinstance(value, StoredList) else value
            for key, value in keys.items()
            if key not in unread
        }
    except UnicodeDecodeError:
        raise ModelError("a token is not valid UTF-8") from None
    vocabulary = validate(TypeAdapter(Vocabulary), values, "tokenizer", "ggml")
    vocabulary.check()
    return vocabulary


def _tokenizer_config(path: Path) -> Json:
    vocabulary = _vocabulary(path, *_TOKENIZER_LISTS)
    ids = {
        "bos_token": vocabulary.bos_token_id,
        "eos_token": vocabulary.eos_token_id,
        "unk_token": vocabulary.unknown_token_id,
        "pad_token": vocabulary.padding_token_id,
    }
    found: Json = {role: vocabulary.token(id_) for role, id_ in ids.items()}
    default = read_header(path).metadata.get("tokenizer.chat_template")
    templates = {"default": default} | _under(path, "tokenizer.chat_template.")
    named = [{"name": name, "template": text} for name, text in templates.items() if text]
    found["chat_template"] = default if len(templates) == 1 else named
    return found | {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": {}}


def _generation_config(path: Path) -> Json:
    sampling = _renamed(_under(path, "general.sampling."), _SAMPLING_KEYS)
    endings = _vocabulary(path, *_TOKENIZER_LISTS).endings()
    return sampling | ({"do_sample": True} if sampling else {}) | {"eos_token_id": endings}


def documents(path: Path) -> dict[str, Callable[[], Any]]:
    """What makes each of the files."""
    found: dict[str, Callable[[], Any]] = {
        CONFIG_FILE: lambda: config(path),
        _TOKENIZER: lambda: _vocabulary(path).tokenizer(),
        "tokenizer_config.json": lambda: _tokenizer_config(path),
        "generation_config.json": lambda: _generation_config(path),
    }
    if mode := _pooling(path):
        found["modules.json"] = lambda: _modules(path)
        found[f"{_POOLING_FOLDER}/{CONFIG_FILE}"] = lambda: {"pooling_mode": mode}
    return found


def read_document(path: Path, name: str) -> bytes:
    listed = _under(path, "tokenizer.ggml.") if name in _FROM_VOCABULARY else {}
    if name != _TOKENIZER:
        listed = {key: value for key, value in listed.items() if key not in _TOKENIZER_LISTS}
    size = sum(each.length for each in listed.values() if isinstance(each, StoredList))
    with Charge(size * (_TOKENIZER_PER_BYTE if name == _TOKENIZER else _LISTED_PER_BYTE)):
        return json.dumps(documents(path)[name](), ensure_ascii=False, default=repr).encode()
