"""Hard clients of the routes for texts and images. Each gives what became of it.

Beside the models of `hard_clients`, the server has the one that `CLIENTS` names, as `task`.
"""

import gzip
import io
import json
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic, sleep

from PIL import Image

from benchmarks.serving.hard_clients import Outcomes, head, post, stall
from benchmarks.serving.servers import Server

EMBEDDER, IMAGE_CLASSIFIER = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"

_MIB = 2**20
_EMBEDDINGS, _CLASSIFY = "/v1/embeddings", "/models/task/classify"


def _texts(texts: list[str], **fields: object) -> bytes:
    return json.dumps({"input": texts, **fields}).encode()


def _blank_png(side: int) -> bytes:
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def many_texts(server: Server) -> Outcomes:
    """Four requests of 2,500 texts, answered as JSON numbers."""
    return post(server, _EMBEDDINGS, _texts([f"text {n}" for n in range(2500)]), 4)


def huge_texts(server: Server) -> Outcomes:
    """One text of 20 MB, to be refused, cut and tokenised; two requests of each."""
    text = "a b \U0001f408 " * (20 * _MIB // 17)
    return (
        post(server, _EMBEDDINGS, _texts([text]), 2)
        + post(server, _EMBEDDINGS, _texts([text], truncate=True), 2)
        + post(server, "/tokenize", json.dumps({"inputs": text}).encode(), 2)
    )


def packed_values(server: Server) -> Outcomes:
    """gzip that unpacks to 16 MB of `[],` in place of texts."""
    body = gzip.compress(b'{"input": [%b[]]}' % (b"[]," * 5_000_000))
    return post(server, _EMBEDDINGS, body, 8, "gzip")


def unfinished_texts(server: Server) -> Outcomes:
    """8 bodies of 36 MiB of text that lack their last byte."""
    return stall(server, [head(_EMBEDDINGS, 36 * _MIB + 1) + b" " * 36 * _MIB] * 8)


def leavers(server: Server) -> Outcomes:
    """32 clients that send 5,000 long texts each, and leave after 2 s."""
    body = _texts(["a b " * 100] * 5000)
    with ExitStack() as stack:
        for _ in range(32):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.sendall(head(_EMBEDDINGS, len(body)) + body)
        sleep(2)
    # Their work would take many minutes, so only a server that has dropped it gets idle in time.
    deadline = monotonic() + 5
    while b'queue_requests{model="task"} 0' not in server.ask("GET", "/metrics")[1]:
        if monotonic() > deadline:
            raise SystemExit("the server still works for clients that have left")
        sleep(0.1)
    return Counter(left=32)


def image_bombs(server: Server) -> Outcomes:
    """PNG files of a few kB that unpack to 36 and to 900 megapixels; 8 requests of each."""
    return post(server, _CLASSIFY, _blank_png(6000), 8) + post(
        server, _CLASSIFY, _blank_png(30_000), 8
    )


# Each with the hub's model that it needs.
CLIENTS: dict[Callable[[Server], Outcomes], str] = {
    **dict.fromkeys((many_texts, huge_texts, packed_values, unfinished_texts, leavers), EMBEDDER),
    image_bombs: IMAGE_CLASSIFIER,
}
