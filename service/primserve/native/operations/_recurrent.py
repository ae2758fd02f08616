"""Recurrent layers."""

from typing import Any

from primserve.native.attributes import Attributes
from primserve.native.engine import Engine
from primserve.native.library import constant, lib
from primserve.native.memory import MemoryDesc
from primserve.native.operations._describe import INFERENCE, describe
from primserve.native.primitive import Primitive

__all__ = ["rnn", "rnn_backward"]


def _cell(kind: str, activation: str) -> Any:
    init = lib.ps_rnn_cell_desc_init
    return describe("rnn_cell", init, constant(kind), constant(activation), 0, 0.0, 0.0)


def rnn(
    engine: Engine,
    *,
    cell: str,
    direction: str,
    src_layer: MemoryDesc,
    weights_layer: MemoryDesc,
    weights_iter: MemoryDesc,
    dst_layer: MemoryDesc,
    bias: MemoryDesc | None = None,
    src_iter: MemoryDesc | None = None,
    dst_iter: MemoryDesc | None = None,
    activation: str = "eltwise_tanh",
    training: bool = False,
    attributes: Attributes | None = None,
) -> Primitive:
    """Only `vanilla_rnn` has an activation. Training also writes the argument `workspace`."""
    kinds = (lib.ps_forward_training if training else INFERENCE, _cell(cell, activation))
    tensors = (src_layer, src_iter, weights_layer, weights_iter, bias, dst_layer, dst_iter)
    desc = describe("rnn", lib.ps_rnn_forward_desc_init, *kinds, constant(direction), *tensors)
    return Primitive.best(engine, desc, attributes=attributes)


def rnn_backward(
    engine: Engine,
    *,
    cell: str,
    direction: str,
    src_layer: MemoryDesc,
    weights_layer: MemoryDesc,
    weights_iter: MemoryDesc,
    dst_layer: MemoryDesc,
    diff_src_layer: MemoryDesc,
    diff_weights_layer: MemoryDesc,
    diff_weights_iter: MemoryDesc,
    diff_dst_layer: MemoryDesc,
    bias: MemoryDesc | None = None,
    src_iter: MemoryDesc | None = None,
    dst_iter: MemoryDesc | None = None,
    diff_bias: MemoryDesc | None = None,
    diff_src_iter: MemoryDesc | None = None,
    diff_dst_iter: MemoryDesc | None = None,
    activation: str = "eltwise_tanh",
) -> Primitive:
    """Reads `workspace`, and adds to the gradients of the weights and the bias."""
    kinds = (lib.ps_backward, _cell(cell, activation), constant(direction))
    tensors = (src_layer, src_iter, weights_layer, weights_iter, bias, dst_layer, dst_iter)
    parameters = (diff_weights_layer, diff_weights_iter, diff_bias)
    gradients = (diff_src_layer, diff_src_iter, *parameters, diff_dst_layer, diff_dst_iter)
    desc = describe("rnn", lib.ps_rnn_backward_desc_init, *kinds, *tensors, *gradients)
    return Primitive.best(engine, desc)
