"""primserve against ONNX Runtime and OpenVINO, on the same files with the same threads.

    python -m benchmarks.compare [--turns N] [--seconds S] [WORD...]

Prints Markdown tables. Words pick the cases whose names contain one. Run nothing else meanwhile.
"""

import argparse
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from benchmarks import zoo
from benchmarks.report import header, median_turn, ratio, row
from primserve.bench.compare import Entry, Result, compare_engines
from primserve.native import Engine

TOLERANCE = 2e-4


class Case(NamedTuple):
    model: str
    size: tuple[int, ...]  # the free dimensions
    padded: bool = False

    def __str__(self) -> str:
        return f"{self.model} {'x'.join(map(str, self.size))}{' padded' * self.padded}"

    def inputs(self) -> dict[str, Any]:
        return zoo.sample_inputs(self.model, self.size, self.padded)


# The kernels and passes were tuned on these.
TUNED = [
    Case("resnet-18", (1,)),
    Case("resnet-50", (1,)),
    Case("resnet-50", (8,)),
    Case("mobilenet-v2", (1,)),
    Case("vit-base", (1,)),
    Case("minilm", (1, 16)),
    Case("minilm", (1, 128)),
    Case("distilbert", (1, 128)),
    Case("distilbert", (8, 128), padded=True),
]
# These show whether the gains carry over to other models.
OTHERS = [
    Case("convnext", (1,)),
    Case("regnet", (1,)),
    Case("whisper-tiny-encoder", (1,)),
    Case("wav2vec2", (1, 80000)),
]
CASES = TUNED + OTHERS


def median_milliseconds(results: list[Result]) -> list[float]:
    """Each engine's latency in the turn with the median ratio."""
    return [time * 1e3 for time in median_turn(zip(*(r.turns for r in results), strict=True))]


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

    print(header("Case", "primserve, ms", "ONNX Runtime", "OpenVINO", "Ratio", "Difference"))
    ratios, costs, differences = {}, [], []
    for case in cases:
        results = compare_engines(
            zoo.fetch(case.model), case.inputs(), entries, options.turns, options.seconds
        )
        times = median_milliseconds(results)
        ratios[case] = ratio(times)
        differences.append(results[0].difference_from(results[1]))
        cells = (f"{figure:.2f}" for figure in (*times, ratios[case]))
        print(row(case, *cells, f"{differences[-1]:.0e}"), flush=True)
        figures = (("import_seconds", 1e3), ("load_seconds", 1e3), ("peak_bytes", 1e-6))
        costs.append(row(case, *(_each(results, *figure) for figure in figures)))
    if cases == CASES:
        tuned, others = (geometric_mean(ratios[c] for c in group) for group in (TUNED, OTHERS))
        print(
            f"\nThe geometric mean is {tuned:.2f} over the first {len(TUNED)} cases, "
            f"and {others:.2f} over the last {len(OTHERS)}."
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
