"""What Ray Serve costs: one replica, beside `primserve serve` and a Ray route that does nothing.

tests/deploy/with_ray python -m benchmarks.serving.ray_overhead [mlp] [minilm] [resnet-18]
"""

import socket
import tempfile
from pathlib import Path
from statistics import median
from typing import Annotated

import ray
import typer
from ray import serve
from starlette.requests import Request

from benchmarks.report import header, row
from benchmarks.serving.servers import rate, start, tool, workload
from primserve.ray_serve import build


async def _empty(request: Request) -> bytes:
    await request.body()
    return b"{}"


def _compare(name: str, folder: Path, turns: int, seconds: int) -> None:
    model, body = workload(name, folder)
    serve.run(build({"repository": str(model)}), name="primserve")
    route = f"/models/{name}/infer"
    with start(tool("primserve"), "serve", model, "--threads", 1) as alone:
        urls = f"http://127.0.0.1:8000{route}", "http://127.0.0.1:8000/empty", alone.url + route
        _, *rates = ([rate(url, body, seconds) for url in urls] for _ in range(turns + 1))
    shares = (f"{median(turn[0] / turn[other] for turn in rates):.3f}" for other in (1, 2))
    print(row(name, f"{median(turn[0] for turn in rates):.0f}", *shares), flush=True)


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None, turns: int = 5, seconds: int = 2
) -> None:
    if len(socket.if_nameindex()) > 1:
        raise SystemExit("run this through tests/deploy/with_ray")
    ray.init(log_to_driver=False)
    serve.start(proxy_location="HeadOnly")
    empty = serve.deployment(
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=64,
        logging_config={"enable_access_log": False},
    )(_empty)
    serve.run(empty.bind(), name="empty", route_prefix="/empty")
    print(
        header("Model", "On Ray, requests/s", "Over an empty Ray route", "Over `primserve serve`")
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in names or ["mlp"]:
            _compare(name, Path(folder), turns, seconds)


if __name__ == "__main__":
    typer.run(main)
