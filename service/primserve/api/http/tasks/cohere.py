"""Cohere's routes for reranking. Jina and vLLM speak the first version too."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, Field

from primserve.api.http import openapi
from primserve.api.http.tasks.exchange import respond
from primserve.api.http.tasks.fields import (
    TRUNCATE_HELP,
    Count,
    Inputs,
    TaskBody,
    Text,
    best_first,
)
from primserve.api.http.tasks.json_body import json_as
from primserve.serving.served import ServedModel
from primserve.tasks.requests import Rerank, Scores


class CohereFailure(BaseModel):
    message: str
    error: str = Field(description="The same, where the plain routes have it")


router = APIRouter(tags=["Cohere and Jina"], responses=openapi.failures(CohereFailure))


class Document(BaseModel):
    text: str


def _text_of(document: object) -> object:
    if isinstance(document, dict):
        if "text" not in document or "image" in document:
            raise ValueError("expected a text, or an object with a `text` and no image")
        return document["text"]
    return document


class RerankRequest(TaskBody):
    query: Text
    documents: Inputs[
        Annotated[Text, BeforeValidator(_text_of, json_schema_input_type=str | Document)]
    ]
    top_n: Count | None = None
    return_documents: bool = True
    rank_fields: tuple[Literal["text"]] = ("text",)
    max_tokens_per_doc: Count | None = Field(default=None, description="Cut each document to this")
    truncate: bool | None = Field(default=None, description=TRUNCATE_HELP)

    def task(self) -> Rerank:
        return Rerank(
            self.query,
            self.documents,
            max_tokens_per_document=self.max_tokens_per_doc,
            truncate=self.truncate,
        )

    def reply(self, served: ServedModel, result: Scores) -> object:
        return {
            "model": self.model or served.name,
            "results": (
                {"index": index, "relevance_score": score}
                | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
                for index, score in best_first(result.scores, self.top_n)
            ),
            "usage": {"total_tokens": result.tokens},
        }


class RerankV2Request(RerankRequest):
    return_documents: bool = False
    max_tokens_per_doc: Count = Field(default=4096, description="Cut each document to this")
    truncate: bool = Field(default=True, description=TRUNCATE_HELP)
    priority: int | None = Field(default=None, description="Ignored")


class RankedDocument(BaseModel):
    index: int
    relevance_score: float = Field(description="From 0 to 1")
    document: Document | None = None


class RerankUsage(BaseModel):
    total_tokens: int


class RerankReply(BaseModel):
    model: str
    results: list[RankedDocument] = Field(description="Best first")
    usage: RerankUsage


_EXAMPLE = {"query": "What do cats eat?", "documents": ["It rains.", "Cats eat fish."]}


@router.post(
    "/v1/rerank",
    response_model=RerankReply,
    openapi_extra=openapi.body(openapi.schema_of(RerankRequest), _EXAMPLE),
)
async def rerank_v1(request: Request) -> Response:
    """Orders documents by how well each answers the query."""
    return await respond(request, json_as(RerankRequest))


@router.post(
    "/v2/rerank",
    response_model=RerankReply,
    openapi_extra=openapi.body(openapi.schema_of(RerankV2Request), _EXAMPLE),
)
async def rerank_v2(request: Request) -> Response:
    """The same, but it cuts long documents and does not send them back."""
    return await respond(request, json_as(RerankV2Request))
