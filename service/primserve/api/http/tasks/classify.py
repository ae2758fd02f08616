"""The plain route for labels: of texts, of the entities in texts, or of images."""

import io
import re
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from primserve.api.http import openapi
from primserve.api.http.multipart import PartWriter
from primserve.api.http.openapi import TheCore
from primserve.api.http.tasks.exchange import respond
from primserve.api.http.tasks.fields import TRUNCATE_HELP, Count, Texts
from primserve.api.http.tasks.json_body import check_known, read_fields, validate
from primserve.errors import InputError
from primserve.ledger import Charge
from primserve.serving.served import ServedModel
from primserve.tasks.requests import Classify, Labels

router = APIRouter(tags=["models"])

# No image begins like a JSON object or list, in any encoding.
_JSON = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]{0,1000}[{\[]")
# A form's parts are copies of the body, in buffers that grow with room to spare.
_FORM_COPIES = 2

_TOP_K_HELP = "How many labels to give for each input. Default: all"


class ClassifyRequest(BaseModel):
    input: Texts
    top_k: Count | None = Field(default=None, description=_TOP_K_HELP)
    truncate: bool | None = Field(default=None, description=TRUNCATE_HELP)


class ScoredLabel(BaseModel):
    label: str
    score: float
    start: int | None = Field(default=None, description="Of an entity, in characters")
    end: int | None = None
    text: str | None = None


class ClassifyReply(BaseModel):
    results: list[list[ScoredLabel]] = Field(
        description="For each input, its labels with the best first, or its entities in order"
    )


class _Classification(NamedTuple):
    model: str
    request: Classify

    def task(self) -> Classify:
        return self.request

    def reply(self, served: ServedModel, result: Labels) -> object:
        return {"results": iter(result.results)}


class _Part(io.BytesIO):
    def close(self) -> None:
        """Its bytes are read after the form's writer has closed it."""


def _read_form(content_type: str, body: bytes, top_k: int | None, charge: Charge) -> Classify:
    """Each part is an image, but for a field called `top_k`."""
    images: list[_Part] = []
    counts: list[_Part] = []

    def create(field: str, filename: str) -> _Part:
        (counts if field == "top_k" else images).append(part := _Part())
        return part

    charge.resize(_FORM_COPIES * len(body))
    form = PartWriter(content_type, create)
    form.write(body)
    form.check_complete()
    if not images:
        raise InputError("the form has no image")
    if counts:
        if not re.fullmatch(rb"\s*[1-9]\d{0,8}\s*", text := counts[-1].getvalue()):
            raise InputError(f"top_k: expected a whole number from 1, got {text[:60]!r}")
        top_k = int(text)
    files = [each.getvalue() for each in images]
    charge.resize(len(body))
    return Classify(files, top_k)


def _read_images(content_type: str, body: bytes, top_k: int | None, charge: Charge) -> Classify:
    if content_type.lower().startswith("multipart/"):
        return _read_form(content_type, body, top_k, charge)
    if not body or _JSON.match(body):
        raise InputError(
            "the model takes images: send one's bytes as the body, or a multipart form"
        )
    charge.resize(len(body))
    return Classify([body], top_k)


def _read_texts(body: bytes, top_k: int | None, charge: Charge) -> Classify:
    if not _JSON.match(body):
        raise InputError('the model takes texts: send JSON such as {"input": "a text"}')
    given = validate(ClassifyRequest, read_fields(body, charge))
    return Classify(given.input, given.top_k or top_k, truncate=given.truncate)


_FORM: dict[str, Any] = {
    "type": "object",
    "properties": {"image": {"type": "array", "items": openapi.BINARY}},
}


@router.post(
    "/models/{name}/classify",
    response_model=ClassifyReply,
    openapi_extra=openapi.body(
        openapi.schema_of(ClassifyRequest),
        {"input": ["A fine film.", "A dull film."], "top_k": 1},
        {"application/octet-stream": openapi.BINARY, "multipart/form-data": _FORM},
    ),
)
async def classify(
    core: TheCore,
    name: Annotated[str, openapi.name_like("sentiment")],
    request: Request,
    top_k: Annotated[int | None, Query(ge=1, description=_TOP_K_HELP)] = None,
) -> Response:
    """Labels texts given as JSON, one image given as the body, or the images of a form."""
    for key in request.query_params:
        check_known(key, ["top_k"])
    task = core.find_for(Classify, name).task_info
    content_type = request.headers.get("content-type", "")

    def decode(body: bytes, charge: Charge) -> _Classification:
        if task and task.takes_images:
            return _Classification(name, _read_images(content_type, body, top_k, charge))
        return _Classification(name, _read_texts(body, top_k, charge))

    return await respond(request, decode)
