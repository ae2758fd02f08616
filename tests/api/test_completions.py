"""/v1/completions and /v1/chat/completions on the wire. The model's plain logits are the oracle."""

import json
import subprocess
import sys

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

import primserve
from tests import harness
from tests.chat_models import CONTEXT, PLACE, TOOLS
from tests.checkpoints import write_checkpoint
from tests.decoders import logits_of

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
PROMPT = "the cat sat on the mat, 日本"
HELLO = [{"role": "user", "content": PROMPT}]
MODELS = pytest.mark.parametrize("model", ["thinking", "llama"])


class Oracle:
    def __init__(self, folder):
        self.model = primserve.load(folder)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def logprobs(self, ids):
        logits = np.float64(logits_of(self.model, ids))
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def greedy(self, ids, count):
        ids = list(ids)
        for _ in range(count):
            ids.append(int(self.logprobs(ids)[-1].argmax()))
        return ids[-count:]


@pytest.fixture(scope="module")
def plain(chat_folder):
    return Oracle(chat_folder / "plain")


def ask(server, route, model="plain", **fields):
    given = {"messages": HELLO} if route == CHAT else {"prompt": PROMPT}
    response = server.http.post(route, json={"model": model, "seed": 1} | given | fields)
    assert response.status_code == 200, response.text
    return response.json()


def events(server, route, model="plain", **fields):
    given = {"messages": HELLO} if route == CHAT else {"prompt": PROMPT}
    body = {"model": model, "seed": 1, "stream": True} | given | fields
    response = server.http.post(route, json=body)
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8", response.text
    *found, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(each.removeprefix("data: ")) for each in found]


def merged(total, more):
    """As clients add up the chunks of a stream."""
    if isinstance(total, dict) and more is not None:
        return total | {key: merged(total.get(key), value) for key, value in more.items()}
    if isinstance(total, str | list) and more is not None:
        return total + more
    return total if more is None else more


def streamed_choices(found):
    choices = {}
    for event in found:
        for choice in event["choices"]:
            assert not choices.get(choice["index"], {}).get("finish_reason")
            choices[choice["index"]] = merged(choices.get(choice["index"]), choice)
    return [choices[index] for index in sorted(choices)]


def test_greedy_text_and_its_logprobs(chat_server, plain):
    prompt = plain.tokenizer.encode(PROMPT).ids
    new = plain.greedy(prompt, 8)
    fields = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 2, "echo": True}
    reply = ask(chat_server, TEXT, **fields)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == (
        PROMPT + plain.tokenizer.decode(new),
        "length",
    )
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (
        len(prompt),
        len(prompt) + 8,
    )
    ids, found = prompt + new, choice["logprobs"]
    expected = plain.logprobs(ids)[:-1]
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    chosen = expected[np.arange(len(expected)), ids[1:]]
    np.testing.assert_allclose(found["token_logprobs"][1:], chosen, atol=1e-3)
    best = [max(each.values()) for each in found["top_logprobs"][1:]]
    np.testing.assert_allclose(best, expected.max(axis=1), atol=1e-3)
    starts = [start for start, _ in plain.tokenizer.encode(PROMPT).offsets]
    assert found["text_offset"][: len(prompt) + 1] == [*starts, len(PROMPT)]


