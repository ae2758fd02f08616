"""Converters for RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from primserve.formats.onnx.coordinates import at_coordinates
from primserve.formats.onnx.maths import add, equal, less, maximum, subtract, where, within
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.recurrent_steps import (
    Cell,
    activations,
    gru_step,
    lstm_step,
    rnn_step,
    run_steps,
)
from primserve.graph.dims import Dim
from primserve.graph.op import TensorType
from primserve.graph.ops.indexing import Gather, Range, Slice
from primserve.graph.ops.layout import Broadcast, Concat, reshape, transpose
from primserve.graph.ops.recurrent import GRU, LSTM, RNN, Recurrent
from primserve.graph.tensor import Tensor, apply, apply_all, constant

_ACTIVATIONS: dict[str, Any] = {"tanh": "tanh", "relu": "relu", "sigmoid": "logistic"}
_USUAL_ACTIVATIONS = {RNN: ["tanh"], GRU: ["sigmoid", "tanh"], LSTM: ["sigmoid", "tanh", "tanh"]}
_STEPS: dict[type[Recurrent], Callable[..., list[Tensor]]] = {
    RNN: rnn_step,
    GRU: gru_step,
    LSTM: lstm_step,
}
# Whether each of a layer's directions runs backwards.
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

# An input this large saturates a gate, whatever the other inputs are.
_SATURATING_INPUT = 1e30


def _activation_names(node: Node, kind: type[Recurrent], directions: int) -> list[str]:
    """Those of one direction, and then those of the other."""
    usual = _USUAL_ACTIVATIONS[kind]
    given = [each.lower() for each in node.attribute("activations", (), "STRINGS")] or usual
    node.check.equal("the number of activations", len(given), len(usual), 2 * len(usual))
    return (given * 2)[: directions * len(usual)]


def _is_variant(node: Node, kind: type[Recurrent]) -> bool:
    return kind is not RNN and node.flag("input_forget" if kind is LSTM else "linear_before_reset")


def _op(node: Node, kind: type[Recurrent], direction: Any, names: list[str]) -> Recurrent | None:
    """The layer as one op, if the primitive has all its options."""
    is_variant = _is_variant(node, kind)
    has_clip = node.attribute("clip", None, "FLOAT") is not None
    if has_clip or node[0].dtype != "f32" or (kind is LSTM and (is_variant or node.optional(7))):
        return None
    if not all(isinstance(size, int) for size in node[1].shape):
        return None
    node.ignore("activation_alpha", "activation_beta")  # these activations take no parameters
    if kind is RNN and len({*names}) == 1 and names[0] in _ACTIVATIONS:
        return RNN(direction, _ACTIVATIONS[names[0]])
    if names not in (_USUAL_ACTIVATIONS[kind], _USUAL_ACTIVATIONS[kind] * 2):
        return None
    return GRU(direction, is_variant) if kind is GRU else kind(direction)


def _by_gate(op: Recurrent, stacked: Tensor) -> Tensor:
    """Reshapes [D, G H, ...] to [D, G, H, ...], with the gates in our order."""
    directions, rows, *rest = stacked.shape
    gates = reshape(stacked, (directions, op.gates, rows // op.gates, *rest))
    return apply(Gather(1), gates, constant([0, 2, 3, 1])) if isinstance(op, LSTM) else gates


def _bias(op: Recurrent, both: Tensor) -> Tensor:
    """Adds ONNX's two biases, that of the input and that of the state."""
    half = both.shape[1] // 2
    first, second = (
        _by_gate(op, apply(Slice(1, *part), both)) for part in ((0, half), (half, None))
    )
    if op.biases() == op.gates:
        return add(first, second)
    # With linear_before_reset, the state's bias of the new gate is multiplied by the reset gate, so
    # it stays separate.
    outside = apply(Slice(1, 0, 2), add(first, second))
    return apply(Concat(1), outside, apply(Slice(1, 2), first), apply(Slice(1, 2), second))


def _one_way_to_lengths(
    op: Recurrent, lengths: Tensor, x: Tensor, weights: Tensor, *rest: Tensor
) -> list[Tensor]:
    """Runs one direction over sequences of different lengths.

    All steps run forward. For the reverse direction, each sequence is reversed within its length.
    """
    rows, step = apply(Range(x.shape[1])), reshape(apply(Range(x.shape[0])), (x.shape[0], 1))
    live, last = less(step, lengths), subtract(lengths, 1)
    order = where(live, subtract(last, step), step)

    def in_run_order(tensor: Tensor) -> Tensor:
        return at_coordinates(tensor, [order, rows]) if op.direction == "reverse" else tensor

    flags = reshape(live, (*live.shape, 1))
    x = where(flags, in_run_order(x), 0)
    if isinstance(op, LSTM):
        # An extra input freezes c after a sequence's end: it closes the input gate, and opens the
        # forget gate.
        x = apply(Concat(2), x, where(flags, 0, _SATURATING_INPUT))
        keep = constant(np.reshape([-1, 1, 0, 0], (4, 1)), "f32")
        weights = apply(Concat(1), weights, apply(Broadcast((1, 1, *weights.shape[2:])), keep))
    y, h, *c = apply_all(replace(op, direction="forward"), x, weights, *rest)
    states = reshape(at_coordinates(y, [maximum(last, 0), rows]), h.shape), *c
    is_empty = reshape(equal(lengths, 0), (lengths.size, 1))
    return [in_run_order(where(flags, y, 0)), *(where(is_empty, 0, each) for each in states)]


