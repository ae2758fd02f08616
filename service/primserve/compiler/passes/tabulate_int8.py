"""Turns each function of single u8 values into a lookup in a table of its 256 results.

A quantised model spells an activation as Dequantize, some float arithmetic, and Quantize. The same
ops make the table, from the numbers 0 to 255.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from primserve.graph.graph import Graph
from primserve.graph.lowering import Lowering
from primserve.graph.op import Op
from primserve.graph.ops.binary import Arithmetic
from primserve.graph.ops.eltwise import Eltwise
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.quantization import DEQUANTIZER, DynamicQuantize, Scaled
from primserve.graph.tensor import Tensor, apply, constant
from primserve.graph.view import View
from primserve.native import operations


@dataclass(frozen=True)
class LookUp(Op):
    """Of (table, u8 indices): a Gather that keeps the indices' order in memory."""

    def lower(self, to: Lowering, result: Tensor) -> View:
        table, indices = result.inputs
        order = to.view(indices).order
        dst = to.empty(result, order)
        views = {"src_1": to.dense(indices, order).transposed(order), "dst": dst.transposed(order)}
        to.call(result, operations.gather, axis=0, src=to.dense(table), **views)
        return dst


def tabulate_int8(graph: Graph) -> None:
    # For each tensor that is such a function: its argument, and its value for each byte.
    functions: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def as_function(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
        if tensor not in functions and tensor.dtype == "u8" and tensor.rank:
            return tensor, constant(np.arange(256), "u8")
        return functions.get(tensor)

    def rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
        is_arithmetic = isinstance(tensor.op, Eltwise | Arithmetic) and tensor.dtype == "f32"
        if not (is_arithmetic or isinstance(tensor.op, Scaled)):
            return None
        arguments, operands = set[Tensor](), list[Tensor]()
        for each in tensor.inputs:
            if each.is_constant and each.size == 1:
                operands.append(reshape(each, ()))
            elif not each.is_constant and (function := as_function(each)):
                arguments.add(function[0])
                operands.append(function[1])
            else:
                return None
        if len(arguments) != 1 or (argument := arguments.pop()).shape != tensor.shape:
            return None
        table = apply(tensor.op, *operands)
        if isinstance(tensor.op, DynamicQuantize):
            tensor = Tensor(LookUp(), (table, argument), tensor.dtype, tensor.shape)
        functions[tensor] = argument, table
        return tensor

    if any(tensor.op == DEQUANTIZER for tensor in graph.tensors()):
        graph.rewrite(rule)
