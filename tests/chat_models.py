"""Tokenizers of both styles, and a small chat template for each way of writing tool calls."""

import json
from functools import cache

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tests.checkpoints import write_json
from tests.decoders import write_decoder

SPECIAL = [
    "<unk>",
    "<s>",
    "</s>",
    "<|end|>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# An added token that is an ordinary word.
WORD = "primserve"
VOCABULARY, CONTEXT = 448, 1024
_CORPUS = [
    "user assistant: the cat sat on the mat, and then the dog said hello to the world. café 日本",
    '{"name": "weather", "arguments": {"city": "there is nothing in this that another thing is"}}',
]


def _template(calls, start="", opening=""):
    return (
        "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}{{ m.role }}: " + start + "{{ m.content | trim }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}{{ m.tool_call_id }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:" + opening + "{% endif %}"
    )


_EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
_HERMES = _EACH + "<tool_call>\n{{ f | tojson }}\n</tool_call>{% endfor %}"
TEMPLATES = {
    "plain": "{{ bos_token }}{% for m in messages %}{{ m.content | trim }}{% endfor %}<|end|>",
    "hermes": _template(_HERMES),
    "thinking": _template(
        _HERMES,
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}",
        "{% if enable_thinking is false %}<think></think>{% elif begun %}<think>{% endif %}",
    ),
    "llama": _template(
        _EACH + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% endfor %}'
    ),
    "mistral": _template(
        "[TOOL_CALLS] ["
        + _EACH
        + "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
        '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}{% endfor %}]'
    ),
    "mistral-small": _template(
        _EACH + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
        "{% endfor %}"
    ),
    "unknown": _template(_EACH + "call {{ f.name }}({{ f.arguments }}){% endfor %}"),
}

PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}, "celsius": {"type": "boolean"}},
    "required": ["city", "celsius"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "time"}},
]


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def _sentencepiece():
    """As Llama 2's file has it, with merges that can make <s> of plain letters."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    first = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "<", ">", "<s"]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=first, show_progress=False)
    trained.train_from_iterator(_CORPUS, trainer)
    model = json.loads(trained.to_str())["model"]
    merges = [("<", "s"), ("<s", ">"), *map(tuple, model["merges"])]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*joining, decoders.Strip(" ", 1, 0)])
    return tokenizer


@cache
def tokenizer_json(style, markup=True):
    tokenizer = {"bytes": _byte_level, "sentencepiece": _sentencepiece}[style]()
    added = [*MARKUP * markup, WORD]
    tokenizer.add_tokens([AddedToken(each, normalized=style == "bytes") for each in added])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def write_chat_files(folder, template, style="bytes", markup=True, **settings):
    """Without `markup`, the markers of Qwen's kind are no tokens of their own."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer_json(style, markup), encoding="utf-8")
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    usual["chat_template"] = (
        TEMPLATES.get(template, template) if isinstance(template, str) else template
    )
    write_json(folder / "tokenizer_config.json", usual | settings)
    return folder


def write_chat_models(folder):
    """Random decoders. `thinking` has Qwen3's kind of template, and `plain` takes no tools."""
    for name, style in {"thinking": "bytes", "llama": "sentencepiece", "plain": "bytes"}.items():
        write_decoder(folder / name, vocab_size=VOCABULARY, max_position_embeddings=CONTEXT)
        write_chat_files(folder / name, name, style)
    return folder
