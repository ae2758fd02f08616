"""Shape constraints: checked at load if the sizes are fixed, and otherwise for each new shape."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import NamedTuple, Protocol

from primserve.errors import ModelError
from primserve.graph import dims
from primserve.graph.dims import Dim, Shape


class _Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


class ShapeConstraint(NamedTuple):
    """Requires that `value` is one of `allowed`, or if that is empty, at least `least`."""

    what: str
    value: Dim
    allowed: Shape = ()
    least: Dim = 0

    @property
    def condition(self) -> tuple[Dim, Shape, Dim]:
        return self.value, self.allowed, self.least

    def failure(self, sizes: Mapping[str, int]) -> str | None:
        value = dims.evaluate(self.value, sizes)
        if not self.allowed:
            least = dims.evaluate(self.least, sizes)
            return (
                None if value >= least else f"{self.what}: expected at least {least}, got {value}"
            )
        allowed = [dims.evaluate(dim, sizes) for dim in self.allowed]
        if value in allowed:
            return None
        return f"{self.what}: expected {' or '.join(map(str, allowed))}, got {value}"


class Checks:
    def __init__(self) -> None:
        self.deferred: list[ShapeConstraint] = []

    def that(self, condition: object, message: str) -> None:
        if not condition:
            raise ModelError(message)

    def equal(self, what: str, value: Dim, *allowed: Dim) -> None:
        if value not in allowed:
            self._require(ShapeConstraint(what, value, allowed))

    def at_least(self, what: str, value: Dim, least: Dim) -> None:
        if not dims.is_at_least(value, least):
            self._require(ShapeConstraint(what, value, least=least))

    def same_shape(self, found: _Shaped, expected: _Shaped) -> None:
        what = f"the shape of {found}, which must be {list(expected.shape)}"
        self.equal(f"the rank in {what}", len(found.shape), len(expected.shape))
        for size, wanted in zip(found.shape, expected.shape, strict=True):
            self.equal(what, size, wanted)

    def axis(self, axis: int, rank: int) -> int:
        """The axis, counted from the front."""
        self.that(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
        return axis % rank

    def broadcast(self, *shapes: Shape) -> Shape:
        result: Shape = ()
        for shape in shapes:
            pairs = zip_longest(reversed(result), reversed(shape), fillvalue=1)
            result = tuple(dims.broadcast(a, b) for a, b in pairs)[::-1]
        for shape in shapes:
            self.stretches(shape, result)
        return result

    def stretches(self, shape: Shape, target: Shape) -> None:
        """Checks that `shape` broadcasts to `target` without enlarging it."""
        if shape == target or not shape:
            return
        what = f"broadcasting {list(shape)} to {list(target)}"
        self.that(len(shape) <= len(target), f"{what}: too many dimensions")
        for size, wanted in zip(reversed(shape), reversed(target), strict=False):
            self.equal(what, size, *{wanted: None, 1: None})

    def _require(self, constraint: ShapeConstraint) -> None:
        involved = (constraint.value, constraint.least, *constraint.allowed)
        if any(isinstance(dim, dims.Expr) for dim in involved):
            self.deferred.append(constraint)
        elif failure := constraint.failure({}):
            raise ModelError(failure)
