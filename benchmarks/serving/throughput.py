"""Requests per second at 16 connections, measured with wrk, beside the fastest Python peer.

    python -m benchmarks.serving.throughput [mlp] [minilm] [resnet-18]

The two servers take turns, and each is stopped while the other is timed.
"""

import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.report import header, median_turn, ratio, row
from benchmarks.serving.servers import WORKLOADS, Server, rate, start, tool, workload


def _outputs(server: Server, route: str, body: bytes) -> np.ndarray:
    outputs = json.loads(server.ask("POST", route, body)[1])["outputs"]
    return np.concatenate([np.ravel(values) for values in outputs.values()])


def _turn(server: Server, route: str, body: bytes, seconds: int) -> float:
    server.process.send_signal(signal.SIGCONT)
    found = rate(server.url + route, body, seconds)
    _outputs(server, route, body)  # waits out what wrk left behind
    server.process.send_signal(signal.SIGSTOP)
    return found


def _compare(name: str, folder: Path, turns: int, seconds: int) -> None:
    model, body = workload(name, folder)
    route = f"/models/{name}/infer"
    with (
        start(tool("primserve"), "serve", model) as ours,
        start(sys.executable, "-m", "benchmarks.serving.peer", model) as peer,
    ):
        found, expected = (_outputs(server, route, body) for server in (ours, peer))
        if np.abs(found - expected).max() > 2e-4 * np.abs(expected).max():
            raise SystemExit(f"{name}: the two servers disagree")
        for server in (peer, ours):
            _turn(server, route, body, 1)
        times = [
            [1 / _turn(server, route, body, seconds) for server in (ours, peer)]
            for _ in range(turns)
        ]
    turn, ratios = median_turn(times), [ratio(each) for each in times]
    rates, spread = (f"{1 / time:.1f}" for time in turn), f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(row(name, *rates, f"{ratio(turn):.2f}", spread), flush=True)


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None, turns: int = 7, seconds: int = 5
) -> None:
    print(header("Model", "primserve, requests/s", "Peer", "Ratio", "Range"))
    with tempfile.TemporaryDirectory() as folder:
        for name in names or WORKLOADS:
            _compare(name, Path(folder), turns, seconds)


if __name__ == "__main__":
    typer.run(main)
