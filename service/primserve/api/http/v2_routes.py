"""The routes of the Open Inference Protocol."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse

from primserve.api import v2_calls
from primserve.api.codecs.v2 import InferenceRequest
from primserve.api.http import openapi
from primserve.api.http.model_upload import chunks_of
from primserve.api.http.openapi import ModelName, TheCore, UploadName
from primserve.api.v2_calls import Document
from primserve.errors import InputError
from primserve.serving.errors import RequestError
from primserve.tensors import json_tensors

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])
_OBJECT = {"type": "object"}

# Room for any model configuration.
_LONGEST_OPTIONS = 2**20


async def _version(request: Request) -> str:
    return str(request.path_params.get("version", ""))


_Version = Annotated[str, Depends(_version)]
_VERSION_PARAMETER = {
    "name": "version",
    "in": "path",
    "required": True,
    "schema": {"type": "string"},
    "example": "1",
}


def _model_route(method: str, suffix: str, **extra: Any) -> Callable[[_Endpoint], _Endpoint]:
    """Registers a route for a model, and another for one version of it."""

    def register(endpoint: _Endpoint) -> _Endpoint:
        for prefix, more in ("", {}), ("/versions/{version}", {"parameters": [_VERSION_PARAMETER]}):
            path = f"/models/{{name}}{prefix}{suffix}"
            router.add_api_route(path, endpoint, methods=[method], openapi_extra=extra | more)
        return endpoint

    return register


@router.get("/health/live")
async def live() -> Document:
    return {"live": True}


@router.get("/health/ready")
async def ready(core: TheCore) -> Response:
    """503, with the reason, unless all the models that the server started with are serving."""
    if reason := core.why_not_ready():
        return JSONResponse({"ready": False, "error": reason}, 503)
    return JSONResponse({"ready": True})


@router.get("")
async def server_metadata() -> Document:
    return v2_calls.server_metadata()


@router.get("/models/stats")
async def all_statistics(core: TheCore) -> Document:
    return v2_calls.model_statistics(core, "", "")


@_model_route("GET", "")
async def model_metadata(core: TheCore, name: ModelName, version: _Version) -> Document:
    return v2_calls.model_metadata(core, name, version)


@_model_route("GET", "/ready")
async def model_ready(core: TheCore, name: ModelName, version: _Version) -> Response:
    try:
        core.repository.find(name, version)
    except RequestError as error:
        return JSONResponse({"name": name, "ready": False, "error": str(error)}, error.status)
    return JSONResponse({"name": name, "ready": True})


@_model_route("GET", "/config")
async def model_config(core: TheCore, name: ModelName, version: _Version) -> Document:
    return v2_calls.model_config(core, name, version)


@_model_route("GET", "/stats")
async def model_statistics(core: TheCore, name: ModelName, version: _Version) -> Document:
    return v2_calls.model_statistics(core, name, version)


@_model_route(
    "POST", "/infer", **openapi.body(openapi.schema_of(InferenceRequest), openapi.V2_EXAMPLE)
)
async def model_infer(name: ModelName) -> None:
    """Runs the model. Binary tensors may follow the JSON, and the body may be compressed."""
    # Here for its description: `Front` takes these requests to `http.infer`.


async def _options(core: TheCore, request: Request, may_upload: bool = False) -> Document:
    """The JSON of a repository call. A long one is read only from a caller who may upload."""
    chunks, size = [], 0
    async for chunk in chunks_of(request, core.settings):
        chunks.append(chunk)
        if (size := size + len(chunk)) > _LONGEST_OPTIONS:
            if not may_upload:
                raise RequestError(413, f"expected at most {_LONGEST_OPTIONS} bytes of options")
            core.access.check_change(request.headers)
    text = b"".join(chunks) or b"{}"
    return await core.aside(json_tensors.read_object, text, core.settings.max_json_depth)


@router.post("/repository/index", openapi_extra=openapi.body(_OBJECT, {"ready": True}, None, False))
async def repository_index(core: TheCore, request: Request) -> list[Document]:
    options = await _options(core, request)
    return await v2_calls.repository_index(core, options.get("ready") is True)


def _load_parameters(options: Document) -> Document:
    parameters = options.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InputError("parameters: expected an object")
    for key, value in parameters.items():
        if key.startswith(v2_calls.FILE_PREFIX):
            try:
                parameters[key] = base64.b64decode(value)
            except (TypeError, ValueError):
                raise InputError(f"parameter {key!r}: expected a file in base64") from None
    return parameters


@router.post(
    "/repository/models/{name:path}/load", openapi_extra=openapi.body(_OBJECT, {}, None, False)
)
async def load_model(core: TheCore, name: ModelName, request: Request) -> Document:
    """Loads from the repository, or from parameters such as `file:1/model.onnx` in base64."""
    core.access.check_load(request.headers)
    parameters = await core.aside(_load_parameters, await _options(core, request, may_upload=True))
    entry = await v2_calls.load_model(core, request.headers, name, parameters)
    return {"name": name, "persisted": entry.persisted, "note": entry.note}


@router.post("/repository/models/{name:path}/unload")
async def unload_model(core: TheCore, name: UploadName, request: Request) -> Document:
    await v2_calls.unload_model(core, request.headers, name)
    return {"name": name}
