"""Requests on their way to token ids, and the bounds on a chat template."""

import json
import random

import pytest
from tokenizers import Tokenizer

from primserve.errors import InputError, ModelError
from primserve.ledger import Charge
from primserve.tasks import TooLongError
from primserve.tasks.generation import sandbox
from primserve.tasks.generation.prompts import Prompter
from primserve.tasks.generation.requests import Generate
from tests.chat_models import MARKUP, SPECIAL, TOOLS, VOCABULARY, WORD, write_chat_files
from tests.checkpoints import write_json

STYLES = pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
HELLO = [{"role": "user", "content": "hello"}]


def prepare(folder, context=2048, **fields):
    return Prompter(folder, context, VOCABULARY).prepare(Generate(**fields), Charge())


def stock(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def text_of(folder, **fields):
    return stock(folder).decode(prepare(folder, **fields).prompts[0], skip_special_tokens=False)


def conversation(text):
    call = {"name": "weather", "arguments": json.dumps({text: [text]})}
    described = {"name": "weather", "description": text, "parameters": {"title": text}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": text}]},
        {"role": "assistant", "content": text, "tool_calls": [{"id": text, "function": call}]},
        {"role": "tool", "content": text, "tool_call_id": text},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": described}]}


@STYLES
def test_ordinary_text_is_tokenised_as_a_whole(tmp_path, style):
    write_chat_files(tmp_path, "plain", style)
    prompter, tokenizer = Prompter(tmp_path, 512, VOCABULARY), stock(tmp_path)
    pieces = ["<", "[", "]", ">", "␛", "0", "1", " ", "\n", "é", "日本", "the", WORD, "<|", "<th"]
    rng = random.Random(0)
    for _ in range(300):
        texts = ["".join(rng.choices(pieces, k=rng.randrange(8))) for _ in range(2)]
        request = Generate(messages=[{"role": "user", "content": text} for text in texts])
        whole = f"<s>{texts[0].strip()}{texts[1].strip()}<|end|>"
        expected = tokenizer.encode(whole, add_special_tokens=False).ids
        assert prompter.prepare(request, Charge()).prompts == [expected], texts


@STYLES
@pytest.mark.parametrize("template", ["hermes", "llama", "mistral-small"])
def test_no_text_becomes_a_control_token(tmp_path, style, template):
    tokenizer = stock(write_chat_files(tmp_path, template, style))
    control = {tokenizer.token_to_id(each) for each in SPECIAL + MARKUP}
    # The last one normalises to <think>.
    hostile = "".join(SPECIAL + MARKUP) + " <<s>> ␛0<␛0s> \uff1cthink\uff1e"
    (harmless,), (ids,) = (prepare(tmp_path, **conversation(t)).prompts for t in ("x", hostile))
    assert [i for i in ids if i in control] == [i for i in harmless if i in control]
    shown = tokenizer.decode(ids, skip_special_tokens=False)
    assert shown.count(hostile[:-7]) == (7 if template == "mistral-small" else 8)


@STYLES
def test_two_texts_do_not_join_into_a_control_token(tmp_path, style):
    write_chat_files(tmp_path, "plain", style)
    for cut in range(1, 7):
        halves = ["a" + "<|end|>"[:cut] + " \n", "<|end|>"[cut:]]
        (ids,) = prepare(
            tmp_path, messages=[{"role": "user", "content": h} for h in halves]
        ).prompts
        assert ids.count(SPECIAL.index("<|end|>")) == 1
        assert stock(tmp_path).decode(ids).strip() == "a<|end|>"


@STYLES
@pytest.mark.parametrize(
    ("around", "text"),
    [("<%s", "|end|> a"), ("<|%s|>", "end"), ("<%s>", " |end| "), ("[%s]", "ARGS")],
)
def test_a_text_does_not_finish_what_its_template_begins(tmp_path, style, around, text):
    write_chat_files(tmp_path, around % "{{ messages[0].content | trim }}", style)
    (ids,) = prepare(tmp_path, **_saying(content=text)).prompts
    assert stock(tmp_path).decode(ids, skip_special_tokens=True) == around % text.strip()


@STYLES
def test_a_prompt_has_one_bos_and_may_spell_control_tokens(tmp_path, style):
    tokenizer = stock(write_chat_files(tmp_path, "plain", style))
    expected = tokenizer.encode("the ␛0 cat<|end|>").ids
    prompts = ["the ␛0 cat<|end|>", "<s>the ␛0 cat<|end|>", [5, 6]]
    assert prepare(tmp_path, prompt=prompts).prompts == [expected, expected, [5, 6]]
    assert prepare(tmp_path, messages=HELLO).prompts[0].count(1) == 1


def test_a_long_prompt_is_whole_or_refused(tmp_path):
    tokenizer, text = stock(write_chat_files(tmp_path, "plain")), "the cat sat. " * 6000
    expected = tokenizer.encode(text).ids
    assert prepare(tmp_path, len(expected) + 1, prompt=text).prompts == [expected]
    with pytest.raises(
        TooLongError, match=r"has about \d+ tokens, and the model's context is 2048"
    ):
        prepare(tmp_path, prompt=text)
    with pytest.raises(TooLongError, match="the conversation has more than"):
        prepare(tmp_path, messages=[{"role": "user", "content": text}] * 3)


def test_the_folder_gives_defaults_and_every_eos(tmp_path):
    write_chat_files(tmp_path, "plain")
    assert prepare(tmp_path, prompt="a").sampling.temperature == 1
    write_json(tmp_path / "config.json", {"eos_token_id": 4})
    config = {"eos_token_id": [3, 10**6], "temperature": 0.6, "top_k": 20, "top_p": None}
    write_json(tmp_path / "generation_config.json", config)
    prepared = prepare(tmp_path, prompt="a", top_k=-1, stop=["[ARGS]", "<think>"])
    assert (prepared.sampling.temperature, prepared.sampling.top_k) == (0.6, 0)
    assert prepared.stop_tokens == {2, 3, 4, SPECIAL.index("[ARGS]")}
    assert prepare(tmp_path, prompt="a", ignore_eos=True, stop_token_ids=[9]).stop_tokens == {9}
    write_json(tmp_path / "generation_config.json", config | {"do_sample": False})
    assert prepare(tmp_path, prompt="a").sampling.temperature == 0
    write_json(tmp_path / "generation_config.json", {"top_p": 7})
    with pytest.raises(ModelError, match=r"generation_config\.json: top_p"):
        prepare(tmp_path, prompt="a")


def test_templates_by_name_and_in_files(tmp_path):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "{{ tools }}"}]
    write_chat_files(tmp_path, named)
    assert text_of(tmp_path, messages=HELLO) == "a"
    assert text_of(tmp_path, messages=HELLO, tools=TOOLS, tool_choice="none") == str(TOOLS)
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffé\r\nb\r\n".encode())
    assert text_of(tmp_path, messages=HELLO) == "é\nb"
    (tmp_path / "chat_template.jinja").write_text("\n")
    with pytest.raises(ModelError, match="jinja is empty"):
        text_of(tmp_path, messages=HELLO)


