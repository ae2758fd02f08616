"""The C library against oneDNN, with the same threads.

    python -m benchmarks.primitives ONEDNN_PREFIX [--turns N] [--seconds S] [WORD...]

Prints Markdown tables. Words pick the suites or cases whose names contain one. It needs Linux and a
C++ compiler. Run nothing else meanwhile.
"""

import argparse
import os
import signal
import subprocess
import time
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from itertools import islice
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.primitives import gemm, rnn
from benchmarks.report import header, median_turn, ratio, row
from primserve.native import Engine

SUITES = [*gemm.SUITES, *rnn.SUITES]
HERE = Path(__file__).parent
TOLERANCE = 2e-4
# OpenMP's barriers turn a stolen core into a wait of several milliseconds, which would flatter us.
MOST_WAITING = 0.1
TRIES_PER_TURN = 20


class Worker:
    """A program built on worker.h. It is stopped between questions, since idle workers spin."""

    def __init__(self, stack: ExitStack, program: str, flags: list[str]) -> None:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        self.results_file = folder / "results"
        source, binary = HERE / f"{program}.cpp", folder / program
        subprocess.run(["c++", "-std=c++20", "-O1", source, "-o", binary, *flags], check=True)
        pipe = subprocess.PIPE
        self.process = stack.enter_context(
            subprocess.Popen([binary, self.results_file], stdin=pipe, stdout=pipe, text=True)
        )
        stack.callback(self.process.kill)

    def ask(self, question: str) -> str:
        assert self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        print(question, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise SystemExit(f"no answer to {question!r}")
        self.process.send_signal(signal.SIGSTOP)
        return answer.strip()

    def _waited(self) -> float:
        """How long its threads have been ready to run, but without a core."""
        files = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[1]) for each in files) / 1e9

    def turn(self, seconds: float) -> float | None:
        """The median time of a run, unless another process got in the way."""
        waited, start = self._waited(), time.perf_counter()
        latency = float(self.ask(f"time {seconds}"))
        share = (self._waited() - waited) / (time.perf_counter() - start)
        return latency if share < MOST_WAITING else None


def _flags(library: str, headers: Path, folder: Path) -> list[str]:
    return [f"-I{headers}", f"-L{folder}", f"-Wl,-rpath,{folder}", f"-l{library}"]


def _compare(case: str, workers: list[Worker], turns: int, seconds: float) -> float:
    """Prints the case's row, and returns its ratio."""
    names = [each.ask(f"case {case}") for each in workers]
    ours, theirs = (np.fromfile(each.results_file, np.float32) for each in workers)
    if not (difference := np.abs(ours - theirs).max() / np.abs(theirs).max()) <= TOLERANCE:
        raise SystemExit(f"{case}: the results differ by {difference} of the largest")
    tries = ([each.turn(seconds) for each in workers] for _ in range(turns * TRIES_PER_TURN))
    times = list(islice(((own, peer) for own, peer in tries if own and peer), turns))
    if len(times) < turns:
        raise SystemExit(f"{case}: other processes keep taking the cores")
    own, peer = turn = median_turn(times)
    cells = f"{own * 1e3:.3f}", names[0], f"{peer * 1e3:.3f}", names[1], f"{ratio(turn):.2f}"
    print(row(case, *cells), flush=True)
    return ratio(turn)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("onednn", type=Path, help="the folder with oneDNN's include/ and lib/")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.05)
    parser.add_argument("--threads", type=int, default=Engine().threads)
    options = parser.parse_intermixed_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    # Unbound, a woken OpenMP team may start on one core and spin against itself.
    os.environ["OMP_PROC_BIND"] = "true"
    # The build installs the library beside this module.
    ours = Path(str(import_module("primserve.native._declarations").__file__)).parent
    peer = options.onednn.resolve()
    builds = [
        _flags("primserve", HERE.parents[1] / "native/include", ours),
        ["-DONEDNN", *_flags("dnnl", peer / "include", peer / "lib")],
    ]

    summary = []
    with ExitStack() as stack:
        start = cache(lambda program: [Worker(stack, program, flags) for flags in builds])
        for name, program, cases in SUITES:
            chosen = [c for c in cases if any(w in f"{name} {c}" for w in options.words or [""])]
            if not chosen:
                continue
            print("", header(name, "primserve, ms", "", "oneDNN, ms", "", "Ratio"), sep="\n")
            ratios = [_compare(c, start(program), options.turns, options.seconds) for c in chosen]
            figures = (f"{each(ratios):.2f}" for each in (geometric_mean, min, max))
            summary.append(row(name, len(ratios), *figures))
    if not summary:
        parser.error(f"the suites are: {'; '.join(suite.name for suite in SUITES)}")
    print("", header("Suite", "Cases", "Ratio", "Lowest", "Highest"), sep="\n")
    print(*summary, f"\n{options.threads} threads", sep="\n")


if __name__ == "__main__":
    main()
