"""The routes by which text-embeddings-inference tells of its health and its model."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

import primserve
from primserve import native
from primserve.api.http.failures import failure
from primserve.api.http.openapi import TheCore, TheService
from primserve.api.http.tasks import tei
from primserve.api.http.tasks.fields import MOST_INPUTS
from primserve.api.http.v2_routes import why_not_ready
from primserve.serving.errors import RequestError
from primserve.tasks.requests import TaskInfo, Tokenize

router = APIRouter(tags=tei.router.tags, responses=tei.router.responses)

_POOLING_NAMES = {"lasttoken": "last_token"}
_TYPE_NAMES = {"f32": "float32", "bf16": "bfloat16"}


class Info(BaseModel):
    model_id: str
    model_sha: None = None
    model_dtype: str | None = Field(description="None for a model that has not been compiled yet")
    served_model_name: str
    model_type: dict[str, dict[str, Any]]
    max_concurrent_requests: int
    max_input_length: int | None
    max_batch_tokens: int
    max_batch_requests: None = None
    max_client_batch_size: int = MOST_INPUTS
    auto_truncate: bool = True
    tokenization_workers: int = 1
    version: str = primserve.__version__
    sha: str
    docker_label: None = None


def _model_type(task: TaskInfo) -> dict[str, dict[str, Any]]:
    if task.kind == "embedding":
        return {"embedding": {"pooling": "+".join(_POOLING_NAMES.get(p, p) for p in task.pooling)}}
    labels = {
        "id2label": {str(index): label for index, label in enumerate(task.labels)},
        "label2id": {label: index for index, label in enumerate(task.labels)},
    }
    return {"reranker" if task.kind == "reranking" else "classifier": labels}


@router.get("/health", response_class=Response)
@router.head("/health", include_in_schema=False)
async def health(service: TheService, request: Request) -> Response:
    """200 with no body if `/v2/health/ready` would say so, and otherwise 503."""
    if reason := why_not_ready(service, request.headers):
        return failure("/health", 503, RequestError(503, reason))
    return Response()


@router.get("/info")
async def info(
    core: TheCore,
    model: Annotated[str | None, Query(description="Needed if several models take text")] = None,
) -> Info:
    served = core.find_for(Tokenize, model)
    assert served.task_info
    precision = served.precision
    return Info(
        model_id=served.hub_id or served.name,
        model_dtype=precision and _TYPE_NAMES.get(precision, precision),
        served_model_name=served.name,
        model_type=_model_type(served.task_info),
        max_concurrent_requests=core.settings.max_queue_requests,
        max_input_length=served.task_info.max_tokens,
        max_batch_tokens=core.settings.max_batch_tokens,
        sha=native.version().hash,
    )