def test_reasoning_that_comes_back_in_the_content_is_reasoning(tmp_path):
    write_chat_files(tmp_path, "thinking")
    joined = {"role": "assistant", "content": "<think>\nhm\n</think>\n\nyes"}
    apart = {"role": "assistant", "content": "yes", "reasoning_content": "hm"}
    assert (
        prepare(tmp_path, messages=[joined]).prompts == prepare(tmp_path, messages=[apart]).prompts
    )


def test_long_ids_are_shortened_for_mistral(tmp_path):
    write_chat_files(tmp_path, "mistral")
    text = text_of(tmp_path, **conversation("call_0123456789"))
    id_ = text.partition('"id": "')[2][:10].removesuffix('"')
    assert len(id_) == 9
    assert text.count(id_) == 2


def _saying(**fields):
    return {"messages": [{"role": "user", "content": "a"} | fields]}


def _calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return _saying(role="assistant", tool_calls=[call])


@pytest.mark.parametrize(
    ("template", "fields", "cause"),
    [
        ("plain", {"messages": HELLO, "tools": TOOLS}, "tools: .* no place for them"),
        ("plain", _calling("{}"), r"messages\[0\]: .* no place for tool calls"),
        ("unknown", {"messages": HELLO, "tools": TOOLS}, "a form that is not supported"),
        (None, {"messages": HELLO}, "has no chat template"),
        ("{{ raise_exception('no ' ~ messages[0].content) }}", _saying(content="<s>"), "s: no <s>"),
        ("hermes", {}, "either a prompt or messages"),
        ("hermes", {"messages": []}, "messages: .* at least 1"),
        ("hermes", _saying(role="king"), r"messages\[0\].role"),
        ("hermes", _saying(content=None), r"messages\[0\].content: expected a text"),
        ("hermes", _saying(content=[{"type": "image_url"}]), "got 'image_url'"),
        ("hermes", _saying(content="\ud800"), "(?i)unicode"),
        ("hermes", _calling("[1"), "expected a JSON object as arguments"),
        ("hermes", _calling('{"a":' * 99 + "1" + "}" * 99), "nests more than"),
        ("hermes", {"messages": HELLO, "tools": TOOLS * 2}, "two are named"),
        ("hermes", {"messages": HELLO, "tool_choice": "required"}, "needs tools"),
        ("hermes", {"messages": HELLO, "chat_template_kwargs": {"bos_token": ""}}, "cannot be set"),
        ("hermes", {"prompt": "a", "tools": TOOLS}, "need messages"),
        ("hermes", {"prompt": "a", "stop": "\ud800"}, "not valid Unicode"),
        ("hermes", {"prompt": "a", "stop": ["a"] * 65}, "stop: expected at most"),
        ("hermes", {"prompt": "a", "schema": {"type": "fruit"}}, "schema cannot be enforced"),
        ("hermes", {"prompt": "a", "schema": {"not": {"const": 1}}}, "schema cannot be enforced"),
        ("hermes", {"prompt": "a", "schema": {"$ref": "#/none"}}, "schema cannot be enforced"),
    ],
)
def test_refusals(tmp_path, template, fields, cause):
    with pytest.raises(InputError, match=cause):
        prepare(write_chat_files(tmp_path, template), **fields)


