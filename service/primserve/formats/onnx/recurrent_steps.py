"""Recurrent layers with the options that the primitive lacks, as a loop over their time steps.

Those are peepholes, clipping, coupled gates and other activations, such as Keras's hard sigmoid.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx.control import counted_loop
from primserve.formats.onnx.maths import add, divide, equal, less, multiply, subtract, where
from primserve.formats.onnx.node import Node
from primserve.formats.onnx.scope import Scope, Value
from primserve.graph.ops import eltwise
from primserve.graph.ops.indexing import Gather, Slice, reversed_along
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.tensor import Tensor, apply

Activation = Callable[[Tensor], Tensor]

# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float | None, ...]]] = {
    "affine": (lambda a, b, x: add(multiply(x, a), b), (None, None)),
    "elu": (lambda a, x: apply(eltwise.Elu(a), x), (1.0,)),
    "hardsigmoid": (lambda a, b, x: apply(eltwise.HardSigmoid(a, b), x), (0.2, 0.5)),
    "leakyrelu": (lambda a, x: apply(eltwise.LeakyReLU(a), x), (0.01,)),
    "relu": (partial(apply, eltwise.ReLU()), ()),
    "scaledtanh": (
        lambda a, b, x: multiply(apply(eltwise.Tanh(), multiply(x, b)), a),
        (None, None),
    ),
    "sigmoid": (partial(apply, eltwise.Sigmoid()), ()),
    "softplus": (partial(apply, eltwise.SoftPlus()), ()),
    "softsign": (lambda x: divide(x, add(apply(eltwise.Abs(), x), 1)), ()),
    "tanh": (partial(apply, eltwise.Tanh()), ()),
    "thresholdedrelu": (lambda a, x: where(less(a, x), x, 0), (1.0,)),
}


def activations(node: Node, names: Sequence[str]) -> Iterator[Activation]:
    """Each takes the next alpha and the next beta only if it has one."""
    given = [iter(node.attribute(f"activation_{each}", (), "FLOATS")) for each in ("alpha", "beta")]
    for name in names:
        if name not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name]
        parameters = [*map(next, given, defaults)]
        if None in parameters:
            raise ModelError(f"the activation {name!r} needs an alpha and a beta")
        yield partial(function, *parameters)


@dataclass(frozen=True)
class Cell:
    """One direction of a layer, with its gates in ONNX's order. Biases come in two halves."""

    activations: Sequence[Activation]
    clip: float | None
    # For an LSTM, whether its forget gate is 1 less its input gate. For a GRU, linear_before_reset.
    is_variant: bool
    weights: Tensor
    recurrent: Tensor
    bias: Tensor
    peepholes: Tensor | None

    def gates(self, stacked: Tensor, first: int, stop: int, axis: int = -1) -> Tensor:
        units = self.recurrent.shape[1]
        return apply(Slice(axis, first * units, stop * units), stacked)

    def activated(self, index: int, x: Tensor) -> Tensor:
        clipped = x if self.clip is None else apply(eltwise.Clamp(-self.clip, self.clip), x)
        return self.activations[index](clipped)

    def from_inputs(self, x: Tensor) -> Tensor:
        bias = apply(Slice(0, 0, self.weights.shape[0]), self.bias)
        return apply(MatMul(transpose_b=True), x, self.weights, bias)

    def from_state(self, h: Tensor, first: int, stop: int) -> Tensor:
        bias = self.gates(apply(Slice(0, self.weights.shape[0]), self.bias), first, stop)
        return apply(MatMul(transpose_b=True), h, self.gates(self.recurrent, first, stop, 0), bias)


def rnn_step(cell: Cell, x: Tensor, h: Tensor) -> list[Tensor]:
    return [cell.activated(0, add(x, cell.from_state(h, 0, 1)))]


def gru_step(cell: Cell, x: Tensor, h: Tensor) -> list[Tensor]:
    both = cell.activated(0, add(cell.gates(x, 0, 2), cell.from_state(h, 0, 2)))
    update, reset = cell.gates(both, 0, 1), cell.gates(both, 1, 2)
    if cell.is_variant:
        recalled = multiply(cell.from_state(h, 2, 3), reset)
    else:
        recalled = cell.from_state(multiply(h, reset), 2, 3)
    new = cell.activated(1, add(cell.gates(x, 2, 3), recalled))
    return [add(multiply(subtract(1, update), new), multiply(update, h))]


def lstm_step(cell: Cell, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    sums = add(x, cell.from_state(h, 0, 4))

    def gate(index: int, c: Tensor) -> Tensor:
        total = cell.gates(sums, index, index + 1)
        if cell.peepholes:
            total = add(total, multiply(c, cell.gates(cell.peepholes, index, index + 1)))
        return cell.activated(0, total)

    admitted = gate(0, c)
    kept = subtract(1, admitted) if cell.is_variant else gate(2, c)
    c = add(multiply(kept, c), multiply(admitted, cell.activated(1, cell.gates(sums, 3, 4))))
    return [multiply(gate(1, c), cell.activations[2](c)), c]


def run_steps(
    node: Node,
    step: Callable[..., list[Tensor]],
    cell: Cell,
    is_reversed: bool,
    x: Tensor,
    lengths: Tensor | None,
    states: Sequence[Tensor],
) -> list[Tensor]:
    """Every step's output, and then the last states."""
    projected, column = cell.from_inputs(x), lengths and reshape(lengths, (lengths.size, 1))

    def iteration(scope: Scope, given: list[Value]) -> list[Value]:
        def inside(tensor: Tensor) -> Tensor:
            return scope.local(Value(tensor, tensor.dtype, node.scope))

        index, _, *old = (each.tensor for each in given)
        time = subtract(x.shape[0] - 1, index) if is_reversed else index
        own = replace(
            cell,
            recurrent=inside(cell.recurrent),
            bias=inside(cell.bias),
            peepholes=cell.peepholes and inside(cell.peepholes),
        )
        new = step(own, apply(Gather(0), inside(projected), time), *old)
        y = new[0]
        if column:
            is_live = less(time, inside(column))
            y, new = where(is_live, y, 0), [*map(partial(where, is_live), new, old)]
        return [given[1], *(Value(each, each.dtype, scope) for each in (*new, y))]

    first = [Value(each, each.dtype, node.scope) for each in states]
    *last, y = (each.tensor for each in counted_loop(node, x.shape[0], first, iteration))
    last = [where(equal(column, 0), 0, each) if column else each for each in last]
    return [reversed_along(y, 0) if is_reversed else y, *last]
