"""The infer routes, with no framework, which would cost more than a small model's run."""

import re
from collections.abc import Callable
from typing import Any

from starlette.types import Receive

from primserve.api.codecs import compression, plain, v2_http
from primserve.api.codecs.plain import Reply
from primserve.api.http.bodies import declared_size, read_body
from primserve.api.http.watch import Watch, Watcher
from primserve.serving.access import Headers
from primserve.serving.core import Core

ROUTE = re.compile(r"/models/([^/]+)/infer|/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")


async def infer(
    core: Core, watcher: Watcher, route: re.Match[str], headers: Headers, receive: Receive
) -> Reply:
    plain_name, v2_name, version = route.groups("")
    decode: Callable[..., Any] = plain.decode if plain_name else v2_http.decode
    encode: Callable[..., Reply] = plain.encode if plain_name else v2_http.encode
    limit = core.settings.max_body_size
    with core.begin(plain_name or v2_name, version) as inference, Watch(watcher, receive) as watch:
        inference.admit(declared_size(headers, limit, "max-body-size"))
        body = await read_body(receive, limit, inference.hold)
        watch.body_has_come()
        if (coding := headers.get("content-encoding")) and coding != "identity":
            body = await core.aside(compression.decompress, body, coding.lower(), limit)
            inference.hold(len(body))
        request = await inference.decode(decode, body, headers, core.settings)
        del body  # before the wait for a turn
        body, described = await inference.answer(request, encode)
        if coding := compression.reply_coding(headers.get("accept-encoding", ""), len(body)):
            body = await core.aside(compression.compress, body, coding)
            described.append((b"content-encoding", coding.encode()))
        return body, described
