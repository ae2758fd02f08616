"""Bounded stress runs against the server. Prints a Markdown table, and exits with 1 if any fails.

    python -m benchmarks.serving.soak [RUN...]

A RUN is the name of a function here, in `hard_clients` or in `hard_task_clients`, or `capped` for
all of the last two.
"""

import asyncio
import itertools
import json
import multiprocessing
import resource
import shutil
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import psutil
import typer

from benchmarks.report import header, row
from benchmarks.serving import hard_task_clients
from benchmarks.serving.hard_clients import CLIENTS, Outcomes
from benchmarks.serving.servers import Server, free_port, start, tool, workload
from primserve.cli import hub

MB = 1e6
_MODELS = Path(__file__).parents[2] / "models"

_PROBE_MS = 250

# The capped runs' budget. Their server may not map more than the cap, which counts the untouched
# parts of its threads' stacks too, and may rise above its idle size by the budget and the margin.
_BUDGET, _CAP, _MARGIN_MB = 300 * 2**20, 2**30, 50

# What a run found, and whether it passed.
Verdict = tuple[str, bool]


def _serve(*arguments: object) -> AbstractContextManager[Server]:
    return start(tool("primserve"), "serve", *arguments)


def _resident(server: Server) -> float:
    return float(psutil.Process(server.process.pid).memory_info().rss / MB)


def _counts(counter: Counter[Any]) -> str:
    return ", ".join(f"{key}: {count}" for key, count in sorted(counter.items()))


def _network(folder: Path, shape: list[int | str], *ops: str) -> Path:
    """A chain of ops from `t0`, each on the result before."""
    network = {
        "format": 1,
        "inputs": [{"name": "t0", "dtype": "f32", "shape": shape}],
        "ops": [
            {"op": op, "inputs": [f"t{index}"], "outputs": [f"t{index + 1}"]}
            for index, op in enumerate(ops)
        ],
        "outputs": [f"t{len(ops)}"],
    }
    (folder / "chain.json").write_text(json.dumps(network))
    return folder / "chain.json"


def _add_from_hub(folder: Path, name: str, repository: str) -> None:
    hub.download(f"hf://{repository}").link(folder).rename(folder / name)


def _probe(server: Server, stop: Any, worst: Any, model: str | None) -> None:
    for number in itertools.count():
        if stop.wait(0.02):
            return
        started = time.perf_counter()
        status, _ = server.ask("GET", "/v2/health/ready")
        worst[0] = max(worst[0], (time.perf_counter() - started) * 1e3 if status == 200 else np.inf)
        worst[1] = max(worst[1], _resident(server))
        if model:
            body = b'{"inputs": {"x": [[%d]]}}' % number
            _, reply = server.ask("POST", f"/models/{model}/infer", body)
            worst[2 if json.loads(reply) == {"outputs": {"y": [[number]]}} else 3] += 1


@contextmanager
def _probing(server: Server, model: str | None = None) -> Iterator[Any]:
    """Gives the slowest probe in ms and the most memory in MB, from a process of its own.

    With an identity `model`, then also how many small requests it answered, and how many not.
    """
    context = multiprocessing.get_context("fork")
    stop, worst = context.Event(), context.Array("d", 4)
    (prober := context.Process(target=_probe, args=(server, stop, worst, model))).start()
    try:
        yield worst
    finally:
        stop.set()
        prober.join()
    if prober.exitcode:
        raise SystemExit("a probe got no answer")


def burst(folder: Path) -> Verdict:
    """256 ResNet-18 requests of 3 MB at once."""
    model, body = workload("resnet-18", folder)
    request = (
        b"POST /models/resnet-18/infer HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body) + body
    )

    async def send() -> int:
        loop = asyncio.get_running_loop()
        with socket.socket() as connection:
            connection.setblocking(False)
            await loop.sock_connect(connection, ("127.0.0.1", server.port))
            await loop.sock_sendall(connection, request)
            return int((await loop.sock_recv(connection, 65536)).split()[1])

    # From one thread: 256 of them would take this machine's cores away from the server.
    async def send_all() -> list[int]:
        return await asyncio.wait_for(asyncio.gather(*(send() for _ in range(256))), 90)

    with _serve(model) as server:
        before = _resident(server)
        with _probing(server) as worst:
            statuses = Counter(asyncio.run(send_all()))
    # The queue's 256 MiB, and as much again for socket buffers, the parser and a batch.
    bounded = worst[1] - before < 2 * 256 * 2**20 / MB
    return (
        f"statuses {_counts(statuses)}; memory {before:.0f} to {worst[1]:.0f} MB at most; "
        f"slowest probe {worst[0]:.0f} ms",
        statuses.keys() <= {200, 503} and statuses[200] > 0 and bounded and worst[0] < _PROBE_MS,
    )