def test_a_chat_follows_its_template(chat_server, plain):
    prompt = plain.tokenizer.encode(f"{PROMPT}<|end|>").ids
    new = plain.greedy(prompt, 6)
    fields = {"max_completion_tokens": 6, "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
    (choice,) = ask(chat_server, CHAT, top_k=1, **fields)["choices"]
    assert choice["message"] == {"role": "assistant", "content": plain.tokenizer.decode(new)}
    found = [[e["logprob"] for e in t["top_logprobs"]] for t in choice["logprobs"]["content"]]
    expected = -np.sort(-plain.logprobs(prompt + new)[-7:-1])[:, :3]
    np.testing.assert_allclose(found, expected, atol=1e-3)


@MODELS
@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (TEXT, {"prompt": [PROMPT, "a"], "echo": True, "logprobs": 1}),
        (TEXT, {"prompt": [[1, 70, 300]], "echo": True, "stop": ["e", "a"]}),
        (CHAT, {"logprobs": True, "top_logprobs": 2}),
        (CHAT, {"stop": "t", "presence_penalty": 1, "min_p": 0.01}),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(chat_server, model, route, fields):
    fields = fields | {"n": 3, "max_tokens": 40}
    reply = ask(chat_server, route, model, **fields)
    found = events(chat_server, route, model, stream_options={"include_usage": True}, **fields)
    for choice in reply["choices"] if route == CHAT else ():
        choice["delta"] = choice.pop("message")
    assert streamed_choices(found) == reply["choices"]
    assert len({json.dumps(choice | {"index": 0}) for choice in reply["choices"]}) > 1
    assert len({event["id"] for event in found}) == 1
    assert [event["usage"] for event in found[:-1]] == [None] * (len(found) - 1)
    assert found[-1]["usage"]["total_tokens"] == reply["usage"]["total_tokens"]


def test_an_eos_ends_the_text_unless_it_is_ignored(chat_server):
    reply = ask(chat_server, CHAT, logit_bias={"2": 100}, logprobs=True)
    (choice,) = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")
    assert (choice["logprobs"]["content"], reply["usage"]["completion_tokens"]) == ([], 1)
    reply = ask(chat_server, TEXT, logit_bias={"2": 100}, ignore_eos=True)
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("", 16)


def test_a_prompt_is_scored_without_an_answer(chat_server):
    reply = ask(chat_server, TEXT, "llama", max_tokens=0, echo=True, logprobs=0)
    (choice,) = reply["choices"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == (PROMPT, 0)
    assert len(choice["logprobs"]["tokens"]) == reply["usage"]["prompt_tokens"]
    assert PROMPT[choice["logprobs"]["text_offset"][-1] :] == choice["logprobs"]["tokens"][-1]


def test_cached_tokens_are_counted(chat_server):
    usages = [ask(chat_server, TEXT, prompt=[77] * 100, n=2)["usage"] for _ in range(2)]
    first, second = (each["prompt_tokens_details"]["cached_tokens"] for each in usages)
    assert first == 0
    assert 64 <= second < usages[1]["prompt_tokens"] == 100


@MODELS
def test_a_schema_is_enforced(chat_server, model):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    for choice in ask(chat_server, CHAT, model, response_format=form, n=4, **no_thinking)[
        "choices"
    ]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), PLACE)


def test_reasoning_and_then_a_call(chat_server, plain):
    named = {"type": "function", "function": {"name": "weather"}}
    bias = {plain.tokenizer.token_to_id("</think>"): 6}
    fields = {"tools": TOOLS, "tool_choice": named, "logit_bias": bias, "n": 4}
    fields["chat_template_kwargs"] = {"begun": True}
    choices = ask(chat_server, CHAT, "thinking", **fields)["choices"]
    streamed = streamed_choices(events(chat_server, CHAT, "thinking", **fields))
    assert any(choice["message"].get("reasoning_content") for choice in choices)
    for choice, other in zip(choices, streamed, strict=True):
        message, delta = choice["message"], other["delta"]
        assert choice["finish_reason"] == other["finish_reason"] == "tool_calls"
        assert message["content"] is None
        assert message.get("reasoning_content") == delta.get("reasoning_content")
        (call,) = message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), PLACE)
        pieces = [each["function"] for each in delta["tool_calls"]]
        assert [each.get("name") for each in pieces] == ["weather"] + [None] * (len(pieces) - 1)
        assert "".join(each["arguments"] for each in pieces) == call["function"]["arguments"]


def test_the_openapi_file_has_examples_and_describes_the_replies(chat_server):
    document = chat_server.http.get("/openapi.json").json()
    calling = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 300}
    for route, more in ((CHAT, {}), (CHAT, calling), (TEXT, {"logprobs": 1})):
        operation = document["paths"][route]["post"]
        fields = operation["requestBody"]["content"]["application/json"]["example"] | more
        content = operation["responses"]["200"]["content"]
        assert "text/event-stream" in content
        schema = content["application/json"]["schema"] | {"components": document["components"]}
        jsonschema.validate(ask(chat_server, route, "llama", **fields), schema)


