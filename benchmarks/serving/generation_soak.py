"""Generation under a budget too small for its clients, some of whom leave. Exits with 1 on a fault.

    python -m benchmarks.serving.generation_soak [MODEL]

Every answer that is read to its end must be the one that its request got alone.
"""

import json
import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.report import header, row
from benchmarks.serving.servers import Server, start, tool

# How a client behaves: it reads a whole reply or a stream, or leaves during either.
_MANNERS = ("whole", "streamed", "leaves the stream", "leaves at once")

# Ids that every vocabulary has, past the control tokens that many begin with.
_IDS = range(20, 300)

_SETTLING_SECONDS = 30


@dataclass
class Findings:
    outcomes: Counter[str]
    preemptions: int
    pages_in_use: int
    peak_bytes: int

    @property
    def lost(self) -> int:
        kept = {"answered", "left", "refused"}
        return sum(count for outcome, count in self.outcomes.items() if outcome not in kept)


def _metrics(server: Server) -> dict[str, int]:
    found = {}
    for family in text_string_to_metric_families(server.ask("GET", "/metrics")[1].decode()):
        for sample in family.samples:
            kind = sample.labels.get("state") or sample.labels.get("kind") or ""
            found[f"{sample.name.removeprefix('primserve_')} {kind}".strip()] = int(sample.value)
    return found


def _requests(longest: int, answer: int) -> list[dict[str, Any]]:
    """Long and short prompts, of which every other begins in the same way."""
    draw = random.Random(0)
    common = draw.choices(_IDS, k=longest // 4)
    return [
        {
            "model": "model",
            "prompt": common * (seed % 2) + draw.choices(_IDS, k=length - len(common) * (seed % 2)),
            "max_tokens": answer,
            "n": 1 + (seed % 3 == 2),
            "seed": seed,
            "ignore_eos": True,
        }
        for seed, length in enumerate(
            [longest, longest // 2, 5, longest // 3, 40, longest // 4 + 9]
        )
    ]


def _ask(server: Server, request: dict[str, Any], manner: str) -> dict[int, str] | str:
    """The text of each choice, or else what became of the request."""
    body = json.dumps(request | {"stream": manner in ("streamed", "leaves the stream")})
    with server.connect() as connection:
        connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
        if manner == "leaves at once":
            time.sleep(0.02)
            return "left"
        with connection.getresponse() as reply:
            if reply.status != 200:
                return "refused" if reply.status == 503 else f"status {reply.status}"
            if manner == "leaves the stream":
                reply.readline()
                return "left"
            data = reply.read()
    events = [data] if manner == "whole" else data.split(b"data: ")[1:-1]
    texts: dict[int, str] = {}
    for event in map(json.loads, events):
        for choice in event.get("choices", ()):
            texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
    return texts


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _SETTLING_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def soak(server: Server, clients: int, rounds: int, longest: int, answer: int) -> Findings:
    """The server's one model is named `model`. Each client sends a request in each round."""

    def client(number: int) -> Counter[str]:
        draw, outcomes = random.Random(number), Counter[str]()
        for turn in range(rounds):
            index = draw.randrange(len(requests))
            found = _ask(server, requests[index], _MANNERS[(number + turn) % len(_MANNERS)])
            verdict = "answered" if found == expected[index] else "another text"
            outcomes[found if isinstance(found, str) else verdict] += 1
            used.append(_metrics(server)["memory_used_bytes"])
        return outcomes

    requests, used = _requests(longest, answer), list[int]()
    expected = [_ask(server, each, "whole") for each in requests]
    if failures := [each for each in expected if isinstance(each, str)]:
        raise SystemExit(f"even alone, a request was not answered: {failures[0]}")
    with ThreadPoolExecutor(clients) as pool:
        outcomes = sum(pool.map(client, range(clients)), Counter[str]())
    _wait_until(
        lambda: not (now := _metrics(server))["queue_requests"] and not now["kv_pages used"]
    )
    after = _metrics(server)
    return Findings(outcomes, after["preemptions_total"], after["kv_pages used"], max(used))


def _resident_peak(server: Server) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def main(
    model: Annotated[str, typer.Argument()] = "hf://HuggingFaceTB/SmolLM2-135M-Instruct",
    room: Annotated[int, typer.Option(help="MB of budget beyond the loaded model.")] = 72,
    clients: int = 12,
    rounds: int = 4,
    longest: Annotated[int, typer.Option(help="The tokens of the longest prompt.")] = 800,
    answer: Annotated[int, typer.Option(help="The tokens of each answer.")] = 96,
) -> None:
    command = tool("primserve"), "serve", model, "--name", "model", "--request-timeout", 600
    with start(*command) as server:
        budget = _metrics(server)["memory_used_bytes"] + room * 10**6
    with start(*command, "--memory-budget", budget) as server:
        found = soak(server, clients, rounds, longest, answer)
        peak = _resident_peak(server)
    outcomes = ", ".join(f"{name}: {count}" for name, count in sorted(found.outcomes.items()))
    sizes = budget, found.peak_bytes, peak
    print(header("Requests", "Preemptions", "Pages leaked", "Budget, MB", "Charged", "Resident"))
    print(row(outcomes, found.preemptions, found.pages_in_use, *(f"{s / 1e6:.0f}" for s in sizes)))
    if found.lost or found.pages_in_use:
        raise SystemExit("failed")


if __name__ == "__main__":
    typer.run(main)
