"""The routes of the Open Inference Protocol."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse

from primserve.api import v2_calls
from primserve.api.access import Headers
from primserve.api.http import openapi
from primserve.api.http.model_upload import uploader
from primserve.api.http.openapi import ModelName, TheCore, TheService, UploadName
from primserve.api.service import Service
from primserve.api.v2_calls import Document
from primserve.errors import InputError
from primserve.ledger import Charge
from primserve.serving.errors import RequestError
from primserve.tensors.json_reader import FILE_PREFIX, read_object
from primserve.tensors.json_spans import StringSpan

router = APIRouter(prefix="/v2", tags=[openapi.V2_TAG])

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])
_OBJECT = {"type": "object"}

# Room for any model configuration.
_LONGEST_OPTIONS = 2**20


async def _version(request: Request) -> str:
    return str(request.path_params.get("version", ""))


_Version = Annotated[str, Depends(_version)]
_VERSION_PARAMETER = openapi.path_parameter("version", "1")


def _model_route(suffix: str) -> Callable[[_Endpoint], _Endpoint]:
    """Registers a route for a model, and another for one version of it."""

    def register(endpoint: _Endpoint) -> _Endpoint:
        for prefix, more in ("", {}), ("/versions/{version}", {"parameters": [_VERSION_PARAMETER]}):
            path = f"/models/{{name}}{prefix}{suffix}"
            router.add_api_route(path, endpoint, openapi_extra=more)
        return endpoint

    return register


@router.get("/health/live")
async def live() -> Document:
    return {"live": True}


def why_not_ready(service: Service, headers: Headers) -> str | None:
    """A caller without a key is told neither names nor paths."""
    core = service.core
    reason = core.why_not_ready()
    if not reason or core.stopping or service.access.knows_caller(headers):
        return reason
    states = {core.repository.entry(name).state for name in core.unready_models()}
    what = "is loading" if "loading" in states else "has failed to load"
    return f"a model {what}; send a key to see more"


@router.get("/health/ready")
async def ready(service: TheService, request: Request) -> Response:
    """503, with the reason, unless all the models that the server started with are serving."""
    if reason := why_not_ready(service, request.headers):
        return JSONResponse({"ready": False, "error": reason}, 503)
    return JSONResponse({"ready": True})


@router.get("")
@router.get("/", include_in_schema=False)
async def server_metadata() -> Document:
    return v2_calls.server_metadata()


@router.get("/models/stats")
async def all_statistics(core: TheCore) -> Document:
    return v2_calls.model_statistics(core, "", "")


@_model_route("")
async def model_metadata(core: TheCore, name: ModelName, version: _Version) -> Document:
    return v2_calls.model_metadata(core, name, version)


@_model_route("/ready")
async def model_ready(core: TheCore, name: ModelName, version: _Version) -> Response:
    try:
        core.repository.find(name, version)
    except RequestError as error:
        return JSONResponse({"name": name, "ready": False, "error": str(error)}, error.status)
    return JSONResponse({"name": name, "ready": True})


@_model_route("/config")
async def model_config(core: TheCore, name: ModelName, version: _Version) -> Document:
    return v2_calls.model_config(core, name, version)


@_model_route("/stats")
async def model_statistics(core: TheCore, name: ModelName, version: _Version) -> Document:
    return v2_calls.model_statistics(core, name, version)


async def _options(
    service: Service, request: Request, charge: Charge, may_upload: bool = False
) -> Document:
    """The JSON of a repository call. A long one is read only from a caller who may upload."""

    def hold(size: int) -> None:
        if size > _LONGEST_OPTIONS:
            if not may_upload:
                raise RequestError(413, f"expected at most {_LONGEST_OPTIONS} bytes of options")
            service.access.check_change(request.headers)
        charge.resize(size)

    with uploader(request, service) as client:
        text = await client.read_body(hold) or b"{}"
    return await service.convert(
        len(text), charge, read_object, text, service.settings.max_json_depth
    )


@router.post("/repository/index", openapi_extra=openapi.body(_OBJECT, {"ready": True}, None, False))
async def repository_index(service: TheService, request: Request) -> list[Document]:
    with Charge() as charge:
        only_ready = (await _options(service, request, charge)).get("ready") is True
    return await v2_calls.repository_index(service.core, only_ready)


def _file(key: str, value: object, charge: Charge) -> bytes:
    try:
        if not isinstance(value, StringSpan):
            return base64.b64decode(cast(str, value))
        charge.grow((value.end - value.start) * 3 // 4)
        return value.decode_base64()
    except (TypeError, ValueError):
        raise InputError(f"parameter {key!r}: expected a file in base64") from None


def _load_parameters(options: Document, charge: Charge) -> Document:
    parameters = options.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InputError("parameters: expected an object")
    return {
        key: _file(key, value, charge) if key.startswith(FILE_PREFIX) else value
        for key, value in parameters.items()
        if key == "config" or key.startswith(FILE_PREFIX)
    }


@router.post(
    "/repository/models/{name:path}/load", openapi_extra=openapi.body(_OBJECT, {}, None, False)
)
async def load_model(service: TheService, name: ModelName, request: Request) -> Document:
    """Loads from the repository, or from parameters such as `file:1/model.onnx` in base64."""
    service.access.check_load(request.headers)
    with Charge() as files:
        with Charge() as text:
            options = await _options(service, request, text, may_upload=True)
            parameters = await service.convert(text.size, files, _load_parameters, options)
            del options
        entry = await v2_calls.load_model(service, request.headers, name, parameters)
    return {"name": name, "persisted": entry.persisted, "note": entry.note}


@router.post("/repository/models/{name:path}/unload")
async def unload_model(service: TheService, name: UploadName, request: Request) -> Document:
    await v2_calls.unload_model(service, request.headers, name)
    return {"name": name}
