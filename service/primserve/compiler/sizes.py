"""Compiles symbolic sizes to the rules by which the library evaluates them."""

from collections.abc import Iterable, Sequence
from functools import reduce

from primserve.graph.checks import ShapeConstraint
from primserve.graph.dims import Dim
from primserve.native.library import constant

_RULES = {"//": "floor_divide", "min": "min", "max": "max", "broadcast": "broadcast"}

# A constant too large for a rule is built from digits of this base.
_BASE = 2**62


class SizeTable:
    """Each rule computes one size from earlier ones. Sizes are known by their indices."""

    def __init__(self, free: Sequence[str]) -> None:
        self.rules: dict[tuple[int, int, int], int] = {}
        self._free = {name: self._rule("free", number) for number, name in enumerate(free)}
        self._indices: dict[Dim, int] = {}

    def index(self, size: Dim) -> int:
        if size not in self._indices:
            self._indices[size] = self._compile(size)
        return self._indices[size]

    def condition(self, constraint: ShapeConstraint) -> int:
        """A size that is negative just if the constraint is not met."""
        value = self.index(constraint.value)
        if not constraint.allowed:
            negated = self._rule("multiply", self.index(constraint.least), self.index(-1))
            return self._rule("add", value, negated)
        misses = [self._rule("differs", value, self.index(each)) for each in constraint.allowed]
        return self._fold("max", misses)

    def _compile(self, size: Dim) -> int:
        if isinstance(size, int):
            if abs(size) <= _BASE:
                return self._rule("constant", size)
            high = self._rule("multiply", self.index(size // _BASE), self.index(_BASE))
            return self._rule("add", high, self.index(size % _BASE))
        terms = []
        for atoms, factor in size.terms.items():
            factors = [
                self._fold(_RULES[atom.function], map(self.index, atom.arguments))
                if atom.function
                else self._free[atom.text]
                for atom in atoms
            ]
            if factor != 1 or not factors:
                factors.append(self.index(factor))
            terms.append(self._fold("multiply", factors))
        return self._fold("add", terms)

    def _fold(self, op: str, indices: Iterable[int]) -> int:
        return reduce(lambda a, b: self._rule(op, a, b), indices)

    def _rule(self, op: str, a: int, b: int = 0) -> int:
        return self.rules.setdefault((constant(f"size_{op}"), a, b), len(self.rules))
