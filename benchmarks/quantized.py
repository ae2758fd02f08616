"""int8, 4-bit and bf16 models against ONNX Runtime and OpenVINO, and against our own f32.

    python -m benchmarks.quantized [--sentences FILE] [--turns N] [--seconds S] [--threads N]
                                   [WORD...]

Prints a Markdown table. With a file of sentences, one on each line, it also compares the embeddings
of MiniLM from our own `quantize` with those of f32. Run nothing else meanwhile.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import primserve
from benchmarks import options, zoo
from benchmarks.compare import Case, median_milliseconds
from benchmarks.report import header, ratio, row
from primserve.bench.compare import Entry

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


def _entries(mode: str, quantized: Path, threads: int) -> list[Entry]:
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
    parser, named = options.parser(__doc__, seconds=1.0), {f"{c} {m}": (c, m) for c, m in CASES}
    parser.add_argument("--sentences", type=Path)
    timing, sentences_file = options.parse(parser, named), parser.parse_args().sentences
    cases = [named[name] for name in timing.names]
    with TemporaryDirectory() as folder:
        quantized, original = Path(folder), zoo.fetch("minilm")
        command = [Path(sys.executable).with_name("primserve"), "quantize", original, "-o", folder]
        if sentences_file or any(mode == "quantize" for _, mode in cases):
            subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        print(header("Case", "Mode", "primserve, ms", "Baseline, ms", "Ratio", "Difference"))
        for case, mode in cases:
            entries = _entries(mode, quantized, timing.threads)
            results = timing.compare(zoo.fetch(case.model), case.inputs(), entries)
            ours, *others = times = median_milliseconds(results)
            baseline = " / ".join(f"{time:.2f}" for time in others)
            figures = f"{ours:.2f}", baseline, f"{ratio(times):.2f}"
            difference = results[0].difference_from(results[1])
            print(row(case, f"`{mode}`", *figures, f"{difference:.0e}"), flush=True)
        if sentences_file:
            sentences = sentences_file.read_text(encoding="utf-8").splitlines()
            cosines = (_embeddings(quantized, sentences) * _embeddings(original, sentences)).sum(1)
            print(
                f"\nOver {len(cosines)} texts, the cosine to f32 is {cosines.mean():.4f} "
                f"on average, and {cosines.min():.4f} at the least."
            )


if __name__ == "__main__":
    main()
