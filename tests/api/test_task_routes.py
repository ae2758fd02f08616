"""The wire formats of OpenAI, Cohere, text-embeddings-inference and `/classify`."""

import base64
import json

import numpy as np
import pytest

from primserve.api.http.tasks import classify, cohere, openai
from tests.api.task_models import (
    ANIMALS,
    CUT,
    LONG,
    MOODS,
    MOST_TOKENS,
    TASK_PATHS,
    TEXTS,
    WIDTH,
    picture,
    unit,
)
from tests.harness import refusal
from tests.support import assert_close

QUERY = "a cat"


@pytest.fixture
def post(task_server):
    def send(path, **fields):
        return task_server.http.post(path, content=json.dumps(fields))

    return send


def ok(reply):
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"] == "application/json"
    return reply.json()


def openai_error(reply, status):
    assert reply.status_code == status, reply.text
    return openai.OpenAIFailure.model_validate(reply.json()).error


def tei_error(reply, status, kind):
    assert (reply.status_code, reply.json()["error_type"]) == (status, kind), reply.text
    return reply.json()["error"]


def vectors_of(reply):
    return np.array([each["embedding"] for each in ok(reply)["data"]])


def assert_labels(found, expected):
    assert [each["label"] for each in found] == sorted(expected, key=expected.get, reverse=True)
    assert {each["label"]: each["score"] for each in found} == pytest.approx(expected, abs=1e-5)


class TestOpenAI:
    def test_vectors_keep_their_order_and_are_not_normalised_unasked(self, post, oracle):
        reply = post("/v1/embeddings", model="embedder", input=TEXTS, user="me", dimensions=None)
        assert_close(vectors_of(reply), oracle.vectors(TEXTS))
        found = openai.EmbeddingsReply.model_validate(reply.json())
        assert [each.index for each in found.data] == [0, 1, 2, 3]
        tokens = sum(len(oracle.encode("embedder", text)) for text in TEXTS)
        assert (found.model, *found.usage.model_dump().values()) == ("embedder", tokens, tokens)

    def test_base64_has_the_same_bits(self, post):
        (each,) = ok(post("/v1/embeddings", input="a cat", encoding_format="base64"))["data"]
        (floats,) = vectors_of(post("/v1/embeddings", input="a cat"))
        assert base64.b64decode(each["embedding"]) == floats.astype("<f4").tobytes()

    def test_dimensions_cut_and_then_normalise(self, post, oracle):
        found = vectors_of(post("/v1/embeddings", input=TEXTS, dimensions=5))
        assert_close(found, unit(oracle.vectors(TEXTS)[:, :5]))

    def test_a_prompt(self, post, oracle):
        found = vectors_of(post("/v1/embeddings", input="a cat", prompt_name="query"))
        assert_close(found, oracle.vectors(["q é a cat"]))

    def test_a_long_text_is_cut_only_if_asked(self, post, oracle):
        error = openai_error(post("/v1/embeddings", input=["a", LONG]), 400)
        assert error.code == "context_length_exceeded"
        assert {"62", str(MOST_TOKENS)} <= {word.strip(",.;") for word in error.message.split()}
        found = vectors_of(post("/v1/embeddings", input=LONG, truncate=True))
        assert_close(found, oracle.vectors([CUT]))

    def test_thousands_of_texts(self, post, oracle):
        found = vectors_of(post("/v1/embeddings", input=TEXTS * 600))
        assert_close(found, np.tile(oracle.vectors(TEXTS), (600, 1)))

    @pytest.mark.parametrize(
        ("fields", "param", "cause"),
        [
            ({"input": [5, 6]}, "input", "check_embedding_ctx_length=False"),
            ({"input": [[5, 6], [7]]}, "input", "check_embedding_ctx_length=False"),
            ({"input": ""}, "input", "must not be empty"),
            ({"input": []}, "input", "must not be empty"),
            ({"input": ["a", ""]}, "input", "input[1]: it must not be empty"),
            ({"input": ["a", None]}, "input", "input[1]: Input should be a valid string"),
            ({"input": ["a", "b\ud800"]}, "input", "lone surrogate"),
            ({"input": ["a"] * 20_001}, "input", "at most 20000"),
            ({"input": None}, "input", "required"),
            ({"inputs": "a"}, "inputs", "did you mean 'input'"),
            ({"task": "retrieval.query"}, "task", "not supported"),
            ({"\ud800": 1}, "\\ud800", "not supported"),
            ({"encoding_format": "int8"}, "encoding_format", "'base64'"),
            ({"dimensions": 0}, "dimensions", "greater than"),
            ({"dimensions": True}, "dimensions", "integer"),
            ({"dimensions": WIDTH + 1}, None, str(WIDTH)),
            ({"prompt_name": "quer"}, None, "query"),
            ({"model": "reranker"}, "model", "reranker"),
            ({"model": "double"}, "model", "double"),
        ],
        ids=lambda value: ascii(value)[:30],
    )
    def test_refusals(self, post, fields, param, cause):
        error = openai_error(post("/v1/embeddings", **{"input": "a"} | fields), 400)
        assert (error.type, error.param) == ("invalid_request_error", param)
        assert cause in error.message

    def test_models(self, task_server, post):
        listed = ok(task_server.http.get("/v1/models"))
        assert listed["object"] == "list"
        assert {"embedder", "double"} <= {each["id"] for each in listed["data"]}
        assert ok(task_server.http.get("/v1/models/embedder")) in listed["data"]
        for reply in (
            task_server.http.get("/v1/models/embeder"),
            post("/v1/embeddings", model="embeder", input="a"),
        ):
            error = openai_error(reply, 404)
            assert (error.code, "'embedder'" in error.message) == ("model_not_found", True)

    def test_the_router_fails_in_this_form_too(self, task_server):
        assert openai_error(task_server.http.get("/v1/nowhere"), 404).code is None
        assert "GET" in openai_error(task_server.http.get("/v1/embeddings"), 405).message


