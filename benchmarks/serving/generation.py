"""Tokens per second through /v1/completions, beside llama.cpp's server on the same GGUF files.

    python -m benchmarks.serving.generation LLAMA_SERVER FILE.gguf... [--case prompt]

Each case starts both servers anew, so that the peer has only the context that the case needs, and
each peak of memory is that case's own. They take turns, and the idle one is stopped.
"""

import json
import re
import selectors
import signal
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from enum import StrEnum
from http.client import HTTPResponse
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from benchmarks.report import header, median_turn, ratio, row
from benchmarks.serving.servers import Server, start, tool
from primserve.native import Engine

_MOST_MEMORY = 1.25
_TIMEOUT = 600
# The prompt that warms a server up, and shows how many tokens a word has.
_SAMPLE_WORDS = 100
# A thread's share of the array that measures bandwidth. It is several times any cache.
_STREAMED_BYTES = 2**28


class Case(StrEnum):
    PROMPT = "prompt"
    ONE = "one"
    EIGHT = "eight"
    LONG = "long"


class Work(NamedTuple):
    title: str
    users: int
    prompt_tokens: int
    new_tokens: int
    target: float | None
    # Reading so long a prompt is slow and is not what is timed, so later turns find it cached.
    repeats_prompt: bool = False


_WORK = {
    Case.PROMPT: Work("A prompt of 500 tokens", 1, 500, 1, 1.5),
    Case.ONE: Work("Decoding, one user", 1, 16, 128, 1.2),
    Case.EIGHT: Work("Decoding, eight users", 8, 16, 64, 1.5),
    Case.LONG: Work("Decoding at 4,000 tokens", 1, 4000, 32, None, repeats_prompt=True),
}


class Answer(NamedTuple):
    """The times are seconds since the first request of its turn was sent."""

    first_token: float
    # The tokens that came at that time. A server may send several together.
    early_tokens: int
    end: float
    prompt_tokens: int
    cached_tokens: int


class Prompts:
    """Words of the licence, which is English that every checkout has, in a new order each time."""

    def __init__(self) -> None:
        self._words = (Path(__file__).parents[2] / "LICENSE").read_text().split()
        self._random = np.random.default_rng(0)

    def make(self, words: int) -> str:
        return " ".join(self._random.choice(self._words, words))


class _Received(BytesIO):
    """Stands in for the socket from which `HTTPResponse` reads."""

    def makefile(self, *_: object) -> BytesIO:
        return self


def _request(prompt: str, tokens: int) -> bytes:
    fields = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def _usage(received: bytes, tokens: int) -> dict[str, Any]:
    response = HTTPResponse(_Received(received))  # type: ignore[arg-type]
    response.begin()
    text = response.read().decode()
    events = [json.loads(each) for each in re.findall(r"^data: (\{.*)$", text, re.MULTILINE)]
    usage: dict[str, Any] = (events and events[-1].get("usage")) or {}
    if usage.get("completion_tokens") != tokens:
        raise SystemExit(f"expected {tokens} tokens, got {response.status}: {text[-500:]}")
    return usage


def _complete(server: Server, prompts: Sequence[str], tokens: int) -> list[Answer]:
    """The client shares the cores, so it only stores the bytes until all have come."""
    server.process.send_signal(signal.SIGCONT)
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        address = "127.0.0.1", server.port
        users = [stack.enter_context(socket.create_connection(address)) for _ in prompts]
        received, firsts, ends = [b""] * len(users), [0.0] * len(users), [0.0] * len(users)
        early = [0] * len(users)
        requests, started = [_request(prompt, tokens) for prompt in prompts], time.perf_counter()
        for index, user in enumerate(users):
            user.sendall(requests[index])
            selector.register(user, selectors.EVENT_READ, index)
        while not all(ends):
            if not (ready := selector.select(_TIMEOUT)):
                raise SystemExit(f"no answer within {_TIMEOUT} s")
            for key, _ in ready:
                index, now = key.data, time.perf_counter() - started
                received[index] += (data := users[index].recv(2**16))
                if not data or not b"HTTP/1.1 200".startswith(received[index][:12]):
                    raise SystemExit(f"a request failed: {received[index][-500:]!r}")
                if not early[index]:
                    firsts[index], early[index] = now, received[index].count(b"data: ")
                if early[index] and received[index].endswith(b"\r\n0\r\n\r\n"):
                    ends[index] = now
                    selector.unregister(users[index])
    server.process.send_signal(signal.SIGSTOP)
    usages = [_usage(each, tokens) for each in received]
    return [
        Answer(*timed, each["prompt_tokens"], each["prompt_tokens_details"]["cached_tokens"])
        for timed, each in zip(zip(firsts, early, ends, strict=True), usages, strict=True)
    ]


