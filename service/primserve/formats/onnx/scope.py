"""A graph that is being built: the model's own, a branch, or the body of a loop."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from primserve.errors import UnsupportedError
from primserve.formats.onnx.shape_arithmetic import as_symbolic
from primserve.graph import dims
from primserve.graph.checks import Checks, ShapeConstraint
from primserve.graph.dims import Dim, Expr, Shape
from primserve.graph.graph import Graph, name_results
from primserve.graph.op import TensorType
from primserve.graph.ops.control import DEEPEST_NESTING
from primserve.graph.ops.host import MOST_READ_VALUES, Rank, ReadSizes, WithRank, binders_among
from primserve.graph.tensor import Input, Tensor, apply, constant

# Weights are dequantised and transposed in this many ops or fewer.
_DEEPEST_COPIED = 4


class Value(NamedTuple):
    """What an ONNX name stands for. `dtype` is ONNX's, where the tensor computes in f32."""

    tensor: Tensor
    dtype: str
    scope: "Scope"


class UndecidedError(Exception):
    """A converter needs to know which of some cases a size is, and only a run tells."""

    def __init__(self, selector: Dim, cases: Sequence[int], are_guesses: bool) -> None:
        self.selector, self.cases, self.are_guesses = selector, cases, are_guesses


class TooComplexError(UnsupportedError):
    """It ends the import, where another error would only rule out one case."""


@dataclass
class Work:
    """What all the scopes of a model share."""

    # Functions and cases make more nodes than the file has, and a small file could make any number.
    most_nodes: int
    # Beyond this many, a choice between ranks keeps the first that works.
    ample_nodes: int
    input_sizes: Collection[str] = ()
    nodes: int = 0
    depth: int = 0
    # The free dimensions that are halves of a signed value.
    halves: set[str] = field(default_factory=set)
    # How many seeded streams of random numbers each node has begun, by its result's name.
    random_streams: Counter[str] = field(default_factory=Counter)
    _numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))

    def new_prefix(self) -> str:
        while True:
            prefix = f"size{next(self._numbers)}"
            if not any(name.startswith(f"{prefix}_") for name in self.input_sizes):
                return prefix

    def count_node(self) -> None:
        self.nodes += 1
        if self.nodes > self.most_nodes:
            raise TooComplexError(f"the model expands to more than {self.most_nodes} nodes")

    def __enter__(self) -> None:
        if self.depth >= DEEPEST_NESTING:
            raise TooComplexError(f"graphs and functions nest more than {DEEPEST_NESTING} deep")
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


def _copy_if_constant(tensor: Tensor, depth: int = _DEEPEST_COPIED) -> Tensor | None:
    """Weights are no inputs of a body, so that it can pack them. Constraints stay outside."""
    if tensor.is_known:
        return replace(tensor, constraints=())
    inputs = [_copy_if_constant(each, depth - 1) for each in tensor.inputs] if depth else []
    copies = tuple(filter(None, inputs))
    is_copied = inputs and len(copies) == len(inputs) and not hasattr(tensor.op, "base")
    return replace(tensor, inputs=copies, constraints=()) if is_copied else None


