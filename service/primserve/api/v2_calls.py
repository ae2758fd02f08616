"""The Open Inference Protocol's calls other than inference, for both HTTP and gRPC."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

import primserve
from primserve.api.access import Headers
from primserve.api.service import Service
from primserve.errors import InputError
from primserve.runtime import TensorInfo
from primserve.serving.core import Core
from primserve.serving.repository import Entry
from primserve.serving.served import ServedModel
from primserve.serving.signature import DATATYPES, config_type
from primserve.serving.statistics import MAX_BATCH_SIZE, Tally
from primserve.serving.uploads import Upload
from primserve.tensors.json_reader import FILE_PREFIX

Document = dict[str, Any]

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "statistics",
]
_STATES = {"ready": "READY", "loading": "LOADING"}


def _shape(info: TensorInfo) -> list[int]:
    return [dim if isinstance(dim, int) else -1 for dim in info.shape]


def server_metadata() -> Document:
    return {"name": "primserve", "version": primserve.__version__, "extensions": _EXTENSIONS}


def model_metadata(core: Core, name: str, version: str) -> Document:
    def describe(infos: Iterable[TensorInfo]) -> list[Document]:
        return [{"name": i.name, "datatype": DATATYPES[i.dtype], "shape": _shape(i)} for i in infos]

    served = core.repository.find(name, version)
    return {
        "name": name,
        "versions": [version] if version else list(core.repository.entry(name).versions),
        "platform": f"primserve_{served.format}",
        "inputs": describe(served.inputs.values()),
        "outputs": describe(served.outputs.values()),
    }


def model_config(core: Core, name: str, version: str) -> Document:
    def describe(info: TensorInfo) -> Document:
        dims = _shape(info)[served.has_batch_axis :]
        return {"name": info.name, "data_type": config_type(info.dtype), "dims": dims}

    served = core.repository.find(name, version)
    return {
        "name": name,
        "platform": f"primserve_{served.format}",
        "backend": "primserve",
        "max_batch_size": served.max_batch_size or MAX_BATCH_SIZE * served.has_batch_axis,
        "input": list(map(describe, served.inputs.values())),
        "output": list(map(describe, served.outputs.values())),
        **({} if served.batching_obstacle else {"dynamic_batching": {}}),
    }


def _duration(tally: Tally) -> Document:
    return {"count": tally.count, "ns": round(tally.total * 1e9)}


def _statistics(served: ServedModel) -> Document:
    counted = served.statistics
    tallies = {
        "success": counted.success,
        "fail": counted.failure,
        "queue": counted.queue,
        "compute_input": counted.decode,
        "compute_infer": counted.compute,
        "compute_output": counted.encode,
        "cache_hit": Tally(),
        "cache_miss": Tally(),
    }
    return {
        "name": served.name,
        "version": served.version,
        "last_inference": round(counted.last_request * 1e3),
        "inference_count": round(counted.batch_size.total),
        "execution_count": counted.batch_size.count,
        "inference_stats": {name: _duration(tally) for name, tally in tallies.items()},
        "batch_stats": [
            {
                "batch_size": size,
                "compute_input": _duration(Tally(runs.count)),
                "compute_infer": _duration(runs),
                "compute_output": _duration(Tally(runs.count)),
            }
            for size, runs in sorted(counted.runs_by_size.items())
        ],
    }


def model_statistics(core: Core, name: str, version: str) -> Document:
    """No name means every model, and no version every version."""
    if name:
        core.repository.find(name, version)
    chosen = [
        served
        for served in core.repository.served()
        if name in ("", served.name) and version in ("", served.version)
    ]
    return {"model_stats": list(map(_statistics, chosen))}


async def repository_index(core: Core, only_ready: bool) -> list[Document]:
    await core.repository.refresh()
    return [
        {
            "name": entry.name,
            **({"version": version} if version else {}),
            "state": _STATES.get(entry.state, "UNAVAILABLE"),
            "reason": "unloaded" if entry.state == "unloaded" else entry.reason,
        }
        for entry in core.repository.entries.values()
        for version in entry.versions or ([] if only_ready else [""])
    ]


def _write(upload: Upload, files: Mapping[str, bytes]) -> None:
    for key, content in files.items():
        if not isinstance(content, bytes):
            raise InputError(f"parameter {key!r}: expected the bytes of a file")
        with upload.create(key.removeprefix(FILE_PREFIX)) as file:
            file.write(content)


async def load_model(service: Service, headers: Headers, name: str, parameters: Document) -> Entry:
    """Any files stand in for the model's folder, and a `config` for its config.pbtxt."""
    service.access.check_load(headers)
    files = {key: value for key, value in parameters.items() if key.startswith(FILE_PREFIX)}
    if not isinstance(config := parameters.get("config") or None, str | None):
        raise InputError("parameter 'config': expected a string that holds JSON")
    if files or config:
        service.access.check_change(headers)
    if not files:
        return await service.core.repository.load(name, config)
    async with service.core.repository.stage_override(name) as upload:
        await asyncio.to_thread(_write, upload, files)
        return await service.core.repository.override(upload, config)


async def unload_model(service: Service, headers: Headers, name: str) -> Entry:
    service.access.check_change(headers)
    await service.core.repository.refresh()
    return await service.core.repository.unload(name)
