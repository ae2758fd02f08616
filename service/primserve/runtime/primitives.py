"""Makes a program's primitives for given sizes of its free dimensions."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from primserve.compiler.program import Program, Recipe
from primserve.errors import InputError
from primserve.graph import dims
from primserve.graph.view import Layout
from primserve.native import MemoryDesc, Primitive, PrimitiveError


def _free_dimensions(recipe: Recipe) -> set[str]:
    shapes = [each.shape + each.strides for _, each in recipe.layouts if isinstance(each, Layout)]
    shapes += [each for _, each in recipe.parameters if type(each) is tuple]
    own = (dims.free_dimensions(dim) for shape in shapes for dim in shape)
    return set().union(*own, *map(_free_dimensions, recipe.stages))


class PrimitiveFactory:
    """Remembers each recipe's last primitive, since a new shape often leaves some as they were."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._depends_on = [sorted(_free_dimensions(recipe)) for recipe in program.recipes]
        self._last: dict[int, tuple[list[int], Primitive]] = {}

    def primitives(self, sizes: Mapping[str, int]) -> list[Primitive]:
        """One for each recipe."""
        engine, evaluate = self._program.engine, cache(partial(dims.evaluate, sizes=sizes))

        def concrete(value: Any) -> Any:
            return tuple(map(evaluate, value)) if type(value) is tuple else value

        @cache
        def describe(layout: Layout) -> MemoryDesc:
            return MemoryDesc.strided(
                layout.dtype, concrete(layout.shape), concrete(layout.strides)
            )

        def make(recipe: Recipe) -> Primitive:
            if recipe.stages:
                return recipe.operation(engine, stages=[*map(make, recipe.stages)])
            named = {name: concrete(value) for name, value in recipe.parameters}
            for name, layout in recipe.layouts:
                named[name] = describe(layout) if isinstance(layout, Layout) else layout
            if recipe.post_ops:
                operands = [named.pop(f"post_op:{i}", None) for i in range(len(recipe.post_ops))]
                named["post_ops"] = list(zip(recipe.post_ops, operands, strict=True))
            return recipe.operation(engine, **named)

        primitives = []
        for index, recipe in enumerate(self._program.recipes):
            key, last = [sizes[name] for name in self._depends_on[index]], self._last.get(index)
            if last is None or last[0] != key:
                try:
                    last = self._last[index] = key, make(recipe)
                except PrimitiveError as error:
                    step = next(each for each in self._program.steps if each.recipe == index)
                    raise InputError(f"{step.op} {step.name!r}: {error}") from None
            primitives.append(last[1])
        return primitives
