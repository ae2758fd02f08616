"""The stock clients of each protocol, given only the server's address."""

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from langchain_openai.embeddings import base as langchain_embeddings

from tests.api.task_models import CUT, LONG, TEXTS, unit
from tests.support import assert_close


@pytest.fixture
def client(task_server):
    with openai.OpenAI(base_url=f"{task_server.url}/v1", api_key="none") as made:
        yield made


def test_openai(client, oracle):
    assert "embedder" in [model.id for model in client.models.list()]
    assert client.models.retrieve("embedder").id == "embedder"
    for options in {}, {"encoding_format": "float"}:  # the client asks for base64 by itself
        reply = client.embeddings.create(model="embedder", input=TEXTS, **options)
        assert_close(np.array([each.embedding for each in reply.data]), oracle.vectors(TEXTS))
    cut = client.embeddings.create(
        model="embedder", input=LONG, dimensions=4, extra_body={"truncate": True}
    )
    assert_close(np.array(cut.data[0].embedding), unit(oracle.vectors([CUT])[0, :4]))


def test_openai_reads_our_errors(client):
    with pytest.raises(openai.NotFoundError) as unknown:
        client.embeddings.create(model="text-embedding-3-small", input="a")
    assert (unknown.value.code, unknown.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError) as long:
        client.embeddings.create(model="embedder", input=LONG)
    assert long.value.code == "context_length_exceeded"


def test_langchain_is_told_what_to_set(task_server, oracle, monkeypatch):
    # tiktoken would download its vocabulary, so LangChain gets one of single bytes.
    tiktoken = langchain_embeddings.tiktoken
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)

    options = {"model": "embedder", "base_url": f"{task_server.url}/v1", "api_key": "none"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**options).embed_documents(TEXTS)
    embeddings = OpenAIEmbeddings(**options, check_embedding_ctx_length=False)
    assert_close(np.array(embeddings.embed_documents(TEXTS)), oracle.vectors(TEXTS))
    assert_close(np.array(embeddings.embed_query(TEXTS[0])), oracle.vectors(TEXTS)[0])


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere(task_server, oracle, kind):
    with kind("none", base_url=task_server.url) as client:
        results = client.rerank(model="reranker", query="a", documents=TEXTS, top_n=2).results
        with pytest.raises(cohere.NotFoundError, match="unknown model"):
            client.rerank(model="rerank-v3.5", query="a", documents=TEXTS)
    expected = oracle.relevance("a", TEXTS)
    assert [each.index for each in results] == np.argsort(-expected)[:2].tolist()
    assert [each.relevance_score for each in results] == pytest.approx(
        -np.sort(-expected)[:2], 1e-5
    )


def test_hugging_faces_client(task_server, oracle):
    with InferenceClient(f"{task_server.url}/embed", token="none") as client:
        assert_close(client.feature_extraction(TEXTS), unit(oracle.vectors(TEXTS)))
        found = client.feature_extraction("a", normalize=False, prompt_name="query")
    assert_close(found, oracle.vectors(["q é a"]))
