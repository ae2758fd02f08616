"""The state of lowering: where each tensor lies in memory, and the primitive calls so far."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from primserve.graph import dims
from primserve.graph.dims import Dim, Shape
from primserve.graph.op import TensorType
from primserve.graph.tensor import Tensor
from primserve.graph.view import Buffer, Order, View, dense_strides
from primserve.native import DTYPES, Array, Engine, MemoryDesc, PostOp, Primitive, operations


@dataclass(frozen=True)
class Call:
    """A primitive to make for each set of input shapes, and the memory that it runs on."""

    source: Tensor
    operation: Callable[..., Primitive]
    arguments: dict[str, View]
    parameters: dict[str, Hashable]
    post_ops: tuple[PostOp, ...] = ()
    flops: Dim = 0
    # Whether the primitive can accumulate into `dst` at no cost.
    accumulates: bool = False
    # Whether it runs as fast as a stage of a depth-first chain as it does alone.
    chainable: bool = False
    # Whether `dst` may be the same memory as an argument that has its layout.
    overwrites: bool = False
    # Whether its tensors may have gaps after each run along their innermost axis.
    allows_gaps: bool = False
    stages: tuple["Call", ...] = ()

    @property
    def result(self) -> View:
        return self.arguments[result_role(self.arguments)]


def result_role(roles: Collection[str]) -> str:
    """Which of a primitive's arguments is its first result."""
    return next(each for each in ("diff_src", "diff_weights", "dst_layer", "dst") if each in roles)


_FACTS = ("flops", "accumulates", "chainable", "overwrites", "allows_gaps")


class Lowering:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.calls: list[Call] = []
        self.views: dict[Tensor, View] = {}
        # The results of each multi-output op that was lowered, by the op and its inputs.
        self.siblings: dict[Hashable, Sequence[View]] = {}
        self._copies: dict[Hashable, View] = {}

    def view(self, tensor: Tensor) -> View:
        return self.dense(tensor) if tensor.is_constant else self.views[tensor]

    def empty(self, like: Tensor | View | TensorType, order: Order | None = None) -> View:
        """New memory, dense in the given order."""
        buffer = Buffer("arena", dims.product(like.shape) * DTYPES[like.dtype].itemsize)
        return View(buffer, like.dtype, like.shape, dense_strides(like.shape, order))

    def call(self, source: Tensor, operation: Callable[..., Primitive], **named: Any) -> View:
        """Adds a call. `named` holds views, fields of `Call`, and the primitive's parameters."""
        arguments = {name: each for name, each in named.items() if isinstance(each, View)}
        facts = {name: named.pop(name) for name in _FACTS if name in named}
        parameters = {name: each for name, each in named.items() if name not in arguments}
        self.calls.append(Call(source, operation, arguments, parameters, **facts))
        return self.calls[-1].result

    def call_alike(self, result: Tensor, operation: Callable[..., Primitive], **named: Any) -> View:
        """Adds a call of a primitive whose input and result have the same dense layout."""
        order = self.view(result.inputs[0]).order
        src, dst = self.dense(result.inputs[0], order), self.empty(result, order)
        return self.call(result, operation, src=src, dst=dst, **named)

    def in_other_ops(self, result: Tensor, equivalent: Tensor) -> View:
        """Lowers an op as a few others on the same inputs, which no pass has to know about."""
        if equivalent not in self.views and not equivalent.is_constant:
            for each in equivalent.inputs:
                if each not in self.views and not each.is_constant:
                    self.in_other_ops(result, each)
            equivalent.name = result.name
            self.views[equivalent] = equivalent.op.lower(self, equivalent)
        return self.view(equivalent)

    def copy(self, source: Tensor, src: View, dst: View) -> View:
        return self.call(source, operations.reorder, src=src, dst=dst, allows_gaps=True)

    def dense(self, tensor: Tensor, order: Order | None = None) -> View:
        """Returns a dense view with the axes in `order`, and copies the tensor if necessary."""
        strides = dense_strides(tensor.shape, order)
        if not tensor.is_constant and self.views[tensor].strides == strides:
            return self.views[tensor]
        if (tensor, strides) not in self._copies:
            view = self.empty(tensor, order)
            if tensor.is_constant:
                desc = MemoryDesc.strided(
                    tensor.dtype, dims.static(tensor.shape), dims.static(strides)
                )
                view = replace(view, buffer=self._constant(tensor, desc))
            else:
                self.copy(tensor, self.views[tensor], view)
            self._copies[tensor, strides] = view
        return self._copies[tensor, strides]

    def contiguous(self, tensor: Tensor, axis: int, order: Order | None = None) -> View:
        """Returns a view with stride 1 along `axis`. Any copy it needs is dense in `order`."""
        view = self.view(tensor)
        suits = view.strides[axis] == 1 or view.shape[axis] == 1
        return view if suits else self.dense(tensor, order)

    def packed(self, tensor: Tensor, desc: MemoryDesc) -> View:
        """Weights in a kernel's layout, which may split their axes. Constants are packed once."""
        if (tensor, desc) not in self._copies:
            size = desc.byte_size(self.engine)
            buffer = self._constant(tensor, desc) if tensor.is_constant else Buffer("arena", size)
            view = View(buffer, tensor.dtype, desc.shape, (), packed=desc)
            if not tensor.is_constant:
                self.copy(tensor, self.reshaped(tensor, desc.shape), view)
            self._copies[tensor, desc] = view
        return self._copies[tensor, desc]

    def reshaped(self, tensor: Tensor, shape: Shape) -> View:
        view = self.view(tensor).reshaped(shape)
        return view or replace(self.dense(tensor), shape=shape, strides=dense_strides(shape))

    def per_shape(self, result: Tensor, arguments: Shape, make: Callable[..., Array]) -> View:
        """Returns a view whose values depend only on sizes, and are computed once for each plan."""
        view = self.empty(result)
        return replace(view, buffer=Buffer("per_shape", view.buffer.size, make, arguments))

    def _constant(self, tensor: Tensor, desc: MemoryDesc) -> Buffer:
        return Buffer("constant", desc.byte_size(self.engine), lambda: tensor.value, desc=desc)
