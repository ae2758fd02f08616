"""Takes the body of `PUT /models/{name}` apart into the files of a model's folder."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from fastapi import Request

from primserve import formats
from primserve.api.http.client import Client, check_announced_size
from primserve.api.http.multipart import PartWriter
from primserve.api.service import Service
from primserve.errors import ModelError
from primserve.ledger import Charge
from primserve.serving.errors import RequestError
from primserve.serving.uploads import Upload

# An upload goes to disk, so it holds only the chunk being written and the next, in two copies each.
_IN_FLIGHT_BYTES = 2**20

# The model's file, until its content has shown which kind it is.
_UNNAMED = ".model"

# What may come before the first bracket of a JSON text, in any encoding.
_JSON_PADDING = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"


def uploader(request: Request, service: Service) -> Client:
    """A large model may take any time to arrive, so long as it keeps coming."""
    if (coding := request.headers.get("content-encoding", "identity")) != "identity":
        raise RequestError(415, f"only inference requests may be compressed, got {coding!r}")
    limit = service.settings.max_upload_size
    check_announced_size(request.headers, limit, "max-upload-size")
    return Client(service.watchdog, request.receive, limit, "max-upload-size")


def _name_model_file(folder: Path) -> None:
    path = folder / _UNNAMED
    if not path.is_file():
        try:
            path = formats.find_model_file(folder)
        except ModelError:
            raise ModelError("expected a part called `model`, with a model's file") from None
    with path.open("rb") as file:
        start = file.read(4096)
    is_json = start.lstrip(_JSON_PADDING).startswith((b"{", b"[", b"/", b"#"))
    named = folder / f"model.{'json' if is_json else 'gguf' if start[:4] == b'GGUF' else 'onnx'}"
    if any(other != path and other.exists() for other in map(folder.joinpath, formats.MODEL_FILES)):
        raise ModelError("expected one model, got two")
    path.rename(named)


async def save_body(upload: Upload, content_type: str, first: bytes, client: Client) -> None:
    """`first` is the chunk that has been read already."""

    def create(field: str, filename: str) -> BinaryIO:
        return upload.create(_UNNAMED if field == "model" else filename or field)

    async def copy(write: Callable[[bytes], object], chunk: bytes) -> None:
        while chunk:
            await asyncio.to_thread(write, chunk)
            chunk = await client.next_chunk()

    with Charge() as charge:
        await charge.reserve(_IN_FLIGHT_BYTES)
        client.held = charge.size
        if content_type.lower().startswith("multipart/"):
            with closing(PartWriter(content_type, create)) as parts:
                await copy(parts.write, first)
                parts.check_complete()
        else:
            with upload.create(_UNNAMED) as file:
                await copy(file.write, first)
    _name_model_file(upload.folder)
