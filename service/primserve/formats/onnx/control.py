"""Converters for If, Loop and Scan."""

from collections.abc import Callable, Sequence

from primserve.errors import UnsupportedError
from primserve.formats.onnx.body import Body
from primserve.formats.onnx.conversion import numbered
from primserve.formats.onnx.maths import as_tensor, subtract
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.scope import Scope, Value, new_input
from primserve.graph.dims import Dim
from primserve.graph.host_types import OPTIONAL, VARIES, is_plain, join
from primserve.graph.op import TensorType
from primserve.graph.ops.control import Loop, results_outside
from primserve.graph.ops.host import named
from primserve.graph.ops.indexing import Gather, reversed_along
from primserve.graph.ops.layout import Concat, move_axis, reshape, with_size
from primserve.graph.ops.sequence import Optional
from primserve.graph.tensor import Tensor, apply, apply_all, check_dtype, constant

# Of (a scope, and the index, the condition and the states in it): the body's results.
Iteration = Callable[[Scope, list[Value]], list[Value]]

# A loop of this many iterations or fewer is written out, so that its sizes stay known.
_MOST_UNROLLED = 8

_FOR_EVER = 2**63 - 1


def _scalar(tensor: Tensor, dtype: str) -> Tensor:
    check_dtype(dtype, tensor)
    return reshape(tensor, ())


@converts("If")
def _if(node: Node) -> list[Tensor]:
    branches = node.body("else_branch"), node.body("then_branch")
    (condition,) = node.integers(_scalar(node[0], "boolean"))
    taken = branches[node.scope.decide(condition, (1, 0), are_guesses=False)]
    node.check.equal("the number of a branch's outputs", len(taken.outputs), node.output_count)
    return node.results(node.conversion.inline(taken, []))


def _unrolled(
    scope: Scope, count: int, states: list[Value], iteration: Iteration
) -> list[Value] | None:
    """Gives up unless the condition is plainly true throughout."""
    rows = []
    for index in range(count):
        heads = [Value(constant(index, "s64"), "s64", scope), Value(constant(True), "", scope)]
        going, *results = iteration(scope, heads + states)
        if going.tensor.scalar != 1:
            return None
        states = results[: len(states)]
        rows.append(results[len(states) :])
    for column in zip(*rows, strict=True):
        if any(not is_plain(each.tensor.dtype) for each in column):
            return None
        parts = (reshape(each.tensor, (1, *each.tensor.shape)) for each in column)
        states.append(column[0]._replace(tensor=apply(Concat(0), *parts)))
    return states


def loop(
    outer: Scope, count: Tensor, condition: Tensor | None, states: list[Value], iteration: Iteration
) -> list[Value]:
    """The last states, and the stacked values. Without a condition, the body's is ignored."""
    begins = condition or constant(True)
    is_short = begins.scalar == 1 and 0 < (count.scalar or 0) <= _MOST_UNROLLED
    if is_short and (values := _unrolled(outer, count.value.item(), states, iteration)):
        return values
    # The body is converted again until the types that it takes hold what it gives.
    types = [TensorType(each.tensor.dtype, each.tensor.shape) for each in states]
    while True:
        scope, heads = Scope(outer.work, outer), [TensorType("s64", ()), TensorType("boolean", ())]
        taken = named(outer.work.new_prefix(), heads + types)
        inputs = [new_input(each, f"state{index}") for index, each in enumerate(taken)]
        dtypes = ["s64", "boolean", *(each.dtype for each in states)]
        going, *results = iteration(scope, [*map(Value, inputs, dtypes, [scope] * len(inputs))])
        is_counted = not condition or going.tensor.scalar == 1 or going.tensor is inputs[1]
        last = scope.keep("condition", _scalar(going.tensor, "boolean"))
        body = scope.graph(inputs, numbered([Value(last, "", scope), *results]))
        own: list[Dim] = [
            size
            for wide, each in zip(types, taken[2:], strict=True)
            for was, size in zip(wide.shape, each.shape, strict=True)
            if was == VARIES
        ]
        widened = [*map(join, types, results_outside(body, own)[1:])]
        if widened == types:
            break
        types = widened
    op = Loop((body,), len(states), is_counted, prefix=outer.work.new_prefix())
    captures = scope.captures(body)
    body.inputs = [*inputs, *captures.values()]
    tensors = apply_all(op, count, begins, *(each.tensor for each in states), *captures)
    return [Value(t, each.dtype, outer) for t, each in zip(tensors, results, strict=True)]


