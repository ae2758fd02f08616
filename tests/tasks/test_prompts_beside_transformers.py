"""A prompt's ids are those of transformers."""

import pytest
from transformers import AutoTokenizer

from primserve.ledger import Charge
from primserve.tasks.generation.prompts import Prompter
from primserve.tasks.generation.requests import Generate
from tests.chat_models import TOOLS, VOCABULARY, write_chat_files

CALL = {"name": "weather", "arguments": {"city": "Zürich <&>"}}
MESSAGES = [
    {"role": "system", "content": "the cat ␛0 <"},
    {"role": "user", "content": " primserve [日本]\n"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a" * 9, "type": "function", "function": CALL}],
    },
    {"role": "tool", "content": "20", "tool_call_id": "a" * 9},
]
# What the sandbox rewrites, guards or supplies.
EXPRESSIONS = """
{% set n = namespace(seen=[]) %}
{% for m in messages[::-1] if m.content %}
    {% if loop.index0 is odd %}{% continue %}{% endif %}
    {% set n.seen = n.seen + [m.role ~ loop.length ~ none ~ missing] %}
    {% generation %}{{ m.content.replace('the', 'a') | indent(2) }}{% endgeneration %}
{% endfor %}
{% for key, value in dict(b=1, a=(2, 'é')) | dictsort %} {{ key }}={{ value }} {% endfor %}
{{ n.seen | map('upper') | join(', ') }} {{ '-'.join(n.seen) }} {{ messages | join('|', 'role') }}
{{ '{} {:>3}'.format(1, 2) }} {{ '%d%%' % 2 ** 3 }} {{ '=' * 3 }} {{ 7 % 4 }} {{ messages }}
{{ tools | tojson(indent=2, sort_keys=true) }} {{ documents }} {{ eos_token }} {{ pad_token }}
{{ strftime_now('%Y') | length }} {{ messages[:3] | tojson(ensure_ascii=true) }}
"""


@pytest.mark.parametrize(
    ("style", "settings"),
    [
        ("bytes", {}),
        ("sentencepiece", {}),
        ("sentencepiece", {"tokenizer_class": "LlamaTokenizer"}),
        ("sentencepiece", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("sentencepiece", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ],
)
@pytest.mark.parametrize("template", ["hermes", "mistral-small", EXPRESSIONS], ids=len)
def test_ids(tmp_path, template, style, settings):
    write_chat_files(tmp_path, template, style, **settings)
    prompter, theirs = Prompter(tmp_path, 4096, VOCABULARY), AutoTokenizer.from_pretrained(tmp_path)
    ours = prompter.prepare(Generate(messages=MESSAGES, tools=TOOLS, tool_choice="none"), Charge())
    expected = theirs.apply_chat_template(MESSAGES, TOOLS, add_generation_prompt=True)["input_ids"]
    assert ours.prompts == [expected]
    for text in ("the cat", " the<|end|>cat"):
        assert prompter.prepare(Generate(prompt=text), Charge()).prompts == [theirs.encode(text)]