class TestCohere:
    @pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
    def test_the_best_come_first(self, post, oracle, path):
        found = ok(post(path, model="reranker", query=QUERY, documents=TEXTS, top_n=3))
        results = cohere.RerankReply.model_validate(found).results
        expected = oracle.relevance(QUERY, TEXTS)
        order = np.argsort(-expected)[:3].tolist()
        assert [each.index for each in results] == order
        assert_close(np.array([each.relevance_score for each in results]), expected[order])
        texts = [each.document and each.document.text for each in results]
        assert texts == ([None] * 3 if path == "/v2/rerank" else [TEXTS[i] for i in order])
        tokens = sum(len(oracle.encode("reranker", QUERY, text)) for text in TEXTS)
        assert found["usage"] == {"total_tokens": tokens}

    def test_objects_are_ranked_by_their_text_and_ties_keep_their_order(self, post):
        documents = [{"text": "a", "title": "b"}, "a", {"text": "a"}]
        fields = {"rank_fields": ["text"], "return_documents": False, "top_n": 99}
        results = ok(post("/v1/rerank", query=QUERY, documents=documents, **fields))["results"]
        score = results[0]["relevance_score"]
        assert results == [{"index": index, "relevance_score": score} for index in range(3)]

    def test_only_the_second_version_cuts_by_default(self, post, oracle):
        request = {"query": QUERY, "documents": [LONG * 2]}
        assert post("/v1/rerank", **request).status_code == 400
        assert post("/v2/rerank", **request, truncate=False).status_code == 400
        cut = ok(post("/v1/rerank", **request, truncate=True))["results"][0]["relevance_score"]
        assert ok(post("/v2/rerank", **request))["results"][0]["relevance_score"] == cut
        (short,) = ok(post("/v2/rerank", **request, max_tokens_per_doc=2))["results"]
        assert short["relevance_score"] == pytest.approx(oracle.relevance(QUERY, ["a b"]), 1e-5)

    @pytest.mark.parametrize(
        ("fields", "cause"),
        [
            ({"max_chunks_per_doc": 3}, "'max_chunks_per_doc' is not supported"),
            ({"rank_fields": ["title"]}, "rank_fields"),
            ({"documents": [{"image": "picture.png"}]}, "documents[0]: expected a text"),
            ({"documents": []}, "must not be empty"),
            ({"query": ""}, "must not be empty"),
            ({"top_n": 0}, "top_n"),
            ({"model": "embedder"}, "embedder"),
        ],
    )
    def test_refusals(self, post, fields, cause):
        reply = post("/v1/rerank", **{"query": QUERY, "documents": ["a"]} | fields)
        assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text