def _seconds_per_token(work: Work, answers: list[Answer]) -> float:
    one = answers[0]
    if work.new_tokens == 1:
        return one.first_token / (one.prompt_tokens - one.cached_tokens)
    if work.users == 1:
        return (one.end - one.first_token) / (work.new_tokens - one.early_tokens)
    # One user's short prompt is read while others decode, so here the prompts' time counts too.
    return max(each.end for each in answers) / (work.users * work.new_tokens)


def _peak_memory(server: Server) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def _peer_options(work: Work, threads: int) -> list[object]:
    # A tenth more, since a prompt's length in tokens is only estimated. It allots in 256s.
    needed = max(1.1 * work.prompt_tokens + work.new_tokens, 2 * _SAMPLE_WORDS)
    context = work.users * 256 * int(np.ceil(needed / 256))
    sizes = ["--threads", threads, "--parallel", work.users, "--ctx-size", context]
    # On a CPU it reads a prompt faster in 128s than in its default 512s, and in less memory.
    speed = ["--flash-attn", "on", "--ubatch-size", 128]
    # Its store of old prompts and its mapping of the file would only add to its memory.
    return [*sizes, *speed, "--cache-ram", 0, "--load-mode", "none", "--no-webui"]


def _run(
    commands: Sequence[Sequence[object]], work: Work, turns: int
) -> tuple[list[list[float]], list[int]]:
    """The seconds for a token in each turn, and the peaks of memory. Ours come first."""
    prompts, times = Prompts(), []
    with ExitStack() as stack:
        servers, sample = [], [prompts.make(_SAMPLE_WORDS)]
        for command in commands:
            servers.append(stack.enter_context(start(*command, health="/health")))
            (warm,) = _complete(servers[-1], sample, 8)
        words = round(work.prompt_tokens * _SAMPLE_WORDS / warm.prompt_tokens)
        for turn in range(turns):
            if not (turn and work.repeats_prompt):
                texts = [prompts.make(words) for _ in range(work.users)]
            answers = [_complete(server, texts, work.new_tokens) for server in servers]
            if len({tuple(each.prompt_tokens for each in found) for found in answers}) > 1:
                raise SystemExit(f"the servers tokenise differently: {answers}")
            times.append([_seconds_per_token(work, found) for found in answers])
        return times, [*map(_peak_memory, servers)]


def _bandwidth(threads: int) -> float:
    """The most bytes a second that so many threads were seen to read from memory."""
    arrays, best = [np.ones(_STREAMED_BYTES // 4, np.int32) for _ in range(threads)], np.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            started = time.perf_counter()
            list(pool.map(np.max, arrays))
            best = min(best, time.perf_counter() - started)
    return threads * _STREAMED_BYTES / best


def _judged(value: float, target: float | None, is_met: bool) -> str:
    return f"{value:.2f}" + ("" if target is None or is_met else f", misses {target}")


def main(
    llama_server: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    files: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False)],
    case: Annotated[list[Case] | None, typer.Option(help="Repeatable. Default: all.")] = None,
    turns: int = 3,
    threads: int | None = None,
    peer_options: Annotated[str, typer.Option(help="More flags for llama-server.")] = "",
) -> None:
    threads = Engine(threads).threads
    bandwidth = _bandwidth(threads)
    print(f"Threads: {threads}. Memory is read at {bandwidth / 1e9:.1f} GB/s.\n")
    rates = "primserve, tokens/s", "llama.cpp", "Ratio", "Its range"
    print(header("File", "Work", *rates, "Share of bandwidth", "Peak MB", "Ratio"), flush=True)
    for file in files:
        for work in (_WORK[each] for each in case or Case):
            ours = [tool("primserve"), "serve", file, "--threads", threads]
            peer = [llama_server, "-m", file, *_peer_options(work, threads), *peer_options.split()]
            times, peaks = _run([ours, peer], work, turns)
            middle, ratios, memory = median_turn(times), [*map(ratio, times)], peaks[0] / peaks[1]
            # A token takes one pass over the file, as long as the KV cache is small beside that.
            shares = [f"{file.stat().st_size / each / bandwidth:.0%}" for each in middle]
            cells = (
                *(f"{1 / each:.0f}" for each in middle),
                _judged(ratio(middle), work.target, ratio(middle) >= (work.target or 0)),
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                " and ".join(shares) if work is _WORK[Case.ONE] else "",
                " and ".join(f"{each / 1e6:.0f}" for each in peaks),
                _judged(memory, _MOST_MEMORY, memory <= _MOST_MEMORY),
            )
            print(row(file.stem, work.title, *cells), flush=True)


if __name__ == "__main__":
    typer.run(main)
