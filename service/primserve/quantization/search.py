"""Calibrates, and finds the layers that must stay in f32."""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from primserve.compiler.passes.fold_affine import fold_affine
from primserve.compiler.passes.recognise import recognise
from primserve.compiler.passes.simplify import simplify
from primserve.errors import InputError, ModelError
from primserve.graph.graph import Graph
from primserve.graph.ops.reduction import ReduceMax, ReduceMin
from primserve.graph.tensor import Tensor, apply
from primserve.native import ALL_FLOATS, Array, dtype_name
from primserve.quantization.rewrite import (
    Ranges,
    layers,
    rewritten,
    rounded_inputs,
    rounded_weights,
)
from primserve.runtime import Model

Samples = Sequence[Mapping[str, Array]]

# Iterates over the items, and shows the progress under the given description.
Progress = Callable[[Sequence[Any], str], Iterable[Any]]

# Ranking the layers runs the model once for each, and a few samples are enough to rank them.
_RANKING_SAMPLES = 4


@dataclass(frozen=True)
class Outcome:
    graph: Graph
    quantized: list[str]
    # The layers left in f32, each with the difference that quantising it alone would make.
    kept: dict[str, float]
    difference: float


def _run(graph: Graph, samples: Iterable[Mapping[str, Array]]) -> list[dict[str, Array]]:
    return [*map(Model(graph).run, samples)]


def _difference(found: Samples, expected: Samples) -> float:
    """The relative L2 error of the worst output.

    For an output that is not float, it is the share of values that differ.
    """
    shares = [0.0]
    for name, first in expected[0].items():
        pairs = zip(found, expected, strict=False)
        a, b = np.hstack([np.stack([x[name].ravel(), y[name].ravel()]) for x, y in pairs]).astype(
            float
        )
        if dtype_name(first.dtype) not in ALL_FLOATS:
            shares.append(np.count_nonzero(a != b) / max(b.size, 1))
            continue
        a, b = a[np.isfinite(b)], b[np.isfinite(b)]
        shares.append(math.sqrt(np.square(a - b).sum() / (np.square(b).sum() or 1)))
    return float(np.nan_to_num(np.max(shares), nan=math.inf))


def _calibrate(graph: Graph, wanted: set[Tensor], samples: Iterable[Mapping[str, Array]]) -> Ranges:
    watched = list(wanted)
    ends = [apply(op(tuple(range(t.rank))), t) for t in watched for op in (ReduceMin, ReduceMax)]
    probe = rewritten(replace(graph, outputs={str(i): each for i, each in enumerate(ends)}), {})
    seen = np.array([list(each.values()) for each in _run(probe, samples)])
    ranges = dict(
        zip(
            watched,
            zip(seen[:, ::2].min(0).tolist(), seen[:, 1::2].max(0).tolist(), strict=True),
            strict=True,
        )
    )
    for tensor, span in ranges.items():
        if not np.isfinite(span).all():
            raise InputError(f"on the calibration samples, {tensor.name!r} is not finite")
    return ranges


def quantize(
    graph: Graph, samples: Samples, is_static: bool, tolerance: float, progress: Progress
) -> Outcome:
    """Quantises as many layers as keep the outputs on the samples within the tolerance."""
    for prepare in (simplify, recognise, fold_affine):
        prepare(graph)
    if not (candidates := layers(graph, is_static)):
        hint = "" if is_static else "; convolutions need --calibration"
        raise ModelError(f"the model has no f32 layer to quantise{hint}")
    expected = _run(rewritten(graph, {}), progress(samples, "Running in f32"))
    ranges = None
    if is_static and (wanted := rounded_inputs(graph, candidates)):
        ranges = _calibrate(graph, wanted, progress(samples, "Calibrating"))
    weights = {each: rounded_weights(each) for each in progress(candidates, "Rounding weights")}

    def with_only(chosen: Iterable[Tensor]) -> Graph:
        return rewritten(graph, {each: weights[each] for each in chosen}, ranges)

    def difference(chosen: Iterable[Tensor], on: Samples = samples) -> float:
        return _difference(_run(with_only(chosen), on), expected)

    kept: dict[Tensor, float] = {}
    if (found := difference(candidates)) > tolerance:
        harm = {
            each: difference([each], samples[:_RANKING_SAMPLES])
            for each in progress(candidates, "Trying each layer")
        }
        ranked = sorted(candidates, key=lambda each: -harm[each])
        count = bisect.bisect(
            range(len(ranked)), False, 1, key=lambda n: difference(ranked[n:]) <= tolerance
        )
        if count == len(ranked):
            raise ModelError(f"even one int8 layer changes the outputs by more than {tolerance:g}")
        kept, candidates = {each: harm[each] for each in ranked[:count]}, ranked[count:]
        found = difference(candidates)
    names = [each.name for each in candidates]
    return Outcome(with_only(candidates), names, {t.name: each for t, each in kept.items()}, found)
