"""A model's inputs: which have defaults, and which of their axes have the same size.

ONNX Runtime ignores the names of dimensions, so files give one name to axes that need not agree,
such as the batch of texts and the batch of images. Our passes need to know which sizes are equal.
So axes that share a name become one free dimension only if the model's own ops tie them together.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx.body import all_nodes
from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.node import Converter, Node
from primserve.formats.onnx.schema import messages
from primserve.formats.onnx.sequential_gather import counted_shape
from primserve.graph import dims
from primserve.graph.checks import ShapeConstraint
from primserve.graph.graph import Graph, blame, model_input, sizes_in
from primserve.graph.host_types import OPTIONAL, SEQUENCE, UNRANKED
from primserve.graph.ops.indexing import Gather
from primserve.graph.tensor import SMALL, Tensor
from primserve.native import FLOATS, WIDER_TYPES

Wrap = Callable[[Converter | None], Converter | None]
# Makes the model's graph on some inputs, and may put each node's converter through a function.
Build = Callable[[list[Tensor], Wrap | None], Graph]

# Before this version every initializer had to be listed as an input, and none could be replaced.
_FIRST_IR_WITH_DEFAULTS = 4

_NO_NAMES = ("", "?", "None")


class _Axis(NamedTuple):
    """A free axis of an input. `name` is the file's, or empty."""

    input: str
    position: int
    name: str


class _Declared(NamedTuple):
    name: str
    dtype: str
    shape: list[int | _Axis]
    default: Tensor | None


def checked_type(prefix: str, dtype: str) -> str:
    if prefix and dtype in WIDER_TYPES:
        raise UnsupportedError(f"{prefix}{dtype} is not supported: use {WIDER_TYPES[dtype]}")
    return dtype


def _declared(info: messages.ValueInfoProto, default: Tensor | None) -> _Declared:
    element, prefix = info.type, ""
    if element.HasField("optional_type"):
        element, prefix = element.optional_type.elem_type, OPTIONAL
    if element.HasField("sequence_type"):
        element, prefix = element.sequence_type.elem_type, prefix + SEQUENCE
    if not element.HasField("tensor_type"):
        raise UnsupportedError("expected a tensor, or a sequence of tensors")
    declared, dtype = element.tensor_type, dtype_of(element.tensor_type.elem_type)
    shape: list[int | _Axis] = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        # A default has sizes of its own, whatever the other inputs have.
        else _Axis(info.name, index, "" if default or dim.dim_param in _NO_NAMES else dim.dim_param)
        for index, dim in enumerate(declared.shape.dim)
    ]
    if not declared.HasField("shape"):
        prefix += "" if default else UNRANKED
        shape = [_Axis(info.name, index, "") for index in range(default.rank if default else 0)]
    return _Declared(info.name, prefix + checked_type(prefix, dtype), shape, default)


def _lists_its_weights(model: messages.ModelProto, constants: Mapping[str, Tensor]) -> bool:
    """Whether the initializers are among the inputs only because the exporter lists them all."""
    shapes = {name: dims.static(each.shape) for name, each in constants.items()}
    listed = [shapes[each.name] for each in model.graph.input if each.name in shapes]
    size = sum(map(math.prod, listed))
    has_weights = size > SMALL or (len(listed) > 1 and any(len(each) > 1 for each in listed))
    is_most = 2 * size > sum(map(math.prod, shapes.values()))
    return model.ir_version < _FIRST_IR_WITH_DEFAULTS or (has_weights and is_most)


def _all_declared(model: messages.ModelProto, constants: Mapping[str, Tensor]) -> list[_Declared]:
    """Those with a default come last."""
    infos = sorted(model.graph.input, key=lambda each: each.name in constants)
    if _lists_its_weights(model, constants):
        infos = [each for each in infos if each.name not in constants]
    if len({each.name for each in infos}) != len(infos):
        raise ModelError("two inputs have the same name")
    declared = []
    for info in infos:
        with blame(f"input {info.name!r}"):
            declared.append(_declared(info, constants.get(info.name)))
    return declared


class _Ties:
    """Groups of axes that are known to agree. Each is one free dimension."""

    def __init__(self, declared: Sequence[_Declared]) -> None:
        self._declared = declared
        axes = [size for each in declared for size in each.shape if isinstance(size, _Axis)]
        self._group_of = {axis: [axis] for axis in axes}
        self._order = {axis: index for index, axis in enumerate(axes)}
        self.count = len(axes)
        # With a group for each name, there is nothing left to tie.
        self.fewest = len({axis.name or axis for axis in axes})

    def tie(self, key: Callable[[_Axis], Hashable], among: Iterable[_Axis] | None = None) -> None:
        """Joins the groups of the axes that have the same name and the same key."""
        first: dict[Hashable, _Axis] = {}
        for axis in self._group_of if among is None else among:
            other = first.setdefault((axis.name or axis, key(axis)), axis)
            kept, joined = sorted(
                (self._group_of[other], self._group_of[axis]), key=lambda g: self._order[g[0]]
            )
            if kept is not joined:
                kept += joined
                self._group_of.update(dict.fromkeys(joined, kept))
                self.count -= 1

    def leader(self, axis: _Axis) -> _Axis:
        return self._group_of[axis][0]

    def names(self) -> dict[_Axis, str]:
        """An identifier for each group's first axis, so that expressions of it can be saved."""
        names: dict[_Axis, str] = {}
        uses, taken = Counter[str](), set[str]()
        for axis in dict.fromkeys(map(self.leader, self._group_of)):
            is_word = any(map(str.isalpha, axis.name))
            given = axis.name if is_word else f"{axis.input}_{axis.position}"
            uses[given] += 1
            name = re.sub(r"\W+", "_", given, flags=re.ASCII)
            name += f"_{uses[given]}" if uses[given] > 1 else ""
            while not dims.is_plain_name(name) or name in taken:
                name = f"_{name}"
            names[axis] = name
            taken.add(name)
        return names

    def inputs(self) -> list[Tensor]:
        names, tensors = self.names(), []
        for name, dtype, shape, default in self._declared:
            sizes = [names[self.leader(s)] if isinstance(s, _Axis) else s for s in shape]
            tensors.append(model_input(name, dtype, sizes, default))
        return tensors


