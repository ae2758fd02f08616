"""What each call answers."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from primserve.api import v2_calls
from primserve.api.access import Headers
from primserve.api.codecs import v2_grpc
from primserve.api.grpc.messages import INFERENCE
from primserve.api.service import Service
from primserve.api.v2_calls import Document
from primserve.ledger import Charge
from primserve.serving.errors import RequestError


@dataclass(eq=False)
class Call:
    """One request. `data` and `charge` are its own, and then those of its reply."""

    metadata: Headers
    charge: Charge = field(default_factory=Charge)
    data: bytes = b""
    size: int = 0
    message: Any = None
    raw: Sequence[memoryview] = ()
    id: str = ""
    # Whether it has got as far as the serving core, which counts it from there on.
    has_begun: bool = False

    def close(self) -> None:
        self.data, self.message, self.raw = b"", None, ()
        self.charge.release()


async def infer(
    service: Service, call: Call, encode: Callable[..., bytes], admit_reply: Callable[[Call], None]
) -> bytes:
    """gRPC cancels it when the client leaves or its deadline passes."""
    call.id, call.has_begun = call.message.id, True
    with service.core.begin(call.message.model_name, call.message.model_version) as inference:
        call.charge.resize(max(call.charge.size - call.size, 0))  # the queue counts those now
        await service.watchdog.make_room_for(inference.hold, call.size)
        decoded = await service.decode(
            inference, call.size, call.charge, v2_grpc.decode, call.message, call.raw
        )
        call.message, call.raw = None, ()  # before the wait for a turn
        reply = await service.answer(inference, *decoded, encode, call.charge)
        admit_reply(call)
        return reply


def health(service: Service, name: str) -> str:
    if name not in ("", INFERENCE):
        return "SERVICE_UNKNOWN"
    return "NOT_SERVING" if service.core.why_not_ready() else "SERVING"


async def _check(service: Service, call: Call) -> Document:
    if (status := health(service, call.message.service)) == "SERVICE_UNKNOWN":
        raise RequestError(404, f"expected the service {INFERENCE!r}, or none")
    return {"status": status}


async def _live(service: Service, call: Call) -> Document:
    return {"value": True}


async def _ready(service: Service, call: Call) -> Document:
    return {"value": service.core.why_not_ready() is None}


async def _server_metadata(service: Service, call: Call) -> Document:
    return v2_calls.server_metadata()


async def _model_ready(service: Service, call: Call) -> Document:
    try:
        service.core.repository.find(call.message.name, call.message.version)
    except RequestError:
        return {"value": False}
    return {"value": True}


async def _model_metadata(service: Service, call: Call) -> Document:
    return v2_calls.model_metadata(service.core, call.message.name, call.message.version)


async def _config(service: Service, call: Call) -> Document:
    return {"config": v2_calls.model_config(service.core, call.message.name, call.message.version)}


async def _statistics(service: Service, call: Call) -> Document:
    return v2_calls.model_statistics(service.core, call.message.name, call.message.version)


async def _index(service: Service, call: Call) -> Document:
    return {"models": await v2_calls.repository_index(service.core, call.message.ready)}


async def _load(service: Service, call: Call) -> Document:
    call.charge.grow(call.size)  # the files are copied out of the message
    parameters = v2_grpc.parameters(call.message)
    await v2_calls.load_model(service, call.metadata, call.message.model_name, parameters)
    return {}


async def _unload(service: Service, call: Call) -> Document:
    await v2_calls.unload_model(service, call.metadata, call.message.model_name)
    return {}


# These carry no key.
PROBES = {"Check", "Watch", "ServerLive", "ServerReady"}

# The calls with one request and one reply, apart from inference. Each gives its reply's fields.
CALLS: dict[str, Callable[[Service, Call], Awaitable[Document]]] = {
    "Check": _check,
    "ServerLive": _live,
    "ServerReady": _ready,
    "ServerMetadata": _server_metadata,
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _config,
    "ModelStatistics": _statistics,
    "RepositoryIndex": _index,
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
}
