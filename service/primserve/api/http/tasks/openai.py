"""OpenAI's routes for models and embeddings."""

import base64
import time
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, Field

from primserve.api.http import openapi
from primserve.api.http.openapi import ModelName, TheCore
from primserve.api.http.tasks.exchange import respond
from primserve.api.http.tasks.fields import TRUNCATE_HELP, Count, TaskBody, Texts
from primserve.api.http.tasks.json_body import json_as
from primserve.native import Array
from primserve.serving.served import ServedModel
from primserve.tasks.requests import Embed, Embeddings

# A model's files need not say when it was made, so all are as old as the server.
_STARTED = int(time.time())


class OpenAIError(BaseModel):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None


class OpenAIFailure(BaseModel):
    error: OpenAIError


router = APIRouter(prefix="/v1", tags=["OpenAI"], responses=openapi.failures(OpenAIFailure))


def _refuse_token_ids(value: object) -> object:
    """The ids of another tokenizer are mostly valid ones of ours, and would give wrong vectors."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if type(first) is int and first is not value:
        raise ValueError(
            "expected text, got token ids, which may be another tokenizer's. In LangChain, set "
            "check_embedding_ctx_length=False. POST /embed takes this model's own ids"
        )
    return value


class EmbeddingsRequest(TaskBody):
    input: Annotated[Texts, BeforeValidator(_refuse_token_ids)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = Field(
        default=None, description="Keep the first so many values, and then normalise"
    )
    prompt_name: str | None = Field(default=None, description="One of the model's prompts")
    truncate: bool | None = Field(default=None, description=TRUNCATE_HELP)
    user: str | None = Field(default=None, description="Ignored")

    def task(self) -> Embed:
        normalize = True if self.dimensions else None
        return Embed(
            self.input, self.prompt_name, self.dimensions, normalize, truncate=self.truncate
        )

    def reply(self, served: ServedModel, result: Embeddings) -> object:
        return {
            "object": "list",
            "data": (
                {"object": "embedding", "index": index, "embedding": self._encode(vector)}
                for index, vector in enumerate(result.vectors)
            ),
            "model": self.model or served.name,
            "usage": {"prompt_tokens": result.tokens, "total_tokens": result.tokens},
        }

    def _encode(self, vector: Array) -> Array | str:
        if self.encoding_format == "float":
            return vector
        return base64.b64encode(vector.astype("<f4", copy=False).tobytes()).decode()


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="Numbers, or base64 of little-endian f32")


class EmbeddingsUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: EmbeddingsUsage


class ListedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = _STARTED
    owned_by: str = "primserve"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ListedModel]


_EXAMPLE = {"input": ["A man is eating.", "A cat sleeps."]}


@router.post(
    "/embeddings",
    response_model=EmbeddingsReply,
    openapi_extra=openapi.body(openapi.schema_of(EmbeddingsRequest), _EXAMPLE),
)
async def embeddings(request: Request) -> Response:
    """A vector for each text, pooled and normalised as the model's folder says."""
    return await respond(request, json_as(EmbeddingsRequest))


@router.get("/models")
async def list_models(core: TheCore) -> ModelList:
    """Those that are serving."""
    entries = core.repository.entries.values()
    return ModelList(data=[ListedModel(id=entry.name) for entry in entries if entry.versions])


@router.get("/models/{name:path}")
async def retrieve_model(core: TheCore, name: ModelName) -> ListedModel:
    return ListedModel(id=core.repository.find(name).name)