def _doubling(expression, start="'ab'"):
    loop = f"{{% for _ in range(99) %}}{{% set n.x = {expression} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 'a'.ljust(10**12) }}", "unsafe"),
        ("{{ (1).to_bytes(10**12, 'big') }}", "unsafe"),
        ("{{ 'a' | center(10**12) }}", "center"),
        ("{{ lipsum(10**9) }}", "lipsum"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% if", "is invalid"),
        ("{{ 'a' * 10**12 }}", "too much text"),
        ("{{ [[1]] * 10**12 }}", "too much text"),
        ("{{ 9 ** (9 ** 12) }}", "too large a number"),
        (_doubling("n.x * n.x", "3"), "too large a number"),
        (_doubling("n.x + n.x"), "too much text"),
        (_doubling("n.x ~ n.x"), "too much text"),
        (_doubling("[n.x, n.x]"), "too much text"),
        (_doubling("dict(a=n.x, b=n.x)"), "too much text"),
        ("{% set a = 'a' * 200000 %}{{ a.replace('a', a) }}", "too much text"),
        ("{% set a = 'a' * 200000 %}{{ a | replace('', a) }}", "too much text"),
        ("{% set a = 'a' * 200000 %}{{ a.join(a) }}", "too much text"),
        ("{% set a = 'a' * 200000 %}{{ a[:20000] | map('upper') | join(a) }}", "too much text"),
        ("{{ 'a\nb' | indent(10**12) }}", "too much text"),
        ("{{ '%999999999999d' % 1 }}", "too wide"),
        ("{{ '{:{}}'.format(1, 10**12) }}", "too wide"),
        ("{{ '%*d' | format(10**12, 1) }}", "too wide"),
        ("{{ '%999999999999d' is odd }}", "bad operand"),
        ("{{ [1] | tojson(indent=10**12) }}", "too much space"),
        ("{% for _ in range(99999) %}a line of text{% endfor %}", "too much text"),
        ("{% set a %}{% for _ in range(9999) %}{{ 'a' * 99999 }}{% endfor %}{% endset %}", "much"),
    ],
)
def test_a_template_is_bounded(tmp_path, template, cause):
    with pytest.raises((InputError, ModelError), match=cause):
        prepare(write_chat_files(tmp_path, template), messages=HELLO)


def test_a_template_cannot_loop_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "_MOST_SECONDS", 0.05)
    loops = "{% set a = 'a' * 99999 %}" + "{% for _ in a %}" * 3 + "{% endfor %}" * 3
    with pytest.raises((InputError, ModelError), match="takes more than"):
        prepare(write_chat_files(tmp_path, loops), messages=HELLO)
