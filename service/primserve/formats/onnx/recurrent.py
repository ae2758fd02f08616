"""Converters for RNN, GRU and LSTM."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from primserve.errors import UnsupportedError
from primserve.formats.onnx.coordinates import at_coordinates
from primserve.formats.onnx.maths import add, equal, less, maximum, subtract, where
from primserve.formats.onnx.node import Node, converts
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.indexing import Gather, Range, Slice
from primserve.graph.ops.layout import Broadcast, Concat, reshape, transpose
from primserve.graph.ops.recurrent import GRU, LSTM, RNN, Recurrent
from primserve.graph.tensor import Tensor, apply, apply_all, constant

_ACTIVATIONS: dict[str, Any] = {"tanh": "tanh", "relu": "relu", "sigmoid": "logistic"}

# An input this large saturates a gate, whatever the other inputs are.
_SATURATING_INPUT = 1e30


def _op(node: Node, kind: type[Recurrent]) -> Recurrent:
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    node.ignore("activation_alpha", "activation_beta")  # our activations take no parameters
    has_clip = node.attribute("clip", None, "FLOAT") is not None
    if has_clip or (kind is LSTM and (node.flag("input_forget") or node.optional(7))):
        raise UnsupportedError("clip, input_forget and peepholes are not supported")
    usual = {LSTM: ["sigmoid", "tanh", "tanh"], GRU: ["sigmoid", "tanh"], RNN: ["tanh"]}[kind]
    given = [each.lower() for each in node.attribute("activations", (), "STRINGS")] or usual
    if kind is RNN and len({*given}) == 1 and given[0] in _ACTIVATIONS:
        return RNN(direction, _ACTIVATIONS[given[0]])
    if given not in (usual, usual * 2):
        raise UnsupportedError(f"activations {given} are not supported")
    return GRU(direction, node.flag("linear_before_reset")) if kind is GRU else kind(direction)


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


def _to_lengths(op: Recurrent, lengths: Tensor, x: Tensor, *rest: Tensor) -> list[Tensor]:
    lengths = apply(TypeCast("s64"), reshape(lengths, x.shape[1:2]))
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
    return [
        apply(Concat(axis), *pair) for axis, *pair in zip((2, 0, 0), forward, reverse, strict=False)
    ]


def _recurrent(kind: type[Recurrent], node: Node) -> list[Tensor]:
    op = _op(node, kind)
    batch_first = node.flag("layout")

    def swapped(tensor: Tensor) -> Tensor:
        return transpose(tensor, [1, 0, 2]) if batch_first else tensor

    x = swapped(node.ranked(0, 3, 3))
    weights = [transpose(_by_gate(op, node.ranked(index, 3, 3)), [0, 3, 1, 2]) for index in (1, 2)]
    (steps, batch, _), (directions, _, _, units) = x.shape, weights[0].shape
    node.check.equal("hidden_size", node.attribute("hidden_size", units, "INT"), units)
    zero = constant(0, "f32")
    bias = apply(Broadcast((directions, 2 * op.gates * units)), zero)
    bias = _bias(op, node.ranked(3, 2, 2) if node.optional(3) else bias)
    given = [node.optional(5 + index) for index in range(op.states)]
    blank = apply(Broadcast((directions, batch, units)), zero)
    states = [swapped(each) if each else blank for each in given] if any(given) else []
    if lengths := node.optional(4):
        y, *last = _to_lengths(op, lengths, x, *weights, bias, *states)
    else:
        y, *last = apply_all(op, x, *weights, bias, *states)
    y = transpose(
        reshape(y, (steps, batch, directions, units)), [1, 0, 2, 3] if batch_first else [0, 2, 1, 3]
    )
    return [y, *map(swapped, last)]


for _kind in (RNN, GRU, LSTM):
    converts(_kind.__name__)(partial(_recurrent, _kind))
