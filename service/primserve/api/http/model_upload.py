"""Takes the body of `PUT /models/{name}` apart into the files of a model's folder."""

import asyncio
import shutil
from collections.abc import AsyncGenerator
from pathlib import Path

from fastapi import Request
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from primserve import formats
from primserve.api.http.bodies import declared_size, stream_upload
from primserve.errors import ModelError
from primserve.serving.errors import RequestError
from primserve.serving.settings import Settings
from primserve.serving.uploads import Upload

# The model's file, until its content has shown which kind it is.
_UNNAMED = ".model"

# What may come before the first bracket of a JSON text, in any encoding.
_JSON_PADDING = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"


def chunks_of(request: Request, settings: Settings) -> AsyncGenerator[bytes, None]:
    if (coding := request.headers.get("content-encoding", "identity")) != "identity":
        raise RequestError(415, f"only inference requests may be compressed, got {coding!r}")
    declared_size(request.headers, settings.max_upload_size, "max-upload-size")
    return stream_upload(request.receive, settings.max_upload_size, settings.request_timeout)


async def _save_parts(
    upload: Upload, headers: Headers, chunks: AsyncGenerator[bytes, None]
) -> None:
    try:
        form = await MultiPartParser(headers, chunks).parse()
    except (MultiPartException, ValueError) as error:
        raise ModelError(f"the multipart body is malformed: {error}") from None
    try:
        for field, part in form.multi_items():
            filename = field if isinstance(part, str) else part.filename or field
            with upload.create(_UNNAMED if field == "model" else filename) as file:
                if isinstance(part, str):
                    file.write(part.encode())
                else:
                    await asyncio.to_thread(shutil.copyfileobj, part.file, file)
    finally:
        await form.close()


def _name_model_file(folder: Path) -> None:
    path = folder / _UNNAMED
    if not path.is_file():
        try:
            path = formats.find_model_file(folder)
        except ModelError:
            raise ModelError("expected a part called `model`, with a network or ONNX") from None
    with path.open("rb") as file:
        is_json = file.read(4096).lstrip(_JSON_PADDING).startswith((b"{", b"[", b"/", b"#"))
    named = folder / ("model.json" if is_json else "model.onnx")
    if any(other != path and other.exists() for other in map(folder.joinpath, formats.MODEL_FILES)):
        raise ModelError("expected one model, got two")
    path.rename(named)


async def save_body(
    upload: Upload, headers: Headers, first: bytes, rest: AsyncGenerator[bytes, None]
) -> None:
    async def chunks() -> AsyncGenerator[bytes, None]:
        yield first
        async for chunk in rest:
            yield chunk

    if headers.get("content-type", "").lower().startswith("multipart/"):
        await _save_parts(upload, headers, chunks())
    else:
        with upload.create(_UNNAMED) as file:
            async for chunk in chunks():
                await asyncio.to_thread(file.write, chunk)
    _name_model_file(upload.folder)
