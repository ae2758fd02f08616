"""Finds sizes for a model's free dimensions that meet its shape constraints."""

from collections.abc import Collection, Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from primserve.graph import dims
from primserve.graph.checks import ShapeConstraint
from primserve.graph.dims import Dim
from primserve.graph.graph import sizes_in

# Every size up to a long text or a large image, and then lengths of sound in steps of 10 ms.
_CANDIDATES = np.concatenate([np.arange(8192), np.arange(8320, 480_001, 160)]).astype(float)

# A wish, such as a constraint of a branch that may never run, may contradict another. All of them
# together count for less than one constraint.
_WISH_WEIGHT = 1e-6

# The search gives up after trying this many constraints on all candidates: about a second.
_MOST_EVALUATIONS = 20_000

_FUNCTIONS: dict[str, Any] = {
    "//": lambda a, b: np.where(b == 0, 0, np.floor(a / b)),
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


class _Values(dict[Dim, Any]):
    """Evaluates sizes on whole arrays of candidates. Floats suffice, as a run checks them again."""

    def __init__(self, free: Mapping[str, Any], defined: Mapping[str, Dim]) -> None:
        self._free = dict(free)
        for name, size in defined.items():
            self._free[name] = self[size]

    def __missing__(self, size: Dim) -> Any:
        if isinstance(size, int):
            return _as_float(size)
        total = np.float64(0)
        for atoms, factor in size.terms.items():
            term = _as_float(factor)
            for atom in atoms:
                if atom.function:
                    term = term * reduce(
                        _FUNCTIONS[atom.function], [self[a] for a in atom.arguments]
                    )
                else:
                    term = term * self._free[atom.text]
            total = total + term
        self[size] = total
        return total

    def fails(self, constraint: ShapeConstraint) -> Any:
        value = self[constraint.value]
        if not constraint.allowed:
            return value < self[constraint.least]
        return reduce(np.logical_and, [value != self[each] for each in constraint.allowed])


def _as_float(number: int) -> Any:
    return np.float64(max(-(2**1000), min(number, 2**1000)))


class SizeSolver:
    """It ignores a constraint on a size that only a run tells."""

    def __init__(
        self,
        free: Collection[str],
        definitions: Mapping[str, Dim],
        constraints: Iterable[ShapeConstraint],
        wishes: Iterable[ShapeConstraint],
    ) -> None:
        # The free dimensions behind each name.
        behind = {name: {name} for name in free}

        def sources(value: object) -> set[str] | None:
            names = sizes_in(value)
            return set().union(*(behind[n] for n in names)) if names <= behind.keys() else None

        self._defined = {}
        for name, size in definitions.items():
            if (found := sources(size)) is not None:
                behind[name], self._defined[name] = found, size
        self._weights = dict.fromkeys(wishes, _WISH_WEIGHT) | dict.fromkeys(constraints, 1.0)
        self._names = {each: names for each in self._weights if (names := sources(each))}

    def accepts(self, sizes: Mapping[str, int]) -> bool:
        return all(self._weights[each] < 1 for each in self._unmet(sizes))

    def _unmet(self, free: Mapping[str, int]) -> list[ShapeConstraint]:
        """The weightiest last."""
        sizes = dict(free)
        for name, size in self._defined.items():
            sizes[name] = dims.evaluate(size, sizes)
        return sorted((c for c in self._names if c.failure(sizes)), key=self._weights.__getitem__)

    def solve(
        self, start: Mapping[str, int], fixed: Collection[str], batches: Collection[str]
    ) -> dict[str, int]:
        """Sizes near `start`, which meet as many constraints as it could manage.

        It takes an unmet constraint, and changes one of its dimensions, or all but the `batches`
        together as in a square image, to the size that leaves the fewest constraints unmet.
        """
        sizes, evaluations = dict(start), 0
        unmet = self._unmet(sizes)
        unhelpful: set[frozenset[str]] = set()
        while unmet and evaluations < _MOST_EVALUATIONS:
            names = sorted(self._names[unmet.pop()].difference(fixed), key=list(start).index)
            groups = [frozenset(names).difference(batches), *(frozenset([each]) for each in names)]
            moves: list[tuple[float, bool, float, int, int, frozenset[str]]] = []
            for group in dict.fromkeys(each for each in groups if each and each not in unhelpful):
                affected = [each for each, used in self._names.items() if used & group]
                evaluations += len(affected)
                gain, distance, size = self._best_move(group, affected, sizes)
                moves.append(
                    (-gain, not group.isdisjoint(batches), distance, len(moves), size, group)
                )
                unhelpful.add(group)
            if moves and min(moves)[0] < 0:
                *_, size, group = min(moves)
                sizes |= dict.fromkeys(group, size)
                unmet = self._unmet(sizes)
                unhelpful.clear()
        return sizes

    def _best_move(
        self, group: frozenset[str], affected: list[ShapeConstraint], sizes: Mapping[str, int]
    ) -> tuple[float, float, int]:
        """The weight of the constraints that it mends, how far it goes, and the new size."""
        free = {name: _as_float(size) for name, size in sizes.items()}
        with np.errstate(all="ignore"):
            now = _Values(free, self._defined)
            wanted = [now[size] for each in affected for size in (each.least, *each.allowed)]
            candidates = np.append(_CANDIDATES, [each for each in wanted if 0 <= each < 2**31])
            moved = _Values(free | dict.fromkeys(group, candidates), self._defined)
            gains = np.zeros(len(candidates))
            for each in affected:
                gains += self._weights[each] * (float(now.fails(each)) - moved.fails(each))
            gains = gains.round(9)
            # An empty input shows nothing, so it must gain more than any other size.
            distances = np.abs(np.log(candidates / max(free[min(group)], 1)))
        (best,) = np.nonzero(gains == gains.max())
        index = best[distances[best].argmin()]
        return gains[index], distances[index], int(candidates[index])
