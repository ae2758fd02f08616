"""Puts the ops of a file in an order in which they can be built."""

from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from primserve.errors import ModelError, suggestion


class Wiring(NamedTuple):
    label: str
    inputs: Sequence[str]
    outputs: Sequence[str]


def dependency_order(
    ops: Sequence[Wiring], given: Collection[str], outputs: Sequence[str]
) -> list[int]:
    """The indices of the ops, each after those it reads from. `given` tensors need no op."""
    producers: dict[str, int] = {}
    for index, op in enumerate(ops):
        for name in op.outputs:
            if name in given or name in producers:
                raise ModelError(f"{op.label}: tensor {name!r} is defined twice")
            producers[name] = index
    if not outputs:
        raise ModelError("the model has no outputs")
    for label, names, _ in (*ops, ("outputs", outputs, ())):
        for name in names:
            if name not in given and name not in producers:
                hint = suggestion(name, [*given, *producers])
                raise ModelError(
                    f"{label}: {name!r} is not an input, a weight or an op's output{hint}"
                )
    needs = {
        i: [producers[name] for name in op.inputs if name in producers] for i, op in enumerate(ops)
    }
    if all(earlier < index for index, needed in needs.items() for earlier in needed):
        return list(needs)
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = " -> ".join(ops[index].label for index in error.args[1][:20])
        raise ModelError(f"the ops form a cycle: {cycle}") from None


def contributing(ordered: Sequence[Wiring], outputs: Sequence[str]) -> set[str]:
    """Returns the tensors that the outputs depend on, even if only through their shapes."""
    names = set(outputs)
    for op in reversed(ordered):
        if not names.isdisjoint(op.outputs):
            names.update(op.inputs)
    return names


def check_op_count(count: int, limit: int | None) -> None:
    if limit is not None and count > limit:
        raise ModelError(f"the model has {count} ops, and the limit is {limit} (--max-ops)")
