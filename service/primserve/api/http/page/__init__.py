"""The page at `/`. Its files hold no data, so they need no key; its requests do."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

PAGE_ASSETS = "/page/"

router = APIRouter(include_in_schema=False)

_FILES = {each.name: each.read_bytes() for each in (files(__name__) / "static").iterdir()}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}

_HEADERS = {
    # Names come from models, which anyone may have written. Trusted Types make the browser refuse
    # to parse any string as markup, should a script ever try.
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    # Or a browser could mix the modules of two releases.
    "cache-control": "no-cache",
}


@router.get(PAGE_ASSETS + "{name}")
async def asset(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return Response(_FILES[name], headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])


@router.get("/")
async def page() -> Response:
    return await asset("page.html")
