"""primserve against ONNX Runtime and OpenVINO, on the same files with the same threads.

    python -m benchmarks.compare [--turns N] [--seconds S] [--threads N] [WORD...]

Prints Markdown tables. Words pick the cases whose names or groups contain one. Run nothing else
meanwhile.
"""

from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from benchmarks import options, zoo
from benchmarks.report import header, median_turn, ratio, row
from primserve.bench.compare import Result

TOLERANCE = 2e-4


class Case(NamedTuple):
    model: str
    size: tuple[int, ...]  # the free dimensions
    padded: bool = False

    def __str__(self) -> str:
        return f"{self.model} {'x'.join(map(str, self.size))}{' padded' * self.padded}"

    def inputs(self) -> dict[str, Any]:
        return zoo.sample_inputs(self.model, self.size, self.padded)


GROUPS = {
    "classic": [
        Case("resnet-18", (1,)),
        Case("resnet-50", (1,)),
        Case("resnet-50", (8,)),
        Case("mobilenet-v2", (1,)),
        Case("vit-base", (1,)),
        Case("minilm", (1, 16)),
        Case("minilm", (1, 128)),
        Case("distilbert", (1, 128)),
        Case("distilbert", (8, 128), padded=True),
    ],
    "large": [
        Case("convnext", (1,)),
        Case("regnet", (1,)),
        Case("whisper-tiny-encoder", (1,)),
        Case("wav2vec2", (1, 80000)),
    ],
    # Mobile, detection, speech and text models, which spend less of their time in large matmuls.
    "varied": [
        Case("ppocr-detector", (1, 3, 480, 960)),
        Case("ppocr-recogniser", (1, 3, 48, 320)),
        Case("ppocr-orientation", (1, 3, 48, 192)),
        Case("efficientnet-b0", (1,)),
        Case("mobilenet-v3", (1,)),
        Case("shufflenet-v2", (1,)),
        Case("densenet-121", (1,)),
        Case("unet", (1,)),
        Case("yolo-v8n", (1,)),
        Case("swin-tiny", (1,)),
        Case("mobilevit-xs", (1,)),
        Case("segformer-b0", (1,)),
        Case("conformer", (1,)),
        Case("lstm", (1,)),
        Case("deberta-v3", (1, 128)),
        Case("t5-encoder", (1, 128)),
        Case("magika", (1,)),
    ],
}
CASES = {f"{case} ({group})": case for group, cases in GROUPS.items() for case in cases}


def median_milliseconds(results: list[Result]) -> list[float]:
    """Each engine's latency in the turn with the median ratio."""
    return [time * 1e3 for time in median_turn(zip(*(r.turns for r in results), strict=True))]


def _each(results: list[Result], figure: str, scale: float) -> str:
    return " / ".join(f"{getattr(result, figure) * scale:.0f}" for result in results)


def main() -> None:
    timing = options.parse(options.parser(__doc__, seconds=0.5), CASES)
    entries = timing.entries("primserve", "onnxruntime", "openvino")
    print(header("Case", "primserve, ms", "ONNX Runtime", "OpenVINO", "Ratio", "Difference"))
    ratios, costs, differences = {}, [], []
    for case in map(CASES.__getitem__, timing.names):
        results = timing.compare(zoo.fetch(case.model), case.inputs(), entries)
        times = median_milliseconds(results)
        ratios[case] = ratio(times)
        differences.append(results[0].difference_from(results[1]))
        cells = (f"{figure:.2f}" for figure in (*times, ratios[case]))
        print(row(case, *cells, f"{differences[-1]:.0e}"), flush=True)
        figures = (("import_seconds", 1e3), ("load_seconds", 1e3), ("peak_bytes", 1e-6))
        costs.append(row(case, *(_each(results, *figure) for figure in figures)))
    for group, cases in GROUPS.items():
        if ratios.keys() >= set(cases):
            mean = geometric_mean(ratios[case] for case in cases)
            print(f"\nThe geometric mean of the {len(cases)} {group} cases is {mean:.2f}.")
    print(
        "",
        header("Case", "Import, ms", "Load to first answer, ms", "Peak memory, MB"),
        *costs,
        sep="\n",
    )
    print(f"\n{', '.join(f'{r.engine} {r.version}' for r in results)}; {timing.threads} threads")
    if not np.max(differences) <= TOLERANCE:
        raise SystemExit(f"results differ from ONNX Runtime's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
