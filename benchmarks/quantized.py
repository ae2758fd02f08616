"""int8, 4-bit and bf16 models against ONNX Runtime and OpenVINO, and against our own f32.

    python -m benchmarks.quantized [--sentences FILE] [--turns N] [--seconds S] [WORD...]

Prints a Markdown table. With a file of sentences, one on each line, it also compares the embeddings
of MiniLM from our own `quantize` with those of f32. Run nothing else meanwhile.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import primserve
from benchmarks import zoo
from benchmarks.compare import Case, median_milliseconds
from benchmarks.report import header, ratio, row
from primserve.bench.compare import Entry, compare_engines
from primserve.native import Engine

# The modes are "file", where every engine runs the quantised file; "quantize", where we run that
# command's result and the peers run f32; and "bf16", which is compared with our own f32.
CASES = [
    (Case("resnet-50-int8", (1,)), "file"),
    (Case("mobilenet-v2-int8", (1,)), "file"),
    (Case("minilm-int8", (1, 128)), "file"),
    (Case("minilm-q4", (1, 16)), "file"),
    (Case("minilm-q4", (1, 128)), "file"),
    (Case("minilm-q4-level4", (1, 16)), "file"),
    (Case("minilm-q4-level4", (1, 128)), "file"),
    (Case("minilm", (1, 128)), "quantize"),
    (Case("minilm", (1, 16)), "bf16"),
]


def _entries(mode: str, quantized: Path) -> list[Entry]:
    threads = Engine().threads
    if mode == "bf16":
        return [Entry("primserve", threads, fpmath="bf16"), Entry("primserve", threads)]
    own = Entry("primserve", threads, quantized if mode == "quantize" else None)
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
    parser.add_argument("--seconds", type=float, default=1.0)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        quantized, original = Path(folder), zoo.fetch("minilm")
        command = [Path(sys.executable).with_name("primserve"), "quantize", original, "-o", folder]
        words = options.words or [""]
        cases = [each for each in CASES if any(word in "{} {}".format(*each) for word in words)]
        if options.sentences or any(mode == "quantize" for _, mode in cases):
            subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        print(header("Case", "Mode", "primserve, ms", "Baseline, ms", "Ratio", "Difference"))
        for case, mode in cases:
            entries = _entries(mode, quantized)
            results = compare_engines(
                zoo.fetch(case.model), case.inputs(), entries, options.turns, options.seconds
            )
            ours, *others = times = median_milliseconds(results)
            baseline = " / ".join(f"{time:.2f}" for time in others)
            figures = f"{ours:.2f}", baseline, f"{ratio(times):.2f}"
            difference = results[0].difference_from(results[1])
            print(row(case, f"`{mode}`", *figures, f"{difference:.0e}"), flush=True)
        if options.sentences:
            sentences = options.sentences.read_text(encoding="utf-8").splitlines()
            cosines = (_embeddings(quantized, sentences) * _embeddings(original, sentences)).sum(1)
            print(
                f"\nOver {len(cosines)} texts, the cosine to f32 is {cosines.mean():.4f} "
                f"on average, and {cosines.min():.4f} at the least."
            )


if __name__ == "__main__":
    main()