def test_fields_that_change_no_answer_are_taken(chat_server):
    harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "tools": [], "stop": [""]}
    harmless |= {"tool_choice": "auto", "top_logprobs": None, "top_k": -1, "modalities": ["text"]}
    harmless |= {"response_format": {"type": "text"}, "stream_options": {"include_usage": True}}
    replies = [ask(chat_server, CHAT, max_tokens=8, **fields) for fields in ({}, harmless)]
    assert replies[0]["choices"] == replies[1]["choices"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "status", "cause"),
    [
        (TEXT, {"prompt": [5] * (CONTEXT + 1)}, 400, "context_length_exceeded"),
        (CHAT, {"messages": HELLO * 200}, 400, "context_length_exceeded"),
        (TEXT, {"prompt": "a " * 10**6}, 400, "context_length_exceeded"),
        (TEXT, {"model": "other"}, 404, "model_not_found"),
        (TEXT, {"model": None}, 400, "several models can generate"),
        (TEXT, {"prompt": []}, 400, "prompt"),
        (TEXT, {"prompt": [1, 10**6]}, 400, "prompt"),
        (TEXT, {"prompt": [1, "a", None]}, 400, "prompt"),
        (TEXT, {"prompt": [[1], {"a": 1}]}, 400, "prompt"),
        (TEXT, {"prompt": 5}, 400, "prompt"),
        (TEXT, {"prompt": ["a"] * 2000, "n": 128}, 400, "choices"),
        (TEXT, {"suffix": "b"}, 400, "suffix"),
        (TEXT, {"best_of": 3}, 400, "best_of"),
        (TEXT, {"logprobs": True}, 400, "logprobs"),
        (TEXT, {"repeat_penalty": 1.1}, 400, "did you mean 'repetition_penalty'"),
        (TEXT, {"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        (TEXT, {"logit_bias": {"a": 1}}, 400, "logit_bias"),
        (CHAT, {"temperature": 3}, 400, "temperature"),
        (CHAT, {"max_tokens": 0}, 400, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, {"reasoning_effort": "low"}, 400, "'reasoning_effort' is not supported"),
        (CHAT, {"messages": "hello"}, 400, "messages"),
        (CHAT, {"tools": TOOLS}, 400, "no place for them"),
        (CHAT, {"tools": 0}, 400, "tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, 400, "json_schema"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {"type": 1}}}, 400, "schema"),
    ],
)
def test_refusals(chat_server, route, fields, status, cause, stream):
    given = {"messages": HELLO} if route == CHAT else {"prompt": PROMPT}
    response = chat_server.http.post(
        route, json={"model": "plain", "stream": stream} | given | fields
    )
    assert response.status_code == status, response.text
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert cause in response.text


def test_it_embeds_too_but_not_in_place_of_an_embedding_model(chat_folder, plain, tmp_path):
    encoder, body = write_checkpoint(tmp_path / "encoder"), {"input": [PROMPT, "a"]}
    with harness.Server(chat_folder / "plain", encoder) as server:

        def embed(**fields):
            return server.http.post("/v1/embeddings", json=body | fields).json()

        assert embed()["model"] == "encoder"
        found = np.float32([each["embedding"] for each in embed(model="plain")["data"]])
        np.testing.assert_array_equal(found, plain.model.embed(body["input"]))
        assert server.http.post("/v2/repository/models/encoder/unload").status_code == 200
        assert embed()["model"] == "plain"


def test_keys_limits_and_a_client_that_leaves(chat_folder):
    with harness.Server(chat_folder / "plain", "--api-key", "k", "--max-body-size", 999) as server:
        assert server.http.post(TEXT, json={"prompt": "a"}).status_code == 401
        server.http.headers["authorization"] = "Bearer k"
        assert server.http.post(TEXT, json={"prompt": "a" * 999}).status_code == 413
        # Its events come to hundreds of MB, so it cannot end before the client leaves.
        body = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20}
        with server.http.stream("POST", TEXT, json=body | {"stream": True}) as response:
            assert next(response.iter_lines()).startswith("data: ")
        harness.eventually(lambda: any(line.get("status") == 499 for line in server.logs()))
        assert ask(server, TEXT)["choices"]


def test_the_routes_import_nothing_heavy_until_a_model_needs_it():
    code = "import sys, primserve.api.process; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jinja2", "llguidance", "tokenizers"}.intersection(imported)
