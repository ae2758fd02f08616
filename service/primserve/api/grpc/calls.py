"""The calls that have one request and one reply. Each returns the fields of its reply."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from primserve.api import v2_calls
from primserve.api.codecs import v2_grpc
from primserve.api.grpc.messages import CONFIG_TYPES
from primserve.api.v2_calls import Document
from primserve.serving.access import Headers
from primserve.serving.core import Core
from primserve.serving.errors import RequestError


class Received(NamedTuple):
    message: Any
    size: int
    metadata: Headers


class Call(NamedTuple):
    answer: Callable[[Core, Received], Awaitable[Document]]
    request: str
    reply: str
    needs_key: bool = True


async def _live(core: Core, received: Received) -> Document:
    return {"value": True}


async def _ready(core: Core, received: Received) -> Document:
    return {"value": core.why_not_ready() is None}


async def _server_metadata(core: Core, received: Received) -> Document:
    return v2_calls.server_metadata()


async def _model_ready(core: Core, received: Received) -> Document:
    try:
        core.repository.find(received.message.name, received.message.version)
    except RequestError:
        return {"value": False}
    return {"value": True}


async def _model_metadata(core: Core, received: Received) -> Document:
    return v2_calls.model_metadata(core, received.message.name, received.message.version)


async def _config(core: Core, received: Received) -> Document:
    config = v2_calls.model_config(core, received.message.name, received.message.version)
    for tensor in (*config["input"], *config["output"]):
        tensor["data_type"] = CONFIG_TYPES[tensor["data_type"]]
    return {"config": config}


async def _statistics(core: Core, received: Received) -> Document:
    return v2_calls.model_statistics(core, received.message.name, received.message.version)


async def _infer(core: Core, received: Received) -> Document:
    """gRPC cancels it when the client leaves or its deadline passes."""
    message = received.message
    with core.begin(message.model_name, message.model_version) as inference:
        inference.admit(received.size)
        request = await inference.decode(v2_grpc.decode, message)
        return await inference.answer(request, v2_grpc.encode)


async def _index(core: Core, received: Received) -> Document:
    return {"models": await v2_calls.repository_index(core, received.message.ready)}


async def _load(core: Core, received: Received) -> Document:
    name, parameters = received.message.model_name, v2_grpc.parameters(received.message)
    # A change that has begun is finished, even if its client leaves.
    await asyncio.shield(v2_calls.load_model(core, received.metadata, name, parameters))
    return {}


async def _unload(core: Core, received: Received) -> Document:
    name = received.message.model_name
    await asyncio.shield(v2_calls.unload_model(core, received.metadata, name))
    return {}


CALLS = {
    "ServerLive": Call(_live, "Empty", "Flag", needs_key=False),
    "ServerReady": Call(_ready, "Empty", "Flag", needs_key=False),
    "ServerMetadata": Call(_server_metadata, "Empty", "ServerMetadata"),
    "ModelReady": Call(_model_ready, "ModelRequest", "Flag"),
    "ModelMetadata": Call(_model_metadata, "ModelRequest", "ModelMetadata"),
    "ModelConfig": Call(_config, "ModelRequest", "ConfigResponse"),
    "ModelStatistics": Call(_statistics, "ModelRequest", "StatisticsResponse"),
    "ModelInfer": Call(_infer, "InferRequest", "InferResponse"),
    "RepositoryIndex": Call(_index, "IndexRequest", "IndexResponse"),
    "RepositoryModelLoad": Call(_load, "LoadRequest", "Empty"),
    "RepositoryModelUnload": Call(_unload, "LoadRequest", "Empty"),
}