class TestTextEmbeddingsInference:
    def test_embed_normalises_and_cuts_by_default(self, post, oracle):
        expected = oracle.vectors([*TEXTS, CUT])
        assert_close(np.array(ok(post("/embed", inputs=[*TEXTS, LONG]))), unit(expected))
        assert_close(np.array(ok(post("/embed", inputs=TEXTS[0], normalize=False))), expected[:1])
        end = " ".join(LONG.split()[2 - MOST_TOKENS :])
        found = ok(post("/embed", inputs=LONG, truncation_direction="Left", dimensions=3))
        assert_close(np.array(found), unit(oracle.vectors([end])[:, :3]))

    def test_embed_takes_the_models_own_ids(self, post, oracle):
        ids, (expected,) = oracle.encode("embedder", QUERY).ids, ok(post("/embed", inputs=QUERY))
        assert ok(post("/embed", inputs=ids)) == [expected]
        assert ok(post("/embed", inputs=[QUERY, ids])) == [expected] * 2

    def test_rerank(self, post, oracle):
        logits = oracle.logits(QUERY, TEXTS)
        order = np.argsort(-logits).tolist()
        raw = ok(post("/rerank", query=QUERY, texts=TEXTS, raw_scores=True, return_text=True))
        assert raw == [
            {"index": i, "score": pytest.approx(logits[i], abs=1e-5), "text": TEXTS[i]}
            for i in order
        ]
        assert ok(post("/rerank", query=QUERY, texts=TEXTS)) == [
            {"index": i, "score": pytest.approx(1 / (1 + np.exp(-logits[i])), 1e-5)} for i in order
        ]

    def test_predict_takes_two_texts_as_one_pair(self, post, oracle):
        def predict(inputs, **fields):
            return ok(post("/predict", model="sentiment", inputs=inputs, parameters={}, **fields))

        assert_labels(predict("a"), oracle.moods("a"))
        assert_labels(predict(["a"]), oracle.moods("a"))
        assert_labels(predict(["a", "b"]), oracle.moods("a", "b"))
        single, pair = predict([["a"], ["b", "c"]])
        assert_labels(single, oracle.moods("a"))
        assert_labels(pair, oracle.moods("b", "c"))
        logits = oracle.run("sentiment", "logits", "a")
        assert_labels(predict("a", raw_scores=True), dict(zip(MOODS, logits, strict=True)))

    def test_tokens_are_placed_in_bytes(self, post, oracle):
        (tokens,) = ok(post("/tokenize", model="embedder", inputs="猫 b", prompt_name="query"))
        assert [each["id"] for each in tokens] == oracle.encode("embedder", "q é 猫 b").ids
        assert [
            tuple(each[k] for k in ("text", "special", "start", "stop")) for each in tokens
        ] == [
            ("[CLS]", True, None, None),
            ("q", False, 0, 1),
            ("é", False, 2, 4),
            ("猫", False, 5, 8),
            ("b", False, 9, 10),
            ("[SEP]", True, None, None),
        ]
        bare = ok(post("/tokenize", model="embedder", inputs=[LONG], add_special_tokens=False))
        assert [each["text"] for each in bare[0]] == LONG.split()

    def test_health_and_info(self, task_server):
        assert task_server.http.get("/health").status_code == 200
        info = ok(task_server.http.get("/info?model=embedder"))
        assert info["model_type"] == {"embedding": {"pooling": "mean"}}
        assert (info["model_id"], info["max_input_length"]) == ("embedder", MOST_TOKENS)
        kind = ok(task_server.http.get("/info?model=sentiment"))["model_type"]["classifier"]
        assert (kind["id2label"]["2"], kind["label2id"][MOODS[2]]) == (MOODS[2], 2)
        assert "reranker" in ok(task_server.http.get("/info?model=reranker"))["model_type"]

    @pytest.mark.parametrize(
        ("path", "fields", "status", "kind", "cause"),
        [
            ("/embed", {"inputs": ""}, 400, "Empty", "empty"),
            ("/embed", {"inputs": []}, 400, "Empty", "empty"),
            ("/embed", {"inputs": [[]]}, 400, "Empty", "empty"),
            ("/embed", {"inputs": LONG, "truncate": False}, 422, "Validation", str(MOST_TOKENS)),
            ("/embed", {"inputs": [10**6]}, 422, "Validation", "1000000"),
            ("/embed", {"inputs": [10**30]}, 422, "Validation", "ids"),
            ("/embed", {"inputs": [[1, "a"]]}, 422, "Validation", "token ids"),
            ("/embed", {"inputs": "\udc00"}, 422, "Validation", "surrogate"),
            ("/embed", {"inputs": "a", "model": "reranker"}, 424, "Backend", "reranker"),
            ("/rerank", {"query": "a", "texts": []}, 400, "Empty", "texts"),
            ("/predict", {"inputs": [], "model": "sentiment"}, 400, "Empty", "inputs"),
            ("/predict", {"inputs": ["a", "b", "c"]}, 422, "Validation", "one pair"),
            ("/predict", {"inputs": "a", "model": "entities"}, 424, "Backend", "entities"),
            ("/predict", {"inputs": "a"}, 400, "Validation", "sentiment"),
        ],
    )
    def test_refusals(self, post, path, fields, status, kind, cause):
        assert cause in tei_error(post(path, **fields), status, kind)


