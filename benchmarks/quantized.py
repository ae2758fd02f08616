"""int8 and bf16 models against ONNX Runtime and OpenVINO, and against our own f32.

    python -m benchmarks.quantized [--sentences FILE] [--turns N] [WORD...]

Prints a Markdown table. With a file of sentences, one on each line, it also compares the embeddings
of MiniLM from our own `quantize` with those of f32. Run nothing else meanwhile.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import primserve
from benchmarks import zoo
from benchmarks.compare import Case, header, row
from primserve.bench.race import Entry, race
from primserve.native import Engine


class Contest(NamedTuple):
    case: Case
    # "file": all run it. "quantize": ours is what that command makes of it. "bf16": against f32.
    ours: str

    def __str__(self) -> str:
        return f"{self.case}, {self.ours}"


CONTESTS = [
    Contest(Case("resnet-50-int8", (1,), 1.0), "file"),
    Contest(Case("minilm-int8", (1, 128), 1.3), "file"),
    Contest(Case("mobilenet-v2-int8", (1,)), "file"),
    Contest(Case("minilm", (1, 128), 1.7), "quantize"),
    Contest(Case("minilm", (1, 16), 1.0), "bf16"),
]


def _entries(ours: str, quantized: Path) -> list[Entry]:
    threads = Engine().threads
    if ours == "bf16":
        return [Entry("primserve", threads, fpmath="bf16"), Entry("primserve", threads)]
    own = Entry("primserve", threads, quantized if ours == "quantize" else None)
    return [own, Entry("onnxruntime", threads), Entry("openvino", threads)]


def _embeddings(path: Path, sentences: list[str]) -> Any:
    """Mean-pooled, and of length 1."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model, pooled = primserve.load(path), []
    for sentence in sentences:
        (tokens,) = model.run(
            dict(tokenizer([sentence], return_tensors="np", truncation=True))
        ).values()
        pooled.append(tokens[0].mean(0))
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--sentences", type=Path)
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        quantized, original = Path(folder), zoo.fetch("minilm")
        command = [Path(sys.executable).with_name("primserve"), "quantize", original, "-o", folder]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        print(header("Case", "primserve, ms", "Against, ms", "Ratio", "Target", "Difference"))
        for contest in CONTESTS:
            if options.words and not any(word in str(contest) for word in options.words):
                continue
            case, entries = contest.case, _entries(contest.ours, quantized)
            ours, *others = race(zoo.fetch(case.model), case.inputs(), entries, options.turns)
            against = " / ".join(f"{each.latency * 1e3:.2f}" for each in others)
            ratio, difference = min(map(ours.speedup_over, others)), ours.difference_from(others[0])
            figures = f"{ours.latency * 1e3:.2f}", against, f"{ratio:.2f}", case.target or ""
            print(row(contest, *figures, f"{difference:.0e}"), flush=True)
        if options.sentences:
            sentences = options.sentences.read_text(encoding="utf-8").splitlines()
            cosines = (_embeddings(quantized, sentences) * _embeddings(original, sentences)).sum(1)
            figure = f"mean {cosines.mean():.4f}, least {cosines.min():.4f}"
            print(f"\nCosine to f32 over {len(cosines)} sentences: {figure}")


if __name__ == "__main__":
    main()
