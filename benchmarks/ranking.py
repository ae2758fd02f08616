"""Where the time of the models in `benchmarks.compare` goes, by kind of primitive.

    python -m benchmarks.ranking [--steps N] [--turns N] [--threads N] [WORD...]

Prints Markdown tables: each model's largest shares, and each kind's mean share of a model. With
`--steps`, it also lists each model's slowest steps. Run nothing else meanwhile.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

import primserve
from benchmarks import options, zoo
from benchmarks.compare import CASES
from benchmarks.report import header, row
from primserve import StepProfile

# Smaller shares are left out of a model's row.
_LEAST_SHARE = 0.02


def kind(step: StepProfile) -> str:
    """The primitive, and its implementation without the instruction set."""
    return f"{step.primitive} ({step.implementation.partition(':')[0]})"


def form(step: StepProfile) -> str:
    """What steps have in common that differ only in their weights."""
    tensors = (
        f"{role} {'x'.join(map(str, shape))}"
        for role, shape in step.shapes.items()
        if role in ("src", "src_0", "src_1", "weights", "dst")
    )
    return " ".join([f"{kind(step)} of {step.op}:", *tensors, *step.post_ops])


def ranked(
    steps: Iterable[StepProfile], key: Callable[[StepProfile], str]
) -> list[tuple[str, list[StepProfile]]]:
    groups = defaultdict(list)
    for step in steps:
        groups[key(step)].append(step)
    return sorted(groups.items(), key=lambda group: -_milliseconds(group[1]))


def _milliseconds(steps: Iterable[StepProfile]) -> float:
    return sum(step.milliseconds for step in steps)


def _rate(steps: list[StepProfile]) -> str:
    flops = sum(step.flops for step in steps)
    return f" at {flops / _milliseconds(steps) / 1e6:.0f}" if flops else ""


def main() -> None:
    parser = options.parser(__doc__, seconds=0)
    parser.add_argument("--steps", type=int, default=0)
    timing, listed = options.parse(parser, CASES), parser.parse_args().steps
    shares: dict[str, dict[str, float]] = defaultdict(dict)
    slowest = []
    print(header("Case", "ms", "Shares, and GFLOP/s"))
    for case in map(CASES.__getitem__, timing.names):
        model = primserve.load(zoo.fetch(case.model), timing.threads)
        total = _milliseconds(steps := model.profile(case.inputs(), timing.turns))
        cells = []
        for name, group in ranked(steps, kind):
            share = shares[name][str(case)] = _milliseconds(group) / total
            cells += [f"{name} {share:.0%}{_rate(group)}"] * (share >= _LEAST_SHARE)
        print(row(case, f"{total:.2f}", ", ".join(cells)), flush=True)
        slowest += [
            row(case, name, len(group), f"{_milliseconds(group) / total:.1%}{_rate(group)}")
            for name, group in ranked(steps, form)[:listed]
        ]
    print("", header("Kind", "Mean share", "Largest"), sep="\n")
    for name, each in sorted(shares.items(), key=lambda item: -sum(item[1].values())):
        worst, mean = max(each, key=each.__getitem__), sum(each.values()) / len(timing.names)
        print(row(name, f"{mean:.1%}", f"{each[worst]:.0%} of {worst}"))
    if slowest:
        print("", header("Case", "Steps", "Count", "Share, and GFLOP/s"), *slowest, sep="\n")


if __name__ == "__main__":
    main()
