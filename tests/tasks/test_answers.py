"""Tokens on their way to an answer. A script or chance stands in for the model."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

from primserve.ledger import Charge
from primserve.tasks.generation.answers import whole
from primserve.tasks.generation.prompts import Prompter
from primserve.tasks.generation.requests import Generate
from tests.chat_models import MARKUP, PLACE, SPECIAL, TOOLS, VOCABULARY, write_chat_files

STYLES = pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
HELLO = [{"role": "user", "content": "hello"}]
EOS = SPECIAL.index("</s>")


class ForbiddenError(Exception):
    pass


class Puppet:
    def __init__(self, folder, template, style="bytes", markup=True):
        write_chat_files(folder, template, style, markup)
        self.prompter = Prompter(folder, 2048, VOCABULARY)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokens = {self.prompter.vocabulary.piece(i): i for i in range(VOCABULARY)}

    def answer(self, pick, most=400, **fields):
        """`pick` is given the tokens that may come next. The streamed answer must be the whole."""
        fields = fields if "prompt" in fields else {"messages": HELLO, **fields}
        prepared = self.prompter.prepare(Generate(**fields), Charge())
        reader, texts, reason = prepared.reader(0), [], "length"
        for _ in range(most):
            mask = reader.allowed()
            bits = (
                [1] * VOCABULARY
                if mask is None
                else np.unpackbits(mask.view("u1"), None, None, "little")
            )
            token = pick(np.flatnonzero(bits).tolist())
            text, ends = ("", True) if token in prepared.stop_tokens else reader.read(token)
            texts.append(text)
            if ends:
                reason = "stop"
                break
        texts.append(reader.flush())
        parser = prepared.parser()
        streamed = whole([*map(parser.feed, texts), parser.feed("", reason)])
        at_once = whole([prepared.parser().feed("".join(texts), reason)])
        for each in (streamed, at_once):
            assert len({call.id for call in each.calls}) == len(each.calls)
            each.calls = [(call.name, call.arguments) for call in each.calls]
        assert streamed == at_once
        return streamed

    def recite(self, ids, **fields):
        def pick(allowed):
            # Where only one text can follow, the grammar also says how it is cut into tokens.
            if left[0] in allowed:
                return left.pop(0)
            rest = b"".join(map(piece, left))
            for size in range(len(rest), 0, -1):
                for token in allowed:
                    if piece(token) == rest[:size] and token != EOS:
                        left[:] = self.ids(rest[size:])
                        return token
            raise ForbiddenError(rest)

        piece, left = self.prompter.vocabulary.piece, [*ids, EOS]
        return self.answer(pick, **fields)

    def ids(self, text):
        """A token for each byte, and for each control token."""
        control = "|".join(map(re.escape, self.prompter.vocabulary.control)).encode()
        text = text.encode() if isinstance(text, str) else text
        return [self._tokens[each] for each in re.findall(control + b"|.", text, re.DOTALL)]

    def say(self, text, **fields):
        return self.recite(self.ids(text), **fields)


@STYLES
def test_the_text_is_the_tokenizers(tmp_path, style):
    puppet, rng = Puppet(tmp_path, "plain", style), random.Random(0)
    words = [
        "the",
        " cat",
        " ",
        "\n",
        "é",
        "日本",
        "🐈",
        "\ufffd",
        "<|end|>",
        "<think>",
        "primserve",
    ]
    for _ in range(200):
        ids = puppet.tokenizer.encode("".join(rng.choices(words, k=6))).ids
        assert puppet.recite(ids).content == puppet.tokenizer.decode(ids)


def test_broken_characters_are_replaced_as_the_tokenizer_does(tmp_path):
    puppet, rng = Puppet(tmp_path, "plain"), random.Random(0)
    for _ in range(200):
        ids = rng.choices(range(EOS + 1, VOCABULARY), k=20)
        assert puppet.recite(ids).content == puppet.tokenizer.decode(ids)


def test_a_completion_keeps_its_first_space(tmp_path):
    puppet = Puppet(tmp_path, "plain", "sentencepiece")
    ids = puppet.tokenizer.encode("cat sat", add_special_tokens=False).ids
    assert puppet.recite(ids, prompt="the").content == " cat sat"
    assert puppet.recite(ids, prompt="").content == "cat sat"


@STYLES
def test_the_text_ends_before_the_first_stop_string(tmp_path, style):
    puppet, rng = Puppet(tmp_path, "plain", style), random.Random(0)
    for _ in range(300):
        text, *stops = ("".join(rng.choices("aé🐈", k=k)) for k in (12, 3, 4))
        ends = [(text.find(s) + len(s), text.find(s)) for s in stops if s in text]
        assert puppet.say(text, stop=stops).content == text[: min(ends)[1] if ends else None]


ARGUMENTS = r'{"city": "}\"\\{ é", "more": {"a": [1, {}]}}'
TWO_CALLS = {
    "hermes": 'Wait.\n<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>\n'
    '<tool_call>{"name":"time","arguments":{}}</tool_call>',
    "mistral": 'Wait.[TOOL_CALLS] [{"name": "weather", "arguments": %s, "id": "abcdefgh1"}, '
    '{"name": "time", "arguments": {}}]',
    "mistral-small": "Wait.[TOOL_CALLS]weather[CALL_ID]abcdefgh1[ARGS]%s[TOOL_CALLS]time[ARGS]{}",
}


@STYLES
@pytest.mark.parametrize(
    ("template", "markup"), [("hermes", False), *((name, True) for name in TWO_CALLS)]
)
def test_calls_after_content(tmp_path, style, template, markup):
    puppet, text = Puppet(tmp_path, template, style, markup), TWO_CALLS[template] % ARGUMENTS
    answer = puppet.say(text, tools=TOOLS)
    assert (answer.content, answer.finish_reason) == ("Wait.", "tool_calls")
    assert answer.calls == [("weather", ARGUMENTS), ("time", "{}")]
    assert puppet.say("No <tool\n", tools=TOOLS).content == "No <tool\n"
    assert len(puppet.recite(puppet.ids(text), tools=TOOLS, most=60).calls) == 1
    with pytest.raises(ForbiddenError):
        puppet.say(text.replace("weather", "wealth"), tools=TOOLS)
    # The marker is forbidden, so the puppet has to spell it.
    assert puppet.say(text, tools=TOOLS, tool_choice="none").content == text


@STYLES
def test_llamas_call_is_the_whole_answer(tmp_path, style):
    puppet = Puppet(tmp_path, "llama", style)
    for start in ("{", "\n{ ", '<|python_tag|>{"type": "function", '):
        answer = puppet.say(f'{start}"name": "weather", "parameters": {ARGUMENTS}}}', tools=TOOLS)
        assert (answer.content, answer.calls) == ("", [("weather", ARGUMENTS)])
    for text in ('{"name": "weatherman"}', "{", 'It is {"name": "time", "parameters": {}}'):
        answer = puppet.say(text, tools=TOOLS)
        assert (answer.content, answer.calls, answer.finish_reason) == (text, [], "stop")


def test_spelled_markers_are_content(tmp_path):
    puppet, text = Puppet(tmp_path, "thinking"), "".join(MARKUP)
    answer = puppet.recite([puppet.ids(letter)[0] for letter in text], tools=TOOLS)
    assert (answer.content, answer.reasoning, answer.calls) == (text, "", [])


@pytest.mark.parametrize("markup", [True, False])
def test_reasoning(tmp_path, markup):
    puppet, thought = Puppet(tmp_path, "thinking", markup=markup), "<think>\nHm,\nso.\n</think>\n\n"

    def said(text, **fields):
        answer = puppet.say(text, **fields)
        return answer.reasoning, answer.content

    assert said(thought + "Yes </think>") == ("Hm,\nso.", "Yes </think>")
    assert said("<th Yes") == ("", "<th Yes")
    assert said("<think>Hm") == ("Hm", "")
    assert said(thought + "Yes", stop="</think>") == ("Hm,\nso.\n", "")
    assert said("Hm</think>Yes", chat_template_kwargs={"begun": True}) == ("Hm", "Yes")
    assert said(thought, chat_template_kwargs={"enable_thinking": False}) == ("", thought)
    assert said(thought + "{}", schema={"type": "object"}) == ("Hm,\nso.", "{}")
    call, mention = (
        '<tool_call>{"name": "time", "arguments": {}}</tool_call>',
        "<tool_call>" * markup,
    )
    for choice in ("auto", "required"):
        answer = puppet.say(f"<think>{mention}</think>\n{call}", tools=TOOLS, tool_choice=choice)
        assert (answer.reasoning, answer.content, answer.calls) == (mention, "", [("time", "{}")])


@STYLES
@pytest.mark.parametrize("template", ["hermes", "llama", "mistral", "mistral-small"])
def test_whatever_the_grammar_allows_is_valid(tmp_path, style, template):
    puppet, rng = Puppet(tmp_path, template, style), random.Random(0)
    schemas, named = {"weather": PLACE, "time": {"const": {}}}, {"type": "function"}
    named["function"] = {"name": "weather"}
    strict = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    for _ in range(10):
        jsonschema.validate(json.loads(puppet.answer(rng.choice, schema=PLACE).content), PLACE)
        single = {"parallel_tool_calls": False}
        for fields in ({"tool_choice": "required"} | single, {"tool_choice": named}):
            answer = puppet.answer(rng.choice, tools=TOOLS, **fields)
            ((name, arguments),) = answer.calls
            jsonschema.validate(json.loads(arguments), schemas[name])
            assert (answer.content, answer.finish_reason) == ("", "tool_calls")
        assert name == "weather"
        either = puppet.answer(rng.choice, tools=strict, schema=PLACE, **single)
        ((name, text),) = either.calls or [("weather", either.content)]
        jsonschema.validate(json.loads(text), schemas[name])


@STYLES
def test_a_schema_may_spell_control_tokens(tmp_path, style):
    puppet, value = (
        Puppet(tmp_path, "thinking", style),
        {"</s>": "a <think> [ARGS] <s> ␛0 ␛1 \uff1c"},
    )
    fields = {"schema": {"const": value}, "chat_template_kwargs": {"enable_thinking": False}}
    assert json.loads(puppet.answer(random.Random(0).choice, **fields).content) == value
