"""Who may do what."""

import hmac
import ipaddress
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

from primserve.errors import Error
from primserve.serving.errors import RequestError
from primserve.serving.settings import Settings

# HTTP headers or gRPC metadata, by lower-case name.
Headers = Mapping[str, str]

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)]|([a-z0-9_.-]{1,253}))(?::\d*)?")


def _holds(headers: Headers, keys: Sequence[str]) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = headers.get("x-api-key") or (token.strip() if scheme.lower() == "bearer" else "")
    return any(hmac.compare_digest(offered.encode(), key.encode()) for key in keys)


def _host_name(authority: str) -> str:
    """Without its port or brackets. Empty if it is malformed."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]).removesuffix(".") if match else ""


def _is_among(hosts: set[str], authority: str) -> bool:
    """This machine's own names always are."""
    if (name := _host_name(authority)) in hosts:
        return True
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


class Access:
    def __init__(self, settings: Settings, on_loopback: bool) -> None:
        if not all(
            key.isascii() and key.strip() for key in (*settings.api_key, *settings.admin_key)
        ):
            raise Error("a key must be ASCII text, and not empty")
        if bad := [name for name in settings.allowed_host if not _host_name(name)]:
            raise Error(f"--allowed-host: expected a name such as example.com, got {bad[0]!r}")
        self._admin_keys = settings.admin_key
        self._keys = (*settings.api_key, *settings.admin_key) if settings.api_key else ()
        self._changes_are_on = on_loopback or settings.allow_model_changes or settings.admin_key
        self._checks_hosts = on_loopback and not settings.api_key
        self._allowed_hosts = set(map(_host_name, settings.allowed_host))
        hosts = self._allowed_hosts | {settings.host.lower()} - {""}
        self._accepts = lru_cache(16)(partial(_is_among, hosts))

    def check_host(self, headers: Headers) -> None:
        """A web page reaches loopback by pointing its own name there, which these headers show."""
        if not self._checks_hosts:
            return
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._accepts(host):
            self._refuse_unless_admin(headers, f"Host {host!r}")
        if origin is not None and not self._accepts(origin.partition("://")[2]):
            self._refuse_unless_admin(headers, f"Origin {origin!r}")

    def knows_caller(self, headers: Headers) -> bool:
        return not self._keys or _holds(headers, self._keys)

    def check_caller(self, headers: Headers) -> None:
        if self._keys and not _holds(headers, self._keys):
            raise RequestError(401, "expected a valid key in 'Authorization: Bearer KEY'")

    def check_load(self, headers: Headers) -> None:
        """For loading what the operator has put in the repository."""
        if self._admin_keys and not _holds(headers, self._admin_keys):
            raise RequestError(403, "loading and unloading need the admin key")
        # Any web page can make its visitor's browser post to a port on loopback.
        if self._is_from_another_site(headers):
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

    def _refuse_unless_admin(self, headers: Headers, what: str) -> None:
        if not _holds(headers, self._admin_keys):
            raise RequestError(
                403,
                f"the {what} is not this machine's; "
                "start the server with --allowed-host NAME or --api-key to accept it",
            )

    def _is_from_another_site(self, headers: Headers) -> bool:
        if site := headers.get("sec-fetch-site"):
            return site in ("cross-site", "same-site")
        # Browsers send that header only to loopback's own names and over TLS.
        if (origin := headers.get("origin")) is None:
            return False
        authority = origin.partition("://")[2]
        return authority != headers.get("host") and _host_name(authority) not in self._allowed_hosts