def _joined(directions: list[list[Tensor]]) -> list[Tensor]:
    return [
        apply(Concat(axis), *parts) for axis, *parts in zip((2, 0, 0), *directions, strict=False)
    ]


def _to_lengths(op: Recurrent, lengths: Tensor, x: Tensor, *rest: Tensor) -> list[Tensor]:
    if op.direction != "bidirectional":
        return _one_way_to_lengths(op, lengths, x, *rest)
    forward, reverse = (
        _one_way_to_lengths(
            one_way,
            lengths,
            x,
            *(apply(Slice(0, i, i + 1), each) for each in rest),
        )
        for i, one_way in enumerate(
            (replace(op, direction="forward"), replace(op, direction="reverse"))
        )
    )
    return _joined([forward, reverse])


def _fused(
    op: Recurrent, x: Tensor, lengths: Tensor | None, parameters: list[Tensor], states: list[Tensor]
) -> Sequence[Tensor]:
    weights = [transpose(_by_gate(op, each), [0, 3, 1, 2]) for each in parameters[:2]]
    inputs = (x, *weights, _bias(op, parameters[2]), *states)
    return _to_lengths(op, lengths, *inputs) if lengths else apply_all(op, *inputs)


def _stepwise(
    node: Node,
    kind: type[Recurrent],
    reversals: Sequence[bool],
    x: Tensor,
    lengths: Tensor | None,
    parameters: list[Tensor],
    states: list[Tensor],
) -> Sequence[Tensor]:
    functions = [*activations(node, _activation_names(node, kind, len(reversals)))]
    count, clip = len(_USUAL_ACTIVATIONS[kind]), node.attribute("clip", None, "FLOAT")
    node.check.that(clip is None or clip > 0, f"expected a positive clip, got {clip}")
    peepholes, results = node.optional(7) if kind is LSTM else None, []
    if peepholes:
        shape = (len(reversals), 3 * states[0].shape[2])
        node.check.same_shape(peepholes, TensorType(x.dtype, shape))
    for index, is_reversed in enumerate(reversals):

        def own(both: Tensor, index: int = index) -> Tensor:
            return apply(Gather(0), both, constant(index))

        weights, recurrent, bias = map(own, parameters)
        cell = Cell(
            functions[index * count :],
            clip,
            _is_variant(node, kind),
            weights,
            recurrent,
            bias,
            peepholes and own(peepholes),
        )
        y, *last = run_steps(node, _STEPS[kind], cell, is_reversed, x, lengths, [*map(own, states)])
        results.append([y, *(reshape(each, (1, *each.shape)) for each in last)])
    return _joined(results)


def _recurrent(kind: type[Recurrent], node: Node) -> list[Tensor]:
    direction, batch_first = node.choice("direction", "forward", *_REVERSALS), node.flag("layout")

    def swapped(tensor: Tensor) -> Tensor:
        return transpose(tensor, [1, 0, 2]) if batch_first else tensor

    x, reversals = swapped(node.ranked(0, 3, 3)), _REVERSALS[direction]
    (steps, batch, channels), directions = x.shape, len(reversals)
    units = node.attribute("hidden_size", node.ranked(2, 3, 3).shape[2], "INT")

    def given(index: int, *shape: Dim) -> Tensor:
        """An input that is left out is all zeros."""
        tensor = node.optional(index) or apply(Broadcast(shape), constant(0, x.dtype))
        tensor = swapped(tensor) if index >= 5 and node.optional(index) else tensor
        node.check.same_shape(tensor, TensorType(x.dtype, shape))
        return tensor

    rows = kind.gates * units
    node.ranked(1, 3, 3)
    parameters = [given(1, directions, rows, channels), given(2, directions, rows, units)]
    parameters.append(given(3, directions, 2 * rows))
    states = [given(5 + index, directions, batch, units) for index in range(kind.states)]
    lengths = node.optional(4) and within(reshape(node[4], [batch]), steps + 1)
    if op := _op(node, kind, direction, _activation_names(node, kind, directions)):
        has_states = any(node.optional(5 + index) for index in range(kind.states))
        y, *last = _fused(op, x, lengths, parameters, states * has_states)
    else:
        y, *last = _stepwise(node, kind, reversals, x, lengths, parameters, states)
    y = transpose(
        reshape(y, (steps, batch, directions, units)), [1, 0, 2, 3] if batch_first else [0, 2, 1, 3]
    )
    return [y, *map(swapped, last)]


for _kind in (RNN, GRU, LSTM):
    converts(_kind.__name__)(partial(_recurrent, _kind))
