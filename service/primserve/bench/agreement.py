"""Decides whether our outputs agree with another engine's, allowing for that engine's own noise."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from primserve.bench.oracle import Arrays, Oracle, OracleError, Setting
from primserve.native import Array

# Differences are shares of an output's largest value, or of this if that is less. An output nearer
# to zero is what rounding has left of larger values, such as a sigmoid's input.
_SMALLEST_SCALE = 1e-3

# Above this, an engine's difference from itself is more than the rounding of f32.
_LEAST_NOISE = 1e-4

# Two runs that are each as far from the unrounded answer differ by about as much as any other two.
# The margin covers the spread of the largest of many errors.
_NOISE_MARGIN = 2
_DITHERED_RUNS = 4

# With so many draws, a right answer lies that many deviations away once in some 50,000 times.
_DRAWS, _MOST_DEVIATIONS = 16, 6


class Verdict(NamedTuple):
    """On one output. `difference` is None if nothing could be compared, and `note` says why."""

    difference: float | None
    allowed: float = 0
    note: str = ""

    @property
    def differs(self) -> bool:
        return self.difference is not None and not self.difference <= self.allowed


def _is_float(array: Array) -> bool:
    return array.dtype.kind not in "iubOU"


def _tensors(value: Any) -> list[Array]:
    """A sequence is a list, and an absent optional is None."""
    return [] if value is None else [value] if isinstance(value, np.ndarray) else list(value)


def _finite(value: Any) -> Array:
    parts = [each.astype(float).ravel() for each in _tensors(value) if each.dtype.kind not in "OU"]
    values: Array = np.concatenate([np.empty(0), *parts])
    return np.extract(np.isfinite(values), values)


def _share(found: Array, wanted: Array) -> float:
    if found.shape != wanted.shape:
        return math.inf
    if not _is_float(wanted):
        # A near tie may fall either way, and then the indices have nothing to do with each other.
        return float(np.count_nonzero(found != wanted)) / (wanted.size or 1)
    a, b = found.astype(float), wanted.astype(float)
    finite = np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True) or np.isnan(a[finite]).any():
        return math.inf
    a, b = a[finite], b[finite]
    return float(np.abs(a - b).max(initial=0) / np.abs(b).max(initial=_SMALLEST_SCALE))


def _difference(found: Any, wanted: Any) -> float:
    ours, theirs = _tensors(found), _tensors(wanted)
    return max(map(_share, ours, theirs), default=0) if len(ours) == len(theirs) else math.inf


def _statistics(value: Any) -> Array:
    """The number of finite values, their mean, and their root mean square."""
    values = _finite(value)
    count = len(values) or 1
    return np.array([len(values), values.sum() / count, math.sqrt(values @ values / count)])


def _judge_random(found: Any, draws: Sequence[Any], tolerance: float) -> Verdict:
    theirs = np.array([*map(_statistics, draws)])
    mean, spread = theirs.mean(axis=0), theirs.std(axis=0, ddof=1)
    scale = np.maximum(mean[[0, 2, 2]], _SMALLEST_SCALE)
    excess = (np.abs(_statistics(found) - mean) - _MOST_DEVIATIONS * spread) / scale
    note = "it is random, so only its size, mean and magnitude were compared"
    return Verdict(max(float(excess.max()), 0), tolerance, note)


def _judge_noisy(found: Any, runs: Sequence[Any], verdict: Verdict) -> Verdict:
    """`runs` are the other engine's answers under several settings."""
    nearest = min(_difference(found, each) for each in runs[:2])
    if nearest <= verdict.allowed:
        return Verdict(nearest, verdict.allowed)
    noise = max(_difference(each, runs[0]) for each in runs)
    if noise == math.inf:
        return Verdict(None, note="its shape hangs on rounding, in ONNX Runtime too")
    if noise < _LEAST_NOISE:
        return verdict
    note = f"ONNX Runtime differs from itself by {noise:.1e} when it rounds otherwise"
    return Verdict(nearest, max(verdict.allowed, _NOISE_MARGIN * noise), note)


def _judge(found: Any, wanted: Any, tolerance: float) -> Verdict:
    difference, tensors = _difference(found, wanted), _tensors(wanted)
    if difference == math.inf:
        ours, theirs = ([list(each.shape) for each in _tensors(x)[:4]] for x in (found, wanted))
        shapes = f"we give {', '.join(map(str, ours))} for {', '.join(map(str, theirs))}"
        return Verdict(
            difference, tolerance, shapes if ours != theirs else "NaN or infinity differs"
        )
    if tensors and all(map(_is_float, tensors)):
        if any(each.size for each in tensors) and not _finite(wanted).size:
            return Verdict(None, note="it has no finite value")
        if difference and np.abs(_finite(wanted)).max(initial=0) < _SMALLEST_SCALE:
            note = f"it is near zero, so the difference is a share of {_SMALLEST_SCALE:g}"
            return Verdict(difference, tolerance, note)
    if difference == 0 and not any(each.size for each in tensors):
        return Verdict(None, note="it is empty")
    return Verdict(difference, tolerance)


def judge(
    outputs: Arrays,
    labels: Mapping[str, Sequence[str]],
    inputs: Arrays,
    oracle: Oracle,
    setting: Setting,
    tolerance: float,
) -> dict[str, Verdict]:
    """A verdict on each output that the oracle has too. Raises `OracleError` if it cannot run."""

    def run(setting: Setting) -> Arrays:
        answers = oracle.run(inputs, setting)
        for name, table in answers.items():
            if isinstance(table, dict):
                columns = {str(label): column for label, column in table.items()}
                answers[name] = np.stack([columns[each] for each in labels.get(name, columns)], -1)
        return answers

    runs = [run(setting)]
    verdicts = {name: _judge(outputs[name], each, tolerance) for name, each in runs[0].items()}
    if setting != "plain" or not any(each.differs for each in verdicts.values()):
        return verdicts

    draws = [runs[0], run("plain")]
    if random := [name for name in verdicts if _difference(*(each[name] for each in draws))]:
        draws += [run("plain") for _ in range(_DRAWS - len(draws))]
        for name in random:
            verdicts[name] = _judge_random(outputs[name], [each[name] for each in draws], tolerance)
    if noisy := [name for name, each in verdicts.items() if each.differs and name not in random]:
        with suppress(OracleError):  # some files run only as they are, and with the optimiser
            runs.append(run("unoptimised"))
            runs += [run("dithered") for _ in range(_DITHERED_RUNS)]
        for name in noisy:
            verdicts[name] = _judge_noisy(outputs[name], [r[name] for r in runs], verdicts[name])
    return verdicts
