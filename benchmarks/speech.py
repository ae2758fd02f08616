"""Published speech models with branches, and with sizes that depend on values.

    python -m benchmarks.speech [--turns N] [--seconds S] [--threads N] [WORD...]

Prints a Markdown table. Run nothing else meanwhile.
"""

import math
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from benchmarks import options, zoo
from benchmarks.compare import median_milliseconds
from benchmarks.report import header, ratio, row
from primserve.bench.compare import Entry, compare_engines
from primserve.errors import Error

_VOCODER = "/generator/"


def _silero(random: np.random.Generator) -> dict[str, Any]:
    """One chunk of 32 ms, with the 64 samples before it."""
    sound, state = (
        0.1 * random.standard_normal(shape, np.float32) for shape in ((1, 576), (2, 1, 128))
    )
    return {"input": sound, "state": state, "sr": np.array(16000)}


def _piper(random: np.random.Generator) -> dict[str, Any]:
    """These scales turn its noise off."""
    phonemes, scales = random.integers(3, 120, (1, 100)), np.array([0, 1, 0], np.float32)
    return {"input": phonemes, "input_lengths": np.array([100]), "scales": scales}


def _kokoro(random: np.random.Generator) -> dict[str, Any]:
    phonemes, style = random.integers(43, 69, (1, 30)), random.standard_normal((1, 256), np.float32)
    return {"input_ids": phonemes, "style": 0.1 * style, "speed": np.ones(1, np.float32)}


INPUTS: dict[str, Callable[[np.random.Generator], dict[str, Any]]] = {
    "silero": _silero,
    "piper": _piper,
    "kokoro": _kokoro,
}


def _difference_before_vocoder(path: Path, inputs: dict[str, Any], entries: list[Entry]) -> float:
    """Kokoro's samples differ even between two settings of one engine. What makes them does not."""
    graph = (model := onnx.load(path)).graph
    outside = {name for node in graph.node if _VOCODER not in node.name for name in node.output}
    entering = {name for node in graph.node if _VOCODER in node.name for name in node.input}
    del graph.output[:]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorted(entering & outside)))
    with TemporaryDirectory() as folder:
        onnx.save(model, cut := Path(folder) / "model.onnx")
        ours, theirs = compare_engines(cut, inputs, entries, turns=0)
    return ours.difference_from(theirs)


def _runs(path: Path, inputs: dict[str, Any], entry: Entry) -> bool:
    try:
        compare_engines(path, inputs, [entry], turns=0)
    except Error:
        return False
    return True


def main() -> None:
    timing = options.parse(options.parser(__doc__, seconds=0.5), INPUTS)
    *always, openvino = timing.entries("primserve", "onnxruntime", "openvino")
    print(header("Model", "primserve, ms", "ONNX Runtime", "OpenVINO", "Ratio", "Difference"))
    for name in timing.names:
        path, inputs = zoo.fetch(name), INPUTS[name](np.random.default_rng(0))
        entries = always + [openvino] * _runs(path, inputs, openvino)
        results = timing.compare(path, inputs, entries)
        found = results[0].difference_from(results[1])
        if name == "kokoro" and math.isfinite(found):  # the lengths agree
            found = _difference_before_vocoder(path, inputs, always)
        times = median_milliseconds(results)
        cells = [*(f"{each:.4g}" for each in times), "refuses it"][:3]
        print(row(name, *cells, f"{ratio(times):.2f}", f"{found:.0e}"), flush=True)


if __name__ == "__main__":
    main()