def _check_body(node: Node, body: Body, inputs: int, outputs: int) -> None:
    node.check.equal("the number of the body's inputs", len(body.inputs), inputs)
    node.check.at_least("the number of the body's outputs", len(body.outputs), outputs)


@converts("Loop", containers=True)
def _loop(node: Node) -> list[Tensor]:
    body, count, condition = node.body("body"), node.optional(0), node.optional(1)
    node.check.that(count or condition, "it has no count and no condition, so it would never end")
    states = [node.value(index) for index in range(2, node.input_count)]
    _check_body(node, body, 2 + len(states), 1 + len(states))
    node.check.at_least("the number of outputs", len(body.outputs) - 1, 1)
    optionals = [each.tensor.dtype.startswith(OPTIONAL) for each in states]

    def iteration(scope: Scope, given: list[Value]) -> list[Value]:
        for index, (is_optional, each) in enumerate(zip(optionals, given[2:], strict=True), 2):
            if is_optional and not each.tensor.dtype.startswith(OPTIONAL):
                given[index] = each._replace(tensor=apply(Optional(), each.tensor))
        return node.conversion.inline(body, given, scope)

    # ONNX Runtime heeds the body's condition even if the node has none.
    count = _scalar(count or constant(_FOR_EVER, "s64"), "s64")
    condition = _scalar(condition or constant(True), "boolean")
    return node.results(loop(node.scope, count, condition, states, iteration))


def counted_loop(node: Node, length: Dim, states: list[Value], iteration: Iteration) -> list[Value]:
    """Its stacked values are known to have that length."""
    values = loop(node.scope, as_tensor(length, "s64"), None, states, iteration)
    return values[: len(states)] + [
        each._replace(tensor=reshape(each.tensor, with_size(each.tensor.shape, 0, length)))
        for each in values[len(states) :]
    ]


def _listed(node: Node, name: str, count: int) -> Sequence[int]:
    values: Sequence[int] = node.attribute(name, (0,) * count)
    node.check.equal(f"the length of {name}", len(values), count)
    return values


@converts("Scan")
def _scan(node: Node) -> list[Tensor]:
    if node.opset < 9:
        raise UnsupportedError("before opset 9 it had a batch axis, which is not supported")
    body, count = node.body("body"), node.attribute("num_scan_inputs", 0)
    values = [node.value(index) for index in range(node.input_count)]
    node.check.that(0 < count <= len(values), f"cannot scan {count} of {len(values)} inputs")
    states, scanned = values[:-count], values[-count:]
    _check_body(node, body, len(values), len(states))
    listed = zip(scanned, _listed(node, "scan_input_axes", count), strict=True)
    axes = [node.check.axis(axis, each.tensor.rank) for each, axis in listed]
    backwards = _listed(node, "scan_input_directions", count)
    length = scanned[0].tensor.shape[axes[0]]
    for each, axis in zip(scanned, axes, strict=True):
        node.check.equal(f"the length to scan of {each.tensor}", each.tensor.shape[axis], length)
    # With the scanned axis first, an iteration reads one stretch of memory.
    scanned = [
        each._replace(tensor=move_axis(each.tensor, axis, 0))
        for each, axis in zip(scanned, axes, strict=True)
    ]

    def iteration(scope: Scope, given: list[Value]) -> list[Value]:
        index, entries = given[0].tensor, []
        for each, is_backwards in zip(scanned, backwards, strict=True):
            at = subtract(-1, index) if is_backwards else index
            entries.append(Value(apply(Gather(0), scope.local(each), at), each.dtype, scope))
        return [given[1], *node.conversion.inline(body, given[2:] + entries, scope)]

    results = node.results(counted_loop(node, length, states, iteration))
    stacked = len(results) - len(states)
    axes = [*_listed(node, "scan_output_axes", stacked)]
    for index, is_backwards in enumerate(_listed(node, "scan_output_directions", stacked)):
        y = results[len(states) + index]
        y = reversed_along(y, 0) if is_backwards else y
        results[len(states) + index] = move_axis(y, 0, node.check.axis(axes[index], y.rank))
    return results
