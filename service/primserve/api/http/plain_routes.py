"""The plain routes."""

import asyncio
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from pydantic import BaseModel, Field

from primserve import native
from primserve.api.http import openapi
from primserve.api.http.client import Client
from primserve.api.http.model_upload import save_body, uploader
from primserve.api.http.openapi import BINARY, ModelName, TheCore, TheService, UploadName
from primserve.errors import InputError, suggestion
from primserve.formats.network_schema import Network
from primserve.graph.op import REGISTRY
from primserve.native import PrimitiveInfo
from primserve.runtime import StepProfile, TensorInfo
from primserve.serving.errors import RequestError
from primserve.serving.repository import Entry, State
from primserve.tasks.requests import TaskInfo

router = APIRouter()


class Version(BaseModel):
    version: str
    major: int
    minor: int
    patch: int
    hash: str


class Engine(BaseModel):
    kind: str
    index: int
    isa: str
    threads: int


class Primitives(BaseModel):
    primitives: list[PrimitiveInfo]
    ops: list[str] = Field(description="The ops that a network may use")


class ModelStatus(BaseModel):
    name: str
    state: State
    reason: str | None = Field(description="Why the last load failed")
    versions: list[str] = Field(description="Those that are loaded. The rest describes the last")
    persisted: bool = Field(description="False if the model lives in memory only")
    note: str | None = None
    resident: bool = Field(default=False, description="False if its next request must load it")
    inputs: list[TensorInfo] = []
    optional_inputs: list[TensorInfo] = Field(default=[], description="Those that have defaults")
    outputs: list[TensorInfo] = []
    memory: dict[str, int] = Field(
        default={}, description="Bytes of `weights`, `workspace` and any `kv_cache`"
    )
    precision: str | None = Field(default=None, description="f32, or such as int4 or int8+bf16")
    batching: bool = Field(default=False, description="Whether waiting requests are merged")
    batching_obstacle: str | None = None
    task: TaskInfo | None = Field(default=None, description="What it does with texts or images")
    task_obstacle: str | None = Field(default=None, description="Why it takes only tensors")


class Stream(BaseModel):
    shapes: dict[str, list[int]] = Field(description="The inputs for which it was timed")
    primitives: list[StepProfile]


class Example(BaseModel):
    request: str | None = Field(description="The text of a `request.json` in the model's folder")
    labels: dict[str, list[str]] = Field(description="The names of each output's classes")


class _Collected(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _status(entry: Entry) -> ModelStatus:
    status = ModelStatus(
        name=entry.name,
        state=entry.state,
        reason=entry.reason or None,
        versions=list(entry.versions),
        persisted=entry.persisted,
        note=entry.note,
    )
    if served := entry.latest:
        status.inputs, status.outputs = [*served.inputs.values()], [*served.outputs.values()]
        status.optional_inputs = [*served.signature.optional_inputs.values()]
        status.resident, status.memory = served.resident, served.memory
        status.precision = served.precision
        status.batching_obstacle = None if served.generates else served.batching_obstacle
        status.batching = status.batching_obstacle is None
        status.task, status.task_obstacle = served.task_info, served.task_obstacle
    return status


@router.get("/version", tags=["library"])
async def version() -> Version:
    found = native.version()
    return Version(version=str(found), **found._asdict())


@router.get("/engines", tags=["library"])
async def engines(core: TheCore) -> dict[str, list[Engine]]:
    cpu = Engine(kind="cpu", index=0, isa=core.engine.isa, threads=core.engine.threads)
    return {"engines": [cpu]}


@router.get("/primitives", tags=["library"])
async def primitives(core: TheCore) -> Primitives:
    """Each kind, with the implementations that this CPU can run."""
    return Primitives(primitives=core.engine.primitives(), ops=sorted(REGISTRY))


@router.get("/primitives/{kind}", tags=["library"])
async def primitive(
    core: TheCore, kind: Annotated[str, openapi.name_like("convolution")]
) -> PrimitiveInfo:
    known = {info.kind: info for info in core.engine.primitives()}
    if kind not in known:
        raise RequestError(404, f"unknown primitive {kind!r}{suggestion(kind, known)}")
    return known[kind]


@router.get("/models", tags=["models"])
async def models(core: TheCore) -> dict[str, list[ModelStatus]]:
    await core.repository.refresh()
    return {"models": list(map(_status, core.repository.entries.values()))}


@router.get("/models/{name}", tags=["models"])
async def model(core: TheCore, name: ModelName) -> ModelStatus:
    return _status(core.repository.entry(name))


_PARTS = {"type": "object", "properties": {"model": BINARY, "weights": BINARY}}


@router.put(
    "/models/{name:path}",
    tags=["models"],
    openapi_extra=openapi.body(
        openapi.schema_of(Network),
        openapi.NETWORK_EXAMPLE,
        {"application/octet-stream": BINARY, "multipart/form-data": _PARTS},
        required=False,
    ),
)
async def load(service: TheService, name: UploadName, request: Request) -> ModelStatus:
    """Uploads a model's next version or, with an empty body, loads it from the repository."""
    repository = service.core.repository
    service.access.check_load(request.headers)
    with uploader(request, service) as client:
        if not (first := await client.next_chunk()):
            return _status(await repository.load(name))
        service.access.check_change(request.headers)
        async with repository.stage(name) as upload:
            await save_body(upload, request.headers.get("content-type", ""), first, client)
            return _status(await repository.install(upload))


@router.delete("/models/{name}", tags=["models"])
async def unload(service: TheService, name: UploadName, request: Request) -> ModelStatus:
    """Frees the model's memory. Its files stay in the repository."""
    service.access.check_change(request.headers)
    return _status(await service.core.repository.unload(name))


@router.get("/models/{name}/example", tags=["models"])
async def example(core: TheCore, name: ModelName) -> Example:
    """What it takes to try the model, and to read its answer."""
    served = core.repository.find(name)
    return Example(request=await asyncio.to_thread(served.example_request), labels=served.labels)


@router.get("/models/{name}/stream", tags=["models"])
async def stream(
    service: TheService,
    name: ModelName,
    request: Request,
    dim: Annotated[list[str] | None, Query(description="A free dimension, as NAME=SIZE")] = None,
) -> Stream:
    """The primitives that the model compiles to, timed on inputs of ones."""
    sizes = {}
    for each in dim or ():
        free, _, size = each.rpartition("=")
        if not size.isdecimal() or len(size) > 9:
            raise InputError(f"dim: expected NAME=SIZE, such as batch=8, got {each!r}")
        sizes[free] = int(size)
    with Client(service.watchdog, request.receive) as client:
        client.cancel_if_gone()
        shapes, steps = await service.core.profile(name, sizes)
    return Stream(shapes=shapes, primitives=steps)


@router.get("/metrics", tags=["operations"], response_class=Response)
async def metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    # Only the event loop may read the counters, but writing hundreds of models' takes long.
    families = [*request.app.state.metrics.collect()]
    text = await asyncio.to_thread(generate_latest, _Collected(families))
    return Response(text, media_type=CONTENT_TYPE_LATEST)
