"""The page at `/`. It is one reply that holds no data, so it needs no key; its requests do."""

import base64
import hashlib
from importlib.resources import files

from fastapi.responses import HTMLResponse

_MARKUP, _STYLE, _SCRIPT = (
    (files(__name__) / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_PAGE = _MARKUP.replace("/* page.css */", _STYLE).replace("/* page.js */", _SCRIPT)

# Names come from models, which anyone may have written. Trusted Types make the browser refuse to
# parse any string as markup, should the script ever try.
_POLICY = (
    f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)


async def page() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"content-security-policy": _POLICY})
