"""The parts of the OpenAPI file that FastAPI cannot derive from a route's signature."""

import re
from typing import Annotated, Any

from fastapi import Depends, Path, Request
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from primserve.api.codecs.plain import NPY, NPZ
from primserve.api.codecs.v2 import InferenceRequest
from primserve.api.http.infer import TEMPLATES
from primserve.api.service import Service
from primserve.serving.core import Core


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _core(request: Request) -> Core:
    return (await _service(request)).core


def name_like(example: str) -> Any:
    return Path(openapi_examples={example: {"value": example}})


TheService = Annotated[Service, Depends(_service)]
TheCore = Annotated[Core, Depends(_core)]
ModelName = Annotated[str, name_like("digits")]
# The examples change a model of their own, and leave `digits` alone.
UploadName = Annotated[str, name_like("relu")]


class Failure(BaseModel):
    error: str


class Outputs(BaseModel):
    outputs: dict[str, Any]


def failures(form: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    return {"default": {"model": form, "description": "Failure"}}


FAILURES = failures(Failure)

_ZERO = (
    [0, 0, 12, 16, 16, 12, 0, 0],
    *[[0, 8, 16, 0, 0, 16, 8, 0]] * 6,
    [0, 0, 12, 16, 16, 12, 0, 0],
)
_PLAIN_EXAMPLE = {"inputs": {"image": [[_ZERO]]}}
_V2_EXAMPLE = {
    "inputs": [{"name": "image", "datatype": "FP32", "shape": [1, 1, 8, 8], "data": [[_ZERO]]}],
    "outputs": [{"name": "probabilities", "parameters": {"classification": 3}}],
}
NETWORK_EXAMPLE = {
    "format": 1,
    "inputs": [{"name": "x", "dtype": "f32", "shape": ["batch", 4]}],
    "ops": [{"op": "ReLU", "inputs": ["x"], "outputs": ["y"]}],
    "outputs": ["y"],
}

PLAIN_INFER, *_V2_INFER = TEMPLATES
V2_TAG = "Open Inference Protocol"
BINARY = {"type": "string", "format": "binary"}
_REFERENCE = "#/components/schemas/{model}"


# The models that `schema_of` has referred to, which `complete` defines.
_REFERRED: dict[type[BaseModel], None] = {}


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    _REFERRED[model] = None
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


def path_parameter(name: str, example: str) -> dict[str, Any]:
    return {
        "name": name,
        "in": "path",
        "required": True,
        "schema": {"type": "string"},
        "example": example,
    }


def _inference(
    path: str, tag: str, description: str, request: dict[str, Any], replies: dict[str, Any]
) -> dict[str, Any]:
    examples = {"name": "digits", "version": "1"}
    failure = {"application/json": {"schema": schema_of(Failure)}}
    operation = {
        "tags": [tag],
        "summary": "Infer",
        "description": description,
        "operationId": re.sub(r"\W", "_", f"infer{path}"),
        "parameters": [
            path_parameter(n, each) for n, each in examples.items() if f"{{{n}}}" in path
        ],
        "responses": {
            "200": {
                "description": "The outputs",
                "content": {t: {"schema": s} for t, s in replies.items()},
            },
            "default": {"description": "Failure", "content": failure},
        },
    }
    return {path: {"post": operation | request}}


def _inference_paths() -> dict[str, Any]:
    """FastAPI does not see these routes, which are plain ASGI."""
    files = {NPY: BINARY, NPZ: BINARY}
    inputs = {
        "type": "object",
        "required": ["inputs"],
        "properties": {"inputs": {"type": "object"}},
    }
    paths = _inference(
        PLAIN_INFER,
        "models",
        "Runs the model on tensors given as nested lists, or as a NumPy file.",
        body(inputs, _PLAIN_EXAMPLE, files),
        {"application/json": schema_of(Outputs), **files},
    )
    for path in _V2_INFER:
        paths |= _inference(
            path,
            V2_TAG,
            "Runs the model. Binary tensors may follow the JSON, and the body may be compressed.",
            body(schema_of(InferenceRequest), _V2_EXAMPLE),
            {"application/json": {"type": "object"}, "application/octet-stream": BINARY},
        )
    return paths


def complete(document: dict[str, Any]) -> dict[str, Any]:
    document["paths"] |= _inference_paths()
    _, schemas = models_json_schema(
        [(model, "validation") for model in _REFERRED], ref_template=_REFERENCE
    )
    document["components"]["schemas"] |= schemas["$defs"]
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{}, {"key": []}]
    return document