def stalls(folder: Path) -> Verdict:
    """Health probes during a model's load, and during an identity on a large request."""
    model, _ = workload("resnet-18", folder)
    values = np.random.default_rng(0).random((1, 3, 720, 1200), np.float32)
    body = json.dumps({"inputs": {"t0": values.tolist()}}).encode()
    with_nan = body.replace(b"%r" % values.item(0), b"NaN", 1)
    requests = {
        "a load": ("PUT", "/models/resnet-18", b""),
        f"{len(body) / MB:.0f} MB of JSON": ("POST", "/models/chain/infer", body),
        "the same with a bare NaN": ("POST", "/models/chain/infer", with_nan),
    }
    slowest, statuses = {}, set()
    with _serve(model, _network(folder, ["n", 3, "h", "w"], "Reorder")) as server:
        for name, request in requests.items():
            with _probing(server) as worst:
                statuses.add(server.ask(*request)[0])
            slowest[name] = worst[0]
    return (
        "slowest probe during " + ", ".join(f"{name} {ms:.0f} ms" for name, ms in slowest.items()),
        statuses == {200} and max(slowest.values()) < _PROBE_MS,
    )


def reloads(folder: Path) -> Verdict:
    """16 clients on MiniLM through 10 reloads and SIGTERM, until the port is closed."""
    model, body = workload("minilm", folder)
    request, deadline = ("POST", "/models/minilm/infer", body), time.monotonic() + 90

    def keep_sending(_: int) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        with server.connect() as connection:
            while time.monotonic() < deadline:
                try:
                    status, reply = server.ask(*request, connection)
                    outcomes["answered" if (status, reply) == expected else f"wrong {status}"] += 1
                except ConnectionRefusedError:
                    break
                except ConnectionError:
                    # After the delay, a connection may be cut before the server has read from it.
                    outcomes["cut at closing" if time.monotonic() > closing else "lost"] += 1
                    connection.close()
        return outcomes

    with _serve(model, "--shutdown-delay", 3) as server, ThreadPoolExecutor(16) as pool:
        expected, closing = server.ask(*request), deadline
        clients = pool.map(keep_sending, range(16))
        loads = {server.ask("PUT", "/models/minilm")[0] for _ in range(10)}
        closing = time.monotonic() + 3
        server.process.terminate()
        outcomes, code = sum(clients, Counter[str]()), server.process.wait(30)
    return (
        f"requests {_counts(outcomes)}; exit status {code}",
        outcomes.keys() - {"cut at closing"} == {"answered"} and loads == {200} and code == 0,
    )


