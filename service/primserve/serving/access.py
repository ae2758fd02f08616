"""Who may do what."""

import hmac
from collections.abc import Mapping, Sequence

from primserve.errors import Error
from primserve.serving.errors import RequestError
from primserve.serving.settings import Settings

# HTTP headers or gRPC metadata, by lower-case name.
Headers = Mapping[str, str]


def _holds(headers: Headers, keys: Sequence[str]) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = headers.get("x-api-key") or (token.strip() if scheme.lower() == "bearer" else "")
    return any(hmac.compare_digest(offered.encode(), key.encode()) for key in keys)


class Access:
    def __init__(self, settings: Settings, on_loopback: bool) -> None:
        if not all(
            key.isascii() and key.strip() for key in (*settings.api_key, *settings.admin_key)
        ):
            raise Error("a key must be ASCII text, and not empty")
        self._admin_keys = settings.admin_key
        self._keys = (*settings.api_key, *settings.admin_key) if settings.api_key else ()
        self._changes_are_on = on_loopback or settings.allow_model_changes or settings.admin_key

    def check_caller(self, headers: Headers) -> None:
        if self._keys and not _holds(headers, self._keys):
            raise RequestError(401, "expected a valid key in 'Authorization: Bearer KEY'")

    def check_load(self, headers: Headers) -> None:
        """For loading what the operator has put in the repository."""
        if self._admin_keys and not _holds(headers, self._admin_keys):
            raise RequestError(403, "loading and unloading need the admin key")
        # Any web page can make its visitor's browser post to a port on loopback.
        if headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise RequestError(403, "another site's page may not load or unload models")

    def check_change(self, headers: Headers) -> None:
        """For uploading and unloading."""
        self.check_load(headers)
        if not self._changes_are_on:
            raise RequestError(
                403,
                "uploads and unloads are off, since the server listens beyond loopback; "
                "start it with --admin-key or --allow-model-changes",
            )
