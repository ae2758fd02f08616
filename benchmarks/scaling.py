"""What a second thread gains, and what a run and a sequence length not seen before cost.

python -m benchmarks.scaling
"""

import random
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx.parser

import primserve
from benchmarks import zoo
from benchmarks.report import header, row
from primserve.bench.compare import Entry, compare_engines


def _seconds(model: primserve.Model, inputs: dict[str, Any]) -> float:
    start = time.thread_time()
    model.run(inputs)
    return time.thread_time() - start


def _new_length_cost(name: str) -> float:
    """The first run at a length, less the second. One thread's CPU time is steady enough."""
    model, longest = primserve.load(zoo.fetch(name), 1), zoo.sample_inputs(name, (1, 64))
    model.run(longest)
    extras = []
    for length in random.Random(0).sample(range(2, 64), 62):
        inputs = {key: array[:, :length].copy() for key, array in longest.items()}
        extras.append(_seconds(model, inputs) - _seconds(model, inputs))
    return median(extras)


def _fixed_costs() -> list[float]:
    """Our seconds and ONNX Runtime's, for a model that has next to nothing to compute."""
    text = """<ir_version: 9, opset_import: ["": 17]>
        relu (float[n, 8] x) => (float[n, 8] y) { y = Relu(x) }"""
    entries = [Entry("primserve", 1), Entry("onnxruntime", 1)]
    with TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(text), path := Path(folder) / "model.onnx")
        results = compare_engines(path, {"x": np.ones((1, 8), np.float32)}, entries, seconds=0.1)
    return [each.latency for each in results]


if __name__ == "__main__":
    entries = [Entry("primserve", threads) for threads in (2, 1)]
    path, inputs = zoo.fetch("resnet-50"), zoo.sample_inputs("resnet-50", (1,))
    two, one = compare_engines(path, inputs, entries, turns=15)
    print(header("Case", "Figure", "Measured"))
    print(row("resnet-50 1", "speed-up of two threads over one", f"{two.speedup_over(one):.2f}"))
    cost = f"{_new_length_cost('minilm') * 1e3:.2f} ms"
    print(row("minilm", "extra time of the first run at a new length", cost))
    costs = " and ".join(f"{each * 1e6:.1f}" for each in _fixed_costs())
    print(row("a ReLU of 8 values", "a run from Python, ours and ONNX Runtime's", f"{costs} us"))
