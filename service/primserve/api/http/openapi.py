"""The parts of the OpenAPI file that FastAPI cannot derive from a route's signature."""

from typing import Annotated, Any

from fastapi import Depends, Path, Request
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from primserve.api.codecs.v2 import InferenceRequest
from primserve.formats.network_schema import Network
from primserve.serving.core import Core


async def _core(request: Request) -> Core:
    core: Core = request.app.state.core
    return core


def name_like(example: str) -> Any:
    return Path(openapi_examples={example: {"value": example}})


TheCore = Annotated[Core, Depends(_core)]
ModelName = Annotated[str, name_like("digits")]
# The examples change a model of their own, and leave `digits` alone.
UploadName = Annotated[str, name_like("relu")]


class Failure(BaseModel):
    error: str


FAILURES: dict[int | str, dict[str, Any]] = {
    "default": {"model": Failure, "description": "Failure"}
}

_ZERO = (
    [0, 0, 12, 16, 16, 12, 0, 0],
    *[[0, 8, 16, 0, 0, 16, 8, 0]] * 6,
    [0, 0, 12, 16, 16, 12, 0, 0],
)
PLAIN_EXAMPLE = {"inputs": {"image": [[_ZERO]]}}
V2_EXAMPLE = {
    "inputs": [{"name": "image", "datatype": "FP32", "shape": [1, 1, 8, 8], "data": [[_ZERO]]}],
    "outputs": [{"name": "probabilities", "parameters": {"classification": 3}}],
}
NETWORK_EXAMPLE = {
    "format": 1,
    "inputs": [{"name": "x", "dtype": "f32", "shape": ["batch", 4]}],
    "ops": [{"op": "ReLU", "inputs": ["x"], "outputs": ["y"]}],
    "outputs": ["y"],
}

BINARY = {"type": "string", "format": "binary"}
_REFERENCE = "#/components/schemas/{model}"


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    return {"$ref": _REFERENCE.format(model=model.__name__)}


def body(
    schema: dict[str, Any],
    example: Any,
    others: dict[str, Any] | None = None,
    required: bool = True,
) -> dict[str, Any]:
    """Describes a body that its route reads by itself: JSON, or one of `others` by media type."""
    content = {"application/json": {"schema": schema, "example": example}}
    content |= {media_type: {"schema": each} for media_type, each in (others or {}).items()}
    return {"requestBody": {"required": required, "content": content}}


def complete(document: dict[str, Any]) -> dict[str, Any]:
    _, schemas = models_json_schema(
        [(Network, "validation"), (InferenceRequest, "validation")], ref_template=_REFERENCE
    )
    document["components"]["schemas"] |= schemas["$defs"]
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{}, {"key": []}]
    return document