def _plateau(server: Server, steps: list[Callable[[], bool]]) -> Verdict:
    """Memory after the first tenth of the steps, which fills the caches, and after them all."""
    marks = []
    for part in steps[: len(steps) // 10], steps[len(steps) // 10 :]:
        if not all(step() for step in part):
            return "a request failed", False
        mappings = psutil.Process(server.process.pid).memory_maps(grouped=False)
        marks.append((_resident(server), len(mappings)))
    (early, early_maps), (late, late_maps) = marks
    return (
        f"{early:.1f} MB and {early_maps} mappings after {len(steps) // 10}, "
        f"{late:.1f} MB and {late_maps} after {len(steps)}",
        late < 1.05 * early and late_maps < 1.05 * early_maps,
    )


def shapes(folder: Path) -> Verdict:
    """20,000 distinct shapes."""
    distinct = np.random.default_rng(0).permutation(
        [*itertools.product(range(1, 101), range(1, 201))]
    )

    def infer(shape: list[int]) -> Callable[[], bool]:
        def step() -> bool:
            body = json.dumps({"inputs": {"t0": [[1] * shape[1]] * shape[0]}}).encode()
            return server.ask("POST", "/models/chain/infer", body, connection)[0] == 200

        return step

    model = _network(folder, ["batch", "n"], "SoftMax", "Exp", "LogSoftmax")
    with _serve(model) as server, server.connect() as connection:
        return _plateau(server, list(map(infer, distinct.tolist())))


def cycles(folder: Path) -> Verdict:
    """200 cycles of load, infer and unload, on ResNet-18."""
    model, body = workload("resnet-18", folder)
    route = "/models/resnet-18"

    def cycle() -> bool:
        requests = ("PUT", route, b""), ("POST", f"{route}/infer", body), ("DELETE", route, b"")
        return all(server.ask(*request)[0] == 200 for request in requests)

    with _serve(model) as server:
        return _plateau(server, [cycle] * 200)


def idle(folder: Path) -> Verdict:
    """Idle for 20 s, with gRPC on."""
    model, body = workload("minilm", folder)
    with _serve(model, "--grpc-port", 0) as server:
        server.ask("POST", "/models/minilm/infer", body)
        percent = psutil.Process(server.process.pid).cpu_percent(interval=20)
    return f"{percent:.1f}% of a core", percent < 1


def schema(folder: Path) -> Verdict:
    """schemathesis on `/openapi.json`, looking for a status of 5xx."""
    options = "--checks not_a_server_error --max-examples 100 --seed 0 --request-timeout 30"
    models = shutil.copytree(_MODELS, folder / "models")
    _add_from_hub(models, "embedder", hard_task_clients.EMBEDDER)
    # A reranker classifies too, and this is the name in that route's example.
    _add_from_hub(models, "sentiment", "cross-encoder/ms-marco-MiniLM-L6-v2")
    with _serve(models) as server:
        command = [str(tool("schemathesis")), "run", f"{server.url}/openapi.json", *options.split()]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    summary = " ".join(result.stdout.rpartition("Test cases:")[2].split("\n\n")[0].split())
    return (result.stdout, False) if result.returncode else (f"test cases: {summary}", True)


def _write_small_models(folder: Path) -> None:
    outer: dict[str, Any] = {"op": "MatMul", "inputs": ["x", "x"], "attrs": {"transpose_b": True}}
    for name, op in {"echo": {"op": "Reorder", "inputs": ["x"]}, "outer": outer}.items():
        inputs = [{"name": "x", "dtype": "f32", "shape": ["batch", "n"]}]
        network = {
            "format": 1,
            "inputs": inputs,
            "ops": [op | {"outputs": ["y"]}],
            "outputs": ["y"],
        }
        (folder / name).mkdir()
        (folder / name / "model.json").write_text(json.dumps(network))


def _capped(
    client: Callable[[Server], Outcomes], repository: str = ""
) -> Callable[[Path], Verdict]:
    """The client beside a well-behaved one, against a server with little memory and few files."""

    @wraps(client)
    def run(folder: Path) -> Verdict:
        _write_small_models(folder)
        if repository:
            _add_from_hub(folder, "task", repository)
        limits, grpc_port = ("prlimit", f"--data={_CAP}", "--nofile=1024"), free_port()
        flags = "--memory-budget", _BUDGET, "--grpc-port", grpc_port
        with start(*limits, tool("primserve"), "serve", folder, *flags) as server:
            server.grpc_port, before = grpc_port, _resident(server)
            with _probing(server, "echo") as found:
                outcomes = client(server)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / MB
            time.sleep(3)  # the server returns memory once a second
            after = _resident(server)
        slowest, _, answered, lost = found
        return (
            f"{_counts(outcomes)}; memory {before:.0f}, {peak:.0f} at most, then {after:.0f} MB; "
            f"slowest probe {slowest:.0f} ms; "
            f"{lost:.0f} of {answered + lost:.0f} other requests lost",
            not outcomes.keys() & {500, "500", "CANCELLED", "INTERNAL", "UNKNOWN"}
            and peak - before < _BUDGET / MB + _MARGIN_MB
            and after - before < _MARGIN_MB
            and slowest < _PROBE_MS
            and not lost,
        )

    return run


_CAPPED = {client.__name__: _capped(client) for client in CLIENTS}
_CAPPED |= {
    each.__name__: _capped(each, model) for each, model in hard_task_clients.CLIENTS.items()
}
_RUNS = {run.__name__: run for run in (burst, stalls, reloads, shapes, cycles, idle, schema)}
_RUNS |= _CAPPED


def main(names: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    print(header("Run", "Result"))
    failed = []
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name in _CAPPED if names == ["capped"] else names or _RUNS:
        with tempfile.TemporaryDirectory() as folder:
            found, passed = _RUNS[name](Path(folder))
        print(row(str(_RUNS[name].__doc__).removesuffix("."), found), flush=True)
        failed += [] if passed else [name]
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    typer.run(main)
