"""Generation from Python and from the commands."""

import json

import pytest
from tokenizers import Tokenizer

import primserve
from primserve.tasks import WrongTaskError
from tests.checkpoints import write_checkpoint
from tests.decoders import logits_of, write_decoder
from tests.support import primserve_command

MESSAGES = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello"}]
CHAT = "<|im_start|>system\nbe brief<|im_end|>\n<|im_start|>user\nhello<|im_end|>\n"
CHAT += "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def model(folder):
    return primserve.load(folder)


@pytest.mark.parametrize(("prompt", "text"), [("the cat", "the cat"), (MESSAGES, CHAT)])
def test_a_text_or_a_conversation_is_continued(model, folder, prompt, text):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids, options = (
        tokenizer.encode(text).ids,
        {"max_tokens": 30, "temperature": 0, "ignore_eos": True},
    )
    found = model.generate(prompt, **options)
    assert found.prompt_tokens == ids
    assert (
        found.tokens == logits_of(model, ids + found.tokens)[len(ids) - 1 : -1].argmax(1).tolist()
    )
    assert str(found) == found.text == tokenizer.decode(found.tokens)
    assert found.finish_reason == "length"
    assert "".join(model.stream(prompt, **options)) == found.text
    assert model.generate(ids, **options).tokens == found.tokens


def test_several_answers_come_as_a_list(model):
    options = {"max_tokens": 5, "seed": 1, "logprobs": 2, "scores_prompt": True}
    found = model.generate(["a cat", "the dog"], n=2, **options)
    assert found[::2] == [model.generate(each, **options) for each in ("a cat", "the dog")]
    assert model.generate(["a cat"], **options) == found[:1]
    assert [each.token for each in found[3].logprobs] == found[3].tokens
    assert [each.token for each in found[3].prompt_logprobs] == found[3].prompt_tokens[1:]


def test_mistakes_are_named_at_the_call(model, tmp_path):
    assert (model.task.kind, model.task.max_tokens) == ("generation", 512)
    with pytest.raises(primserve.InputError, match="did you mean 'max_tokens'"):
        model.generate("a", max_new_tokens=5)
    with pytest.raises(primserve.InputError, match="a stream has one answer"):
        model.stream("a", n=2)
    with pytest.raises(primserve.InputError, match="max_tokens"):
        model.stream("a", max_tokens=-1)
    with pytest.raises(WrongTaskError, match="does generation"):
        model.classify("a")
    write_checkpoint(tmp_path)
    with pytest.raises(WrongTaskError, match="needs generation"):
        primserve.load(tmp_path).generate("a")


def test_run_answers_a_text_or_continues_a_file(model, folder, tmp_path):
    flags, options = ("--max-tokens", "9", "--seed", "3"), {"max_tokens": 9, "seed": 3}
    printed = primserve_command("run", folder, "hello", "--system", "be brief", *flags)
    assert printed.splitlines() == f"{model.generate(MESSAGES, **options)}\n".splitlines()
    (file := tmp_path / "prompt.txt").write_bytes("the cat\r\n\r\nsat".encode("utf-8-sig"))
    primserve_command("run", folder, file, "--raw", *flags, "-o", tmp_path / "out.json")
    (result,) = json.loads((tmp_path / "out.json").read_bytes())["results"]
    assert result["text"] == model.generate("the cat\n\nsat", **options).text


def test_check_and_bench_make_up_steps(folder):
    assert "runs: yes" in primserve_command("check", folder)
    sizes = "--dim", "tokens=40", "--dim", "table_length=9"
    assert "attention" in primserve_command("bench", folder, "--seconds", "0", *sizes)