class Scope:
    def __init__(self, work: Work, parent: "Scope | None" = None) -> None:
        self.work, self.parent = work, parent
        # The result of each node, whose constraints hold even if it is folded away later.
        self.made: list[Tensor] = []
        self.constraints: dict[ShapeConstraint, str] = {}
        self.decided: dict[Dim, int] = dict(parent.decided) if parent else {}
        # For each input, the parent's tensor that it gets.
        self.captured: dict[Tensor, Tensor] = {}
        self._locals: dict[Tensor, Tensor] = {}
        self._read: dict[Hashable, Shape] = dict(parent._read) if parent else {}
        self._ranks: dict[Tensor, Tensor] = {}
        self._ranked: dict[Tensor, Tensor] = {}

    def local(self, value: Value) -> Tensor:
        """The value's tensor in this scope."""
        if value.scope is self:
            return value.tensor
        assert self.parent
        return self.capture(self.parent.local(value))

    def capture(self, outer: Tensor) -> Tensor:
        if outer not in self._locals:
            if not (inner := _copy_if_constant(outer)):
                inner = new_input(outer, outer.name)
                self.captured[inner] = outer
            self._locals[outer] = inner
        return self._locals[outer]

    def integers(self, check: Checks, tensor: Tensor) -> Shape:
        """The values of a short list of integers, in terms of sizes that may be read in the run."""
        if not tensor.is_known:
            if not isinstance(tensor.size, int) or tensor.size > MOST_READ_VALUES:
                raise UnsupportedError(f"expected a short list of a fixed length, got {tensor}")
            tensor = as_symbolic(check, tensor, read=self._reader(check)) or tensor
        return tuple(v if isinstance(v, Expr) else int(v) for v in tensor.value.ravel().tolist())

    def _reader(self, check: Checks) -> Callable[[Tensor], Shape]:
        def read(tensor: Tensor) -> Shape:
            if self.parent and tensor in self.captured:
                return self.parent.integers(check, self.captured[tensor])
            if tensor not in self._read:
                op = ReadSizes(signed=True, prefix=self.work.new_prefix())
                self._read[tensor] = op.values(tensor)
                self.work.halves |= op.new_sizes(tensor)
                self.keep(tensor.name or "sizes", apply(op, tensor))
            return self._read[tensor]

        return read

    def is_read(self, *sizes: Dim) -> bool:
        """Whether any depends on a signed value, about which nothing can be proved or guessed."""
        return any(not self.work.halves.isdisjoint(dims.free_dimensions(each)) for each in sizes)

    def as_size(self, check: Checks, size: Dim, what: str) -> Dim:
        """A value that must not be negative. One that was read gets a name, for short shapes."""
        if not self.is_read(size):
            check.at_least(what, size, 0)
            return size
        if len(names := sorted(dims.free_dimensions(size), key=lambda n: (len(n), n))) == 2:
            above, below = map(dims.symbol, names)
            if size in (above - below, dims.maximum(above - below, 0)):
                check.at_least(what, size, 0)
                return above
        if size not in self._read:
            op, tensor = ReadSizes(prefix=self.work.new_prefix()), constant(np.array(size, object))
            self._read[size] = op.values(tensor)
            self.keep(what, apply(op, tensor))
        return self._read[size][0]

    def decide(self, selector: Dim, cases: Sequence[int], are_guesses: bool = True) -> int:
        if isinstance(selector, int):
            return selector
        if selector not in self.decided:
            raise UndecidedError(selector, cases, are_guesses)
        return self.decided[selector]

    def with_rank(self, check: Checks, tensor: Tensor, most: int) -> Tensor:
        """An unranked tensor, in a scope for each rank that it might have."""
        owner, source = self, tensor
        while owner.parent and source in owner.captured and source not in owner._ranked:
            owner, source = owner.parent, owner.captured[source]
        if source in owner._ranked:
            return self.local(Value(owner._ranked[source], "", owner))
        if source not in owner._ranks:
            owner._ranks[source] = apply(Rank(), source)
        (selector,) = owner.integers(check, owner._ranks[source])
        op = WithRank(self.decide(selector, range(most + 1)), prefix=self.work.new_prefix())
        self._ranked[tensor] = self.keep(tensor.name, apply(op, tensor))
        return self._ranked[tensor]

    def keep(self, name: str, tensor: Tensor) -> Tensor:
        name_results(name, tensor)
        self.made.append(tensor)
        return tensor

    def graph(self, inputs: list[Tensor], outputs: dict[str, Tensor], name: str = "") -> Graph:
        made = self._all_made()
        constraints = self.constraints | made.all_constraints()
        return Graph(inputs, outputs, name, constraints, binders_among(made.tensors()))

    def captures(self, graph: Graph) -> dict[Tensor, Tensor]:
        """For each of the parent's tensors that this scope's graph reads, its input."""
        return {self.captured[each]: each for each in graph.tensors() if each in self.captured}

    def _all_made(self) -> Graph:
        return Graph([], {str(index): each for index, each in enumerate(self.made)})

    def merge_into_parent(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Makes this scope's tensors the parent's own, and returns these among them."""
        assert self.parent
        for tensor in self._all_made().tensors():
            tensor.inputs = tuple(self.captured.get(each, each) for each in tensor.inputs)
        for inner, outer in self.captured.items():
            outer.constraints = (*outer.constraints, *inner.constraints)
        self.parent.made += [self.captured.get(each, each) for each in self.made]
        self.parent.constraints |= self.constraints
        self.parent.decided |= self.decided
        return [self.captured.get(each, each) for each in outputs]


def new_input(like: Tensor | TensorType, name: str) -> Tensor:
    return Tensor(Input(), (), like.dtype, like.shape, name)
