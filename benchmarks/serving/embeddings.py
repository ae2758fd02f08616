"""Texts embedded per second by all-MiniLM-L6-v2 through /v1/embeddings, beside Python servers.

    python -m benchmarks.serving.embeddings

The servers take turns, and each is stopped while another is timed. sentence-transformers and
fastembed take part if they are installed.
"""

import base64
import json
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
import typer

from benchmarks.report import header, row
from benchmarks.serving.servers import Server, start, tool
from primserve.cli import hub

_NAME = "all-MiniLM-L6-v2"
_CHECKPOINT, _EXPORT = f"hf://sentence-transformers/{_NAME}", f"hf://Xenova/{_NAME}"
_TEXTS, _CLIENTS, _PEER = 256, 16, "ONNX Runtime"


def make_texts() -> list[str]:
    """Runs of 4 to 90 words from the licence, which is English that every checkout has."""
    words = (Path(__file__).parents[2] / "LICENSE").read_text().split()
    random = np.random.default_rng(0)
    starts, lengths = random.integers(0, len(words) - 90, _TEXTS), random.integers(4, 91, _TEXTS)
    return [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def _client(server: Server, requests: list[list[str]]) -> list[bytes]:
    replies = []
    with server.connect() as connection:
        while requests:
            try:
                body = {"model": _NAME, "input": requests.pop(), "encoding_format": "base64"}
            except IndexError:  # another client took the last
                break
            status, reply = server.ask(
                "POST", "/v1/embeddings", json.dumps(body).encode(), connection
            )
            if status != 200:
                raise SystemExit(f"a request failed with {status}: {reply.decode()}")
            replies.append(reply)
    return replies


def _rate(server: Server, requests: list[list[str]]) -> float:
    """Texts a second, while the clients share out the requests."""
    server.process.send_signal(signal.SIGCONT)
    count, left, started = min(_CLIENTS, len(requests)), requests.copy(), time.perf_counter()
    with ThreadPoolExecutor(count) as clients:
        list(clients.map(_client, [server] * count, [left] * count))
    seconds = time.perf_counter() - started
    server.process.send_signal(signal.SIGSTOP)
    return _TEXTS / seconds


def _vectors(server: Server, texts: list[str]) -> np.ndarray:
    """Of unit length, which the export's folder does not ask for."""
    data = json.loads(_client(server, [texts])[0])["data"]
    server.process.send_signal(signal.SIGSTOP)
    rows = np.stack([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data])
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))


def _commands(folder: Path) -> dict[str, list[object]]:
    checkpoint = hub.download(_CHECKPOINT).link(folder / "checkpoint")
    export = hub.download(_EXPORT).link(folder / "export")
    quantized = folder / "quantized" / _NAME
    quantize = [*map(str, (tool("primserve"), "quantize", checkpoint, "-o", quantized))]
    subprocess.run(quantize, check=True, stdout=subprocess.DEVNULL)
    ours, peer = (
        [tool("primserve"), "serve"],
        [sys.executable, "-m", f"{__package__}.embedding_peer"],
    )
    commands: dict[str, list[object]] = {
        "primserve": [*ours, checkpoint],
        "primserve, int8": [*ours, quantized],
        "primserve, the ONNX file": [*ours, export],
        _PEER: [*peer, "onnxruntime", export],
    }
    for engine, model in (("sentence_transformers", checkpoint), ("fastembed", export)):
        if find_spec(engine):
            commands[engine.replace("_", "-")] = [*peer, engine, model]
    return commands


def main(turns: int = 3) -> None:
    texts, servers, vectors = make_texts(), {}, {}
    loads = {f"{_CLIENTS} clients": [[text] for text in texts], "One request": [texts]}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for name, command in _commands(Path(folder)).items():
            servers[name] = stack.enter_context(start(*command))
            vectors[name] = _vectors(servers[name], texts)
        rates = {
            load: [{n: _rate(each, requests) for n, each in servers.items()} for _ in range(turns)]
            for load, requests in loads.items()
        }
    titles = [title for load in loads for title in (f"{load}, texts/s", f"Over {_PEER}")]
    print(header("Server", *titles, "Mean cosine"))
    for name in servers:
        cells = []
        for found in rates.values():
            ratios = [turn[name] / turn[_PEER] for turn in found]
            spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" * (name != _PEER)
            cells += [
                f"{median(turn[name] for turn in found):.0f}",
                f"{median(ratios):.2f}{spread}",
            ]
        print(row(name, *cells, f"{(vectors[name] * vectors[_PEER]).sum(axis=1).mean():.4f}"))


if __name__ == "__main__":
    typer.run(main)
