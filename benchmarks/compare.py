"""primserve against ONNX Runtime and OpenVINO, on the same files with the same threads.

    python -m benchmarks.compare [--turns N] [--seconds S] [WORD...]

Prints Markdown tables. Words pick the cases whose names contain one. Run nothing else meanwhile.
"""

import argparse
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from benchmarks import zoo
from primserve.bench.race import Entry, Result, race
from primserve.native import Engine

TOLERANCE = 2e-4


class Case(NamedTuple):
    model: str
    size: tuple[int, ...]  # the free dimensions
    target: float | None = None
    padded: bool = False

    def __str__(self) -> str:
        return f"{self.model} {'x'.join(map(str, self.size))}{' padded' * self.padded}"

    def inputs(self) -> dict[str, Any]:
        return zoo.sample_inputs(self.model, self.size, self.padded)


CASES = [
    Case("resnet-18", (1,), 1.4),
    Case("resnet-50", (1,), 1.15),
    Case("resnet-50", (8,), 1.25),
    Case("mobilenet-v2", (1,), 1.1),
    Case("vit-base", (1,), 1.05),
    Case("minilm", (1, 16), 1.15),
    Case("minilm", (1, 128), 1.15),
    Case("distilbert", (1, 128), 1.15),
    Case("distilbert", (8, 128), 1.8, padded=True),
    # These have no target of their own: they show whether the gains carry over.
    Case("convnext", (1,)),
    Case("regnet", (1,)),
    Case("whisper-tiny-encoder", (1,)),
    Case("wav2vec2", (1, 80000)),
]


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> str:
    return f"{row(*titles)}\n{row(*['---'] * len(titles))}"


def _each(results: list[Result], figure: str, scale: float) -> str:
    return " / ".join(f"{getattr(result, figure) * scale:.0f}" for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--threads", type=int, default=Engine().threads)
    options = parser.parse_args()
    entries = [Entry(name, options.threads) for name in ("primserve", "onnxruntime", "openvino")]
    cases = [c for c in CASES if not options.words or any(word in str(c) for word in options.words)]
    if not cases:
        parser.error(f"the cases are: {', '.join(map(str, CASES))}")

    print(
        header("Case", "primserve, ms", "ONNX Runtime", "OpenVINO", "Ratio", "Target", "Difference")
    )
    targeted, costs, differences = [], [], []
    for case in cases:
        results = race(
            zoo.fetch(case.model), case.inputs(), entries, options.turns, options.seconds
        )
        ours, *peers = results
        ratio = min(ours.speedup_over(peer) for peer in peers)
        differences.append(ours.difference_from(peers[0]))
        targeted += [ratio] * bool(case.target)
        times = [f"{result.latency * 1e3:.2f}" for result in results]
        print(
            row(case, *times, f"{ratio:.2f}", case.target or "", f"{differences[-1]:.0e}"),
            flush=True,
        )
        figures = (("import_seconds", 1e3), ("load_seconds", 1e3), ("peak_bytes", 1e-6))
        costs.append(row(case, *(_each(results, *figure) for figure in figures)))
    if targeted:
        print(
            f"\nGeometric mean of the {len(targeted)} with targets: {geometric_mean(targeted):.2f}"
        )
    print(
        "",
        header("Case", "Import, ms", "Load to first answer, ms", "Peak memory, MB"),
        *costs,
        sep="\n",
    )
    print(f"\n{', '.join(f'{r.engine} {r.version}' for r in results)}; {options.threads} threads")
    if not np.max(differences) <= TOLERANCE:
        raise SystemExit(f"results differ from ONNX Runtime's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
