"""How a run scales with threads, and what a run and a sequence length not seen before cost.

    python -m benchmarks.scaling [--turns N] [--steps N --threads N] [WORD...]

Prints Markdown tables. Words pick the cases of `benchmarks.compare` to project. With `--steps`, it
only lists the steps that lose most on `--threads`. Run nothing else meanwhile.
"""

import random
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx.parser

import primserve
from benchmarks import options, projection, zoo
from benchmarks.compare import CASES, Case
from benchmarks.ranking import form
from benchmarks.report import header, row
from primserve.bench.compare import Entry, compare_engines

_CASES = ["resnet-50 1", "minilm 1x128"]
_THREADS = (2, 8, 32, 64, 192)

# More than the two cores that the CPU time is measured on.
_TOO_MANY_THREADS = (16, 256)


def _record(case: Case, counts: Sequence[int], turns: int) -> list[projection.Recording]:
    """The machine's speed drifts, so the numbers of threads take turns."""
    path, inputs = zoo.fetch(case.model), case.inputs()
    runs = [partial(primserve.load(path, threads).run, inputs) for threads in counts]
    # The first of each pair brings that copy's weights back into the cache.
    rounds = [[[projection.record(run) for _ in "ab"][1] for run in runs] for _ in range(turns)]
    return [projection.typical(recordings) for recordings in zip(*rounds, strict=True)]


def _efficiencies(seconds: Sequence[float]) -> list[str]:
    one, *many = seconds
    return [f"{one / (threads * each):.2f}" for threads, each in zip(_THREADS, many, strict=True)]


def _projected(case: Case, turns: int) -> list[str]:
    recordings = _record(case, (1, *_THREADS), turns)
    whole = [projection.run_seconds(each) for each in recordings]
    native = [projection.run_seconds(each._replace(host_seconds=0)) for each in recordings]
    entries = [Entry("primserve", threads) for threads in (2, 1)]
    pair, alone = compare_engines(zoo.fetch(case.model), case.inputs(), entries, turns, 0.2)
    measured = f"{pair.speedup_over(alone) / 2:.2f}"
    return [
        row(case, f"{whole[0] * 1e3:.1f}", measured, *_efficiencies(whole)),
        row(f"{case}, without Python", f"{native[0] * 1e3:.1f}", "", *_efficiencies(native)),
    ]


def _worst_steps(case: Case, threads: int, turns: int, count: int) -> list[str]:
    """Steps of one form are added up."""
    one, many = _record(case, (1, threads), turns)
    profile = primserve.load(zoo.fetch(case.model), 1).profile(case.inputs(), 1)
    forms = [form(step) for step in profile if step.primitive != "host"]
    seconds: dict[str, Any] = defaultdict(lambda: np.zeros(3))
    cuts = {}
    for name, alone, shared in zip(forms, one.steps, many.steps, strict=True):
        seconds[name] += alone.seconds, shared.seconds, projection.step_seconds(shared) * threads
        cuts[name] = " ".join(f"{len(tasks)}/{used}" for used, tasks in shared.regions[:4])
    total = projection.run_seconds(many) * threads
    seconds["the whole run"] = np.array(
        [projection.run_seconds(one), sum(step.seconds for step in many.steps), total]
    )
    worst = sorted(seconds.items(), key=lambda item: item[1][0] - item[1][2])[: count + 1]
    return [
        row(case, name, cuts.get(name, ""), f"{work / alone:.2f}", f"{alone / spent:.2f}", lost)
        for name, (alone, work, spent) in worst
        for lost in [f"{(spent - alone) / total:.1%}"]
    ]


def _costs_of_too_many_threads(case: Case, turns: int) -> list[float]:
    """The process's CPU time for a run, over that with the default number of threads."""
    path, inputs = zoo.fetch(case.model), case.inputs()
    models = [primserve.load(path, threads) for threads in (None, *_TOO_MANY_THREADS)]

    def cpu_seconds(model: primserve.Model) -> float:
        model.run(inputs)
        start = time.process_time()
        for _ in range(5):
            model.run(inputs)
        return time.process_time() - start

    seconds = np.array([[cpu_seconds(model) for model in models] for _ in range(turns)])
    return list(np.median(seconds[:, 1:] / seconds[:, :1], axis=0))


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


def main() -> None:
    parser = options.parser(__doc__, seconds=0)
    parser.add_argument("--steps", type=int, default=0)
    timing, given = options.parse(parser, CASES), parser.parse_args()
    cases = [CASES[name] for name in timing.names if given.words]
    cases = cases or [each for each in CASES.values() if str(each) in _CASES]
    if given.steps:
        print(header("Case", "Steps", "Tasks/threads", "Work", "Efficiency", "Share lost"))
        for case in cases:
            print(*_worst_steps(case, timing.threads, timing.turns, given.steps), sep="\n")
        return
    projected = [f"{threads}, projected" for threads in _THREADS]
    print(header("Case", "ms on 1 thread", "Efficiency on 2, measured", *projected))
    for case in cases:
        print(*_projected(case, timing.turns), sep="\n", flush=True)
    print("", header("Case", "Figure", "Measured"), sep="\n")
    for case in cases:
        counts = " and ".join(map(str, _TOO_MANY_THREADS))
        ratios = [f"{each:.2f}" for each in _costs_of_too_many_threads(case, timing.turns)]
        print(row(case, f"CPU time on {counts} threads, over the default's", " and ".join(ratios)))
    cost = f"{_new_length_cost('minilm') * 1e3:.2f} ms"
    print(row("minilm", "extra time of the first run at a new length", cost))
    costs = " and ".join(f"{each * 1e6:.1f}" for each in _fixed_costs())
    print(row("a ReLU of 8 values", "a run from Python, ours and ONNX Runtime's", f"{costs} us"))


if __name__ == "__main__":
    main()