class TestClassify:
    def test_texts(self, post, oracle):
        reply = ok(post("/models/sentiment/classify", input=TEXTS))
        classify.ClassifyReply.model_validate(reply)
        for found, text in zip(reply["results"], TEXTS, strict=True):
            assert_labels(found, oracle.moods(text))
        best = ok(post("/models/sentiment/classify", input=TEXTS[1], top_k=2))
        assert best == {"results": [reply["results"][1][:2]]}

    def test_a_long_text_is_cut_only_if_asked(self, post, oracle):
        assert "64" in refusal(post("/models/sentiment/classify", input=LONG * 2), 400)
        (found,) = ok(post("/models/sentiment/classify", input=LONG * 2, truncate=True))["results"]
        assert_labels(found, oracle.moods(" ".join((LONG * 2).split()[:62])))

    def test_entities_are_placed_in_characters(self, post):
        text = "\U0001f408 猫 " + " ".join("abcdefghij")
        (found,) = ok(post("/models/entities/classify", input=text))["results"]
        assert found
        assert [text[each["start"] : each["end"]] for each in found] == [e["text"] for e in found]
        assert [each["start"] for each in found] == sorted(each["start"] for each in found)

    def test_images_come_as_the_body_or_in_a_form(self, task_server):
        def send(query="", **body):
            return ok(task_server.http.post(f"/models/pictures/classify{query}", **body))["results"]

        images = [picture(0), picture(1, "JPEG")]
        alone = [send(content=image)[0] for image in images]
        assert alone[0] != alone[1]
        assert sorted(each["label"] for each in alone[0]) == ANIMALS
        assert send("?top_k=2", content=images[0]) == [alone[0][:2]]
        form = send(files=[("image", image) for image in images], data={"top_k": 3})
        for found, expected in zip(form, alone, strict=True):
            assert_labels(found, {each["label"]: each["score"] for each in expected[:3]})

    @pytest.mark.parametrize(
        ("path", "body", "cause"),
        [
            ("pictures/classify", {"content": picture()[:90]}, "image"),
            ("pictures/classify", {"content": b"not one"}, "image"),
            ("pictures/classify", {"content": b""}, "takes images"),
            ("pictures/classify", {"json": {"input": "picture.png"}}, "takes images"),
            ("pictures/classify", {"files": {"top_k": b"2"}}, "no image"),
            ("pictures/classify", {"files": {"a": picture(), "top_k": b"0"}}, "top_k"),
            (
                "pictures/classify",
                {"content": b"-", "headers": {"content-type": "multipart/x"}},
                "boundary",
            ),
            ("pictures/classify?top_k=0", {"content": picture()}, "top_k"),
            ("pictures/classify?topk=1", {"content": picture()}, "did you mean 'top_k'"),
            ("sentiment/classify", {"content": picture()}, "takes texts"),
            ("sentiment/classify", {"json": ["a"]}, "expected a JSON object"),
            ("embedder/classify", {"json": {"input": "a"}}, "embedder"),
            ("double/classify", {"json": {"input": "a"}}, "double"),
        ],
    )
    def test_refusals(self, task_server, path, body, cause):
        assert cause in refusal(task_server.http.post(f"/models/{path}", **body), 400)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("path", ["/v1/embeddings", "/models/sentiment/classify"])
def test_a_body_may_be_as_an_editor_saved_it(task_server, post, path, encoding):
    text = '\r\n{"input": ["input", "café \U0001f408"]}\r\n'
    reply = task_server.http.post(path, content=text.encode(encoding))
    assert ok(reply) == ok(post(path, **json.loads(text)))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"input": "caf\xe9"}', "utf-8"),
        (b'\xff\xfe{\0"', "utf-16"),
        (b'{"input": "a", "input": "b"}', "twice"),
        (b'{"input": ["a",]}', "no comma after the last"),
        (b'{"input": "a', "cut off"),
        (b'{"input": %b}' % (b"[" * 5000 + b"]" * 5000), "nested too deeply"),
        (b'{"input": "a", "dimensions": NaN}', "dimensions"),
        (b"", "empty body"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_json_is_explained(task_server, body, cause):
    assert cause in openai_error(task_server.http.post("/v1/embeddings", content=body), 400).message


def test_every_openapi_example_works(task_server):
    tried = set()
    for path, methods in task_server.http.get("/openapi.json").json()["paths"].items():
        if path in TASK_PATHS and (body := methods.get("post", {}).get("requestBody")):
            # Several of this server's models fit these two.
            more = {"model": "sentiment"} if path in ("/predict", "/tokenize") else {}
            example = body["content"]["application/json"]["example"] | more
            ok(task_server.http.post(path.format(name="sentiment"), json=example))
            tried.add(path)
    assert tried == TASK_PATHS - {"/info"}
