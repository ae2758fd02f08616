"""Recurrent layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, TensorType, register
from primserve.graph.ops.multi_output import MultiOutputOp
from primserve.graph.tensor import Tensor, check_dtype
from primserve.graph.view import View
from primserve.native import MemoryDesc, operations

_DIRECTIONS = {
    "forward": "unidirectional_left2right",
    "reverse": "unidirectional_right2left",
    "bidirectional": "bidirectional_concat",
    "bidirectional_sum": "bidirectional_sum",
}


@dataclass(frozen=True)
class Recurrent(MultiOutputOp):
    """One layer, over T steps of a batch of N, with C inputs, H units and D directions."""

    direction: Literal["forward", "reverse", "bidirectional", "bidirectional_sum"] = "forward"

    arity = (3, 5)
    data_results = 3
    gates: ClassVar[int]
    states: ClassVar[int] = 1

    def cell(self) -> dict[str, Any]:
        """The native parameters."""
        raise NotImplementedError

    def biases(self) -> int:
        return self.gates

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        x, weights, *_ = inputs
        check_dtype("f32", *inputs)
        check.that(x.rank == 3, f"expected x of [steps, batch, channels], got {x}")
        check.that(weights.rank == 4, f"expected weights of 4 dimensions, got {weights}")
        check.equal("the number of inputs", len(inputs), 3, 4, 4 + self.states)
        (steps, batch, _), (_, channels, _, units) = x.shape, dims.static(weights.shape)
        check.that(channels and units, f"weights {weights} are empty")
        check.at_least("the number of steps", steps, 1)
        directions = 2 if self.direction.startswith("bi") else 1
        state = TensorType("f32", (directions, batch, units))
        shapes = [
            (steps, batch, channels),
            (directions, channels, self.gates, units),
            (directions, units, self.gates, units),
            (directions, self.biases(), units),
            *[state.shape] * self.states,
        ]
        for tensor, shape in zip(inputs, shapes, strict=False):
            check.same_shape(tensor, TensorType("f32", shape))
        width = units * (2 if self.direction == "bidirectional" else 1)
        return [TensorType("f32", (steps, batch, width)), *[state] * self.states]

    def follow_result(self, index: int, result: Tensor, axis: int) -> InputAxes | None:
        return [1, None, None, None, 1, 1][: len(result.inputs)] if axis == 1 else None

    def lower_all(self, to: Lowering, source: Tensor, *results: TensorType) -> Sequence[View]:
        x, weights, recurrent, *rest = source.inputs
        bias, initial = rest[:1], rest[1:]
        # The library keeps the states of a layer in one tensor: [1, D, states, N, H].
        directions, batch, units = results[1].shape
        first, last = (
            to.empty(TensorType("f32", (1, directions, self.states, batch, units)))
            for _ in range(2)
        )
        for index, state in enumerate(initial):
            to.copy(source, to.view(state), _state(first, index))
        parameters = {"direction": _DIRECTIONS[self.direction], **self.cell()}
        layouts = _packed_layouts(to, weights, recurrent, results[0], parameters)
        y = to.call(
            source,
            operations.rnn,
            flops=2 * dims.product(x.shape[:2]) * (weights.size + recurrent.size),
            src_layer=to.contiguous(x, 2),
            src_iter=first if initial else None,
            weights_layer=to.packed(weights, layouts[0]),
            weights_iter=to.packed(recurrent, layouts[1]),
            bias=to.dense(bias[0]).with_rank(4) if bias else None,
            dst_layer=to.empty(results[0]),
            dst_iter=last,
            **parameters,
        )
        return [y, *(_state(last, index) for index in range(self.states))]


def _state(states: View, index: int) -> View:
    _, directions, _, batch, units = states.shape
    view = states.sliced(2, index, 1).reshaped((directions, batch, units))
    assert view
    return view


def _packed_layouts(
    to: Lowering, weights: Tensor, recurrent: Tensor, y: TensorType, parameters: dict[str, Any]
) -> list[MemoryDesc]:
    """Queries the packed layouts with one time step and one sequence, as they depend on neither."""
    primitive = operations.rnn(
        to.engine,
        src_layer=MemoryDesc.named("f32", dims.static((1, 1, weights.shape[1]))),
        weights_layer=MemoryDesc.named("f32", dims.static((1, *weights.shape))),
        weights_iter=MemoryDesc.named("f32", dims.static((1, *recurrent.shape))),
        dst_layer=MemoryDesc.named("f32", dims.static((1, 1, y.shape[2]))),
        **parameters,
    )
    return [primitive.argument(role) for role in ("weights_layer", "weights_iter")]


@register
@dataclass(frozen=True)
class RNN(Recurrent):
    """Of (x, W, U, bias, h): every step's state, and the last

    See [recurrent layers](network.md#recurrent-layers).
    """

    activation: Literal["tanh", "relu", "logistic"] = "tanh"

    gates = 1

    def cell(self) -> dict[str, Any]:
        return {"cell": "vanilla_rnn", "activation": f"eltwise_{self.activation}"}


@register
class LSTM(Recurrent):
    """As RNN, with the gates (input, forget, cell, output), and the state c after h"""

    arity = (3, 6)
    gates, states = 4, 2

    def cell(self) -> dict[str, Any]:
        return {"cell": "vanilla_lstm"}


@register
@dataclass(frozen=True)
class GRU(Recurrent):
    """As RNN, with the gates (update, reset, new). linear_before_reset has a fourth bias"""

    linear_before_reset: bool = False

    gates = 3

    def biases(self) -> int:
        return self.gates + self.linear_before_reset

    def cell(self) -> dict[str, Any]:
        return {"cell": "gru_linear_before_reset" if self.linear_before_reset else "vanilla_gru"}
