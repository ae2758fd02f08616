"""Times engines on one file. They take turns, and each is stopped while another runs."""

import json
import math
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from primserve.bench import worker
from primserve.errors import Error
from primserve.native import Array
from primserve.tensors.numpy_files import write_npz


class Entry(NamedTuple):
    engine: str
    threads: int
    file: Path | None = None  # in place of the one that the others run
    fpmath: str = "f32"


@dataclass
class Result:
    engine: str
    outputs: list[Array]
    version: str
    import_seconds: float
    load_seconds: float  # from then to the first answer
    peak_bytes: int = 0
    turns: list[float] = field(default_factory=list)  # the median latency of each

    @property
    def latency(self) -> float:
        return median(self.turns)

    def speedup_over(self, other: "Result") -> float:
        """The machine's speed drifts, so only neighbouring turns are compared."""
        return median(theirs / ours for ours, theirs in zip(self.turns, other.turns, strict=True))

    def difference_from(self, other: "Result") -> float:
        # After a file's own outputs, primserve may give those of its task.
        count = min(len(self.outputs), len(other.outputs))
        return difference(self.outputs[:count], other.outputs[:count])


def difference(outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest difference in any output, as a share of that output's largest finite value."""
    shares = [0.0]
    for found, wanted in zip(outputs, expected, strict=True):
        if wanted.dtype.kind in "OU":
            shares.append(0 if found.tolist() == wanted.tolist() else math.inf)
            continue
        a, b = found.astype(float), wanted.astype(float)
        finite = np.isfinite(b)
        if a.shape != b.shape or not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return math.inf
        a, b = a[finite], b[finite]
        shares.append(np.abs(a - b).max(initial=0) / (np.abs(b).max(initial=0) or 1))
    return float(np.max(shares))


def installed_peers() -> list[str]:
    return [name for name in worker.LOADERS if name != "primserve" and find_spec(name)]


def _answer(process: "subprocess.Popen[str]", engine: str) -> Any:
    assert process.stdout
    if not (line := process.stdout.readline()):
        raise Error(f"{engine} could not run the model")
    # Idle workers spin, and would take a core from whoever is timed next.
    process.send_signal(signal.SIGSTOP)
    return json.loads(line)


def compare_engines(
    path: Path,
    inputs: Mapping[str, Array],
    entries: Sequence[Entry],
    turns: int = 7,
    seconds: float = 1.0,
) -> list[Result]:
    """`seconds` is the length of one turn."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        inputs_file, outputs_file = folder / "inputs.npz", folder / "outputs.npz"
        inputs_file.write_bytes(write_npz(inputs))
        running = []
        for engine, threads, file, fpmath in entries:
            arguments = (
                worker.__file__,
                engine,
                file or path,
                threads,
                fpmath,
                inputs_file,
                outputs_file,
            )
            command, pipe = [sys.executable, "-P", *map(str, arguments)], subprocess.PIPE
            process = stack.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            )
            stack.callback(process.kill)
            figures = _answer(process, engine)
            with np.load(outputs_file) as outputs:
                running.append((process, Result(engine, list(outputs.values()), **figures)))
        for _ in range(turns):
            for process, result in running:
                process.send_signal(signal.SIGCONT)
                print(seconds, file=process.stdin, flush=True)
                times, result.peak_bytes = _answer(process, result.engine)
                result.turns.append(median(times))
        return [result for _, result in running]
