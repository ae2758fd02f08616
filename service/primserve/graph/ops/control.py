"""Ops that hold graphs: branches and loops."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from primserve.errors import InputError
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim, Expr
from primserve.graph.graph import Graph
from primserve.graph.host_types import VARIES, is_plain, join, without
from primserve.graph.op import TensorType, register
from primserve.graph.ops.host import Frame, SizingOp, base_op, prefix_of
from primserve.graph.ops.sequence import Items, joined
from primserve.graph.tensor import Tensor
from primserve.native import DTYPES, Array

# Each level takes some frames of Python's stack. Real models nest three or four.
DEEPEST_NESTING = 48


@dataclass(frozen=True)
class ControlOp(SizingOp):
    """Its bodies read no tensor but their own inputs, and see the free dimensions around them."""

    bodies: tuple[Graph, ...]

    arity = (0, 4096)


def results_outside(body: Graph, own_sizes: Sequence[Dim] = ()) -> list[TensorType]:
    """The types of a body's outputs, without the free dimensions that only the body knows."""
    prefixes = {op.prefix for op in map(base_op, body.binders) if isinstance(op, SizingOp)}
    names = {name for size in own_sizes for name in dims.free_dimensions(size)}
    return [
        without(lambda name: name in names or prefix_of(name) in prefixes, each)
        for each in body.outputs.values()
    ]


def _check_passed(check: Checks, given: Sequence[Tensor], taken: Sequence[Tensor]) -> None:
    found, expected = ([(each.dtype, each.shape) for each in part] for part in (given, taken))
    check.that(found == expected, f"a body takes {list(taken)}, but gets {list(given)}")


@register
@dataclass(frozen=True)
class Switch(ControlOp):
    """The outputs of the one of `bodies` whose entry in `cases` equals `selector`

    Each body takes the op's inputs. A size on which they differ is a new free dimension.
    """

    selector: Dim
    cases: tuple[int, ...]

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        check.that(0 < len(self.bodies) == len(self.cases), "expected one body for each case")
        for body in self.bodies:
            _check_passed(check, inputs, body.inputs)
            check.equal("the number of outputs", len(body.outputs), len(self.bodies[0].outputs))
        columns = zip(*map(results_outside, self.bodies), strict=True)
        return self.named(reduce(join, column) for column in columns)

    def run(self, frame: Frame, results: Sequence[TensorType], *values: Any) -> Sequence[Any]:
        if (case := dims.evaluate(self.selector, frame.sizes)) not in self.cases:
            raise InputError(f"it can run for {' or '.join(map(str, self.cases))}, but got {case}")
        return frame.call(self.bodies[self.cases.index(case)], values)


@register
@dataclass(frozen=True)
class Loop(ControlOp):
    """Of (count, condition, states, others): the last states, and then stacked values

    While the condition holds, and at most count times, the body takes (index, condition, states,
    others) and gives (condition, states, values to stack). A size of a state may change if the
    body's input has a free dimension of its own there. With `counted`, the condition never ends
    the loop.
    """

    states: int = 0
    counted: bool = False

    arity = (2, 4096)

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        check.that(len(self.bodies) == 1, "expected one body")
        (body,), end = self.bodies, 2 + self.states
        fits = 2 <= end <= len(inputs) == len(body.inputs) and end - 1 <= len(body.outputs)
        check.that(fits, f"the inputs and the body do not suit {self.states} states")
        _check_passed(check, inputs[:2] + inputs[end:], body.inputs[:2] + body.inputs[end:])
        condition, *given = body.outputs.values()
        heads = [(each.dtype, each.shape) for each in (*inputs[:2], condition)]
        check.that(
            heads == [("s64", ()), ("boolean", ()), ("boolean", ())],
            "expected one s64 as the count, and one boolean as each condition",
        )
        own: list[Dim] = []
        for first, taken, last in zip(inputs[2:end], body.inputs[2:end], given, strict=False):
            own += _own_sizes(check, first, taken, last)
        _, *results = results_outside(body, own)
        stacked = results[self.states :]
        check.that(all(is_plain(each.dtype) for each in stacked), f"cannot stack {stacked}")
        # The first of the new sizes is the number of iterations.
        _, *types = self.named(
            [TensorType("s64", (VARIES,)), *map(join, inputs[2:end], results), *stacked]
        )
        return [
            *types[: self.states],
            *(TensorType(dtype, (self.size(0), *shape)) for dtype, shape in types[self.states :]),
        ]

    def run(self, frame: Frame, results: Sequence[TensorType], *values: Any) -> Sequence[Any]:
        count, condition, end = values[0].item(), values[1], 2 + self.states
        states, others = values[2:end], values[end:]
        stacks = [Items() for _ in results[self.states :]]
        index = 0
        while index < count and condition:
            frame.iterate(count - index - 1 if self.counted else 0)
            given = [np.array(index, np.int64), condition, *states, *others]
            going, *outputs = frame.call(self.bodies[0], given)
            states, index = tuple(outputs[: self.states]), index + 1
            stacks = [*map(Items.appended, stacks, outputs[self.states :])]
            condition = condition if self.counted else going
        pairs = zip(stacks, results[self.states :], strict=True)
        return [*states, *(_stacked(frame, *each) for each in pairs)]


def _own_sizes(check: Checks, first: Tensor, taken: Tensor, last: Tensor) -> list[Dim]:
    """Checks that the body's input holds a state at all times. Returns the sizes that it binds."""
    problem = f"a state begins as {first} and becomes {last}, but the body takes {taken}"
    widest = join(join(first, last), taken)
    check.that(widest.dtype == taken.dtype, problem)
    own = [size for size, wide in zip(taken.shape, widest.shape, strict=True) if size != wide]
    is_name = (isinstance(each, Expr) and each.is_name for each in own)
    check.that(all(is_name) and (is_plain(taken.dtype) or not own), problem)
    return own


def _stacked(frame: Frame, items: Items, result: TensorType) -> Array:
    if items:
        return joined(items, 0, new_axis=True)
    known = (dims.free_dimensions(size) <= frame.sizes.keys() for size in result.shape)
    sizes = zip(result.shape, known, strict=True)
    shape = [dims.evaluate(size, frame.sizes) if is_known else 0 for size, is_known in sizes]
    return np.empty(shape, DTYPES[result.dtype])