class _AllTiedError(Exception):
    """The rest of the model can tell nothing more."""


class _Probe:
    """Watches an import in which the axes are apart, and ties those that its constraints equate.

    Axes that only broadcast against each other may differ, if one is 1. They stay apart unless the
    model has attention, whose mask is fused only if it plainly fits.
    """

    def __init__(self, ties: _Ties, has_attention: bool) -> None:
        self._ties, self._has_attention = ties, has_attention
        self._axes = {name: axis for axis, name in ties.names().items()}
        self._seen: set[Tensor | ShapeConstraint] = set()

    def watching(self, convert: Converter | None) -> Converter | None:
        def watched(node: Node) -> Tensor | Sequence[Tensor]:
            assert convert
            results = convert(node)
            constraints = [*node.check.deferred]
            pending = [results] if isinstance(results, Tensor) else [*results]
            for tensor in pending:
                constraints += tensor.constraints
                if tensor not in self._seen:
                    self._seen.add(tensor)
                    constraints += self._read_whole(tensor)
                    pending += [each for each in tensor.inputs if each not in self._seen]
            for each in constraints:
                if each not in self._seen:
                    self._seen.add(each)
                    self._learn(each)
            if self._ties.count == self._ties.fewest:
                raise _AllTiedError
            return results

        return convert and watched

    def _read_whole(self, tensor: Tensor) -> list[ShapeConstraint]:
        """Exporters index a mask by ranges of the tokens' sizes, and mean to read all of it."""
        is_lookup = self._has_attention and tensor.op == Gather(0)
        if not is_lookup or not (counted := counted_shape(tensor.inputs[1])):
            return []
        return [ShapeConstraint("a mask", tensor.inputs[0].shape[0], (dims.product(counted),))]

    def _learn(self, constraint: ShapeConstraint) -> None:
        axes = {name: self._axes[name] for name in sorted(sizes_in(constraint) & self._axes.keys())}
        groups = len({*map(self._ties.leader, axes.values())})
        is_equation = len(constraint.allowed) == 1 and groups == 2
        if groups < 2 or not (is_equation or (constraint.allowed and self._has_attention)):
            return
        # It may hold already. And a name such as -1 is on every axis, so pair like with like first.
        keys: list[Callable[[_Axis], Hashable]]
        keys = [self._ties.leader, lambda axis: axis.position, lambda axis: None]
        for key in keys:
            first: dict[Hashable, str] = {}
            same = {
                name: dims.symbol(first.setdefault((axis.name or axis, key(axis)), name))
                for name, axis in axes.items()
            }
            value, *allowed = (
                dims.substitute(each, same) for each in (constraint.value, *constraint.allowed)
            )
            if value in allowed:
                self._ties.tie(key, axes.values())
                return


def _tie_caches(ties: _Ties, declared: Sequence[_Declared]) -> None:
    """The layers of a cache are as long as each other, though no op may say so.

    They are inputs of floats that differ only in a number in their names. Two may be a mere pair.
    """
    layers = {
        each.name: (re.sub(r"\d+", "", each.name), len(each.shape))
        for each in declared
        if each.dtype in FLOATS
    }
    counts = Counter(layers.values())
    cached = {name: stem for name, stem in layers.items() if counts[stem] > 2}
    ties.tie(lambda axis: (cached.get(axis.input, axis.input), axis.position))


def named_inputs(model: messages.ModelProto, constants: Mapping[str, Tensor]) -> list[Tensor]:
    """The inputs, with the file taken at its word on which axes agree."""
    ties = _Ties(_all_declared(model, constants))
    ties.tie(lambda axis: None if any(map(str.isalpha, axis.name)) else axis)
    return ties.inputs()


def build_with_inputs(
    model: messages.ModelProto, constants: Mapping[str, Tensor], build: Build
) -> Graph:
    """Works out the model's inputs, and returns the graph that `build` makes on them."""
    declared = _all_declared(model, constants)
    ties = _Ties(declared)
    operators = {node.op_type for node in all_nodes(model.graph.node)}
    operators.update(node.op_type for each in model.functions for node in each.node)
    if has_attention := any("Softmax" in each or "Attention" in each for each in operators):
        _tie_caches(ties, declared)
    if (count := ties.count) > ties.fewest:
        try:
            graph = build(ties.inputs(), _Probe(ties, has_attention).watching)
            if ties.count == count:
                return graph
            del graph
        except (_AllTiedError, ModelError):
            # If the model can be read at all, it is with the equalities that the file promises.
            ties.tie(lambda axis: None)
    return build(ties.inputs(), None)
