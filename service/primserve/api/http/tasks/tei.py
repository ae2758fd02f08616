"""The routes of text-embeddings-inference, which serves one model and so names none."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, TypeAdapter, WithJsonSchema
from pydantic_core import PydanticKnownError

from primserve.api.http import openapi
from primserve.api.http.tasks import cohere
from primserve.api.http.tasks.exchange import Call, respond
from primserve.api.http.tasks.fields import (
    TRUNCATE_HELP,
    Count,
    Inputs,
    TaskBody,
    Text,
    Texts,
    as_list,
    best_first,
)
from primserve.api.http.tasks.json_body import json_as, read_fields, validate
from primserve.ledger import Charge
from primserve.serving.served import ServedModel
from primserve.tasks.requests import (
    Classify,
    Direction,
    Embed,
    Embeddings,
    Labels,
    Rerank,
    Scores,
    Token,
    Tokenize,
)


class TeiFailure(BaseModel):
    error: str
    error_type: Literal["Empty", "Validation", "Backend", "Overloaded", "Unhealthy"]


router = APIRouter(tags=["text-embeddings-inference"], responses=openapi.failures(TeiFailure))


def _in_lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


class _Truncating(TaskBody):
    truncate: bool = Field(default=True, description=TRUNCATE_HELP)
    truncation_direction: Annotated[Direction | None, BeforeValidator(_in_lower_case)] = None


def _as_batch(inputs: object) -> object:
    """One text, or one text's token ids, becomes a batch of one."""
    is_ids = isinstance(inputs, list) and inputs and type(inputs[0]) is int
    return [inputs] if is_ids or isinstance(inputs, str) else inputs


def _text_or_ids(value: Any) -> Any:
    if isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} <= {int}):
        if not value:
            raise PydanticKnownError("string_too_short", {"min_length": 1})
        return value
    raise ValueError("expected a text, or a list of token ids")


class EmbedRequest(_Truncating):
    inputs: Annotated[
        Inputs[Annotated[str | list[int], PlainValidator(_text_or_ids)]],
        BeforeValidator(_as_batch, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ]
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: Count | None = None

    def task(self) -> Embed:
        return Embed(
            self.inputs,
            self.prompt_name,
            self.dimensions,
            self.normalize,
            truncate=self.truncate,
            direction=self.truncation_direction,
        )

    def reply(self, served: ServedModel, result: Embeddings) -> object:
        return iter(result.vectors)


class RankRequest(_Truncating):
    query: Text
    texts: Inputs[Text]
    raw_scores: bool = Field(default=False, description="Logits, in place of scores from 0 to 1")
    return_text: bool = False

    def task(self) -> Rerank:
        return Rerank(
            self.query,
            self.texts,
            self.raw_scores,
            truncate=self.truncate,
            direction=self.truncation_direction,
        )

    def reply(self, served: ServedModel, result: Scores) -> object:
        return (
            {"index": index, "score": score}
            | ({"text": self.texts[index]} if self.return_text else {})
            for index, score in best_first(result.scores)
        )


@dataclass(frozen=True)
class _ClassifyText(Classify):
    """This protocol knows neither entities nor images."""

    kinds = ("text-classification", "reranking")  # type: ignore[assignment]
    verb = "classify whole texts"


_TextOrPair = Annotated[list[Text], Field(min_length=1, max_length=2)]
_PREDICT_INPUTS = TypeAdapter(Text | _TextOrPair | Inputs[_TextOrPair]).json_schema()


class PredictRequest(_Truncating):
    inputs: Annotated[Inputs[_TextOrPair], WithJsonSchema(_PREDICT_INPUTS)]
    raw_scores: bool = Field(default=False, description="Logits, in place of probabilities")

    def task(self) -> Classify:
        return _ClassifyText(
            [each[0] if len(each) == 1 else tuple(each) for each in self.inputs],
            raw_scores=self.raw_scores,
            truncate=self.truncate,
            direction=self.truncation_direction,
        )

    def reply(self, served: ServedModel, result: Labels) -> object:
        return iter(result.results)


def _as_batch_of_one(inputs: object) -> object:
    if isinstance(inputs, list) and len(inputs) > 2:
        raise ValueError('a list of texts is one pair; write a batch as [["a"], ["b"], ["c"]]')
    return [as_list(inputs)] if inputs != [] else inputs


class _PredictOneRequest(PredictRequest):
    """A text, or a list of two that is one pair. Its labels are not nested in a further list."""

    inputs: Annotated[Inputs[_TextOrPair], BeforeValidator(_as_batch_of_one)]

    def reply(self, served: ServedModel, result: Labels) -> object:
        return iter(result.results[0])


class TokenizeRequest(TaskBody):
    inputs: Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None

    def task(self) -> Tokenize:
        return Tokenize(self.inputs, self.add_special_tokens, self.prompt_name)

    def reply(self, served: ServedModel, result: list[list[Token]]) -> object:
        return iter(result)


class Rank(BaseModel):
    index: int
    score: float
    text: str | None = None


class Prediction(BaseModel):
    label: str
    score: float


class SimpleToken(BaseModel):
    id: int
    text: str
    special: bool
    start: int | None = Field(description="In UTF-8 bytes of the prompt and the text")
    stop: int | None


@router.post(
    "/embed",
    response_model=list[list[float]],
    openapi_extra=openapi.body(openapi.schema_of(EmbedRequest), {"inputs": "A cat sleeps."}),
)
async def embed(request: Request) -> Response:
    """A vector for each text, in a list even if there is one."""
    return await respond(request, json_as(EmbedRequest))


def _read_rerank(body: bytes, charge: Charge) -> Call:
    fields = read_fields(body, charge)
    if "documents" in fields:
        return validate(cohere.RerankRequest, fields)
    return validate(RankRequest, fields)


@router.post(
    "/rerank",
    response_model=list[Rank],
    openapi_extra=openapi.body(
        openapi.schema_of(RankRequest),
        {"query": "What do cats eat?", "texts": ["It rains.", "Cats eat fish."]},
    ),
)
async def rerank(request: Request) -> Response:
    """Best first. With `documents` in place of `texts` it is `/v1/rerank`, as vLLM has it."""
    return await respond(request, _read_rerank)


def _read_predict(body: bytes, charge: Charge) -> Call:
    fields = read_fields(body, charge)
    inputs = fields.get("inputs")
    is_batch = isinstance(inputs, list) and inputs and isinstance(inputs[0], list)
    return validate(PredictRequest if is_batch else _PredictOneRequest, fields)


@router.post(
    "/predict",
    response_model=list[Prediction] | list[list[Prediction]],
    openapi_extra=openapi.body(
        openapi.schema_of(PredictRequest), {"inputs": [["A fine film."], ["A dull film."]]}
    ),
)
async def predict(request: Request) -> Response:
    """Labels, best first. `inputs` is a text, a pair, or a batch of lists of one or two texts."""
    return await respond(request, _read_predict)


@router.post(
    "/tokenize",
    response_model=list[list[SimpleToken]],
    openapi_extra=openapi.body(openapi.schema_of(TokenizeRequest), {"inputs": "A cat sleeps."}),
)
async def tokenize(request: Request) -> Response:
    return await respond(request, json_as(TokenizeRequest))
