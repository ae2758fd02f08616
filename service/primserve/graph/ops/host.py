"""Ops that the executor runs in Python, between the native stages."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from primserve.errors import InputError
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Expr, Shape
from primserve.graph.host_types import UNRANKED, VARIES, element_of, is_plain
from primserve.graph.op import Op, TensorType, register
from primserve.graph.ops.multi_output import MultiOutputOp, Result
from primserve.graph.tensor import Tensor
from primserve.native import DTYPES, MAX_RANK, Array

# Nothing that decides a size is longer than the pads of every axis, or the parts of a split.
MOST_READ_VALUES = 256


class Frame(Protocol):
    """What a host op sees of the run of one graph."""

    # The value of each free dimension so far.
    sizes: dict[str, int]

    def call(self, body: Any, values: Sequence[Any]) -> list[Any]:
        """Runs one of the op's `bodies`."""

    def checkpoint(self) -> None:
        """Stops the run if no one waits for it any more."""

    def iterate(self, ahead: int = 0) -> None:
        """Counts one iteration of a loop that is sure to need `ahead` more. It may stop the run."""


class HostOp(MultiOutputOp):
    """It moves values, or works on strings and sizes. A model's arithmetic belongs in primitives.

    Define `compute`, or `run` for an op that needs more than its inputs.
    """

    def compute(self, *values: Any) -> Sequence[Any]:
        raise NotImplementedError

    def run(self, frame: Frame, results: Sequence[TensorType], *values: Any) -> Sequence[Any]:
        return self.compute(*values)


@dataclass(frozen=True)
class SizingOp(HostOp):
    """It makes free dimensions that only a run tells, called PREFIX_0, PREFIX_1 and so on."""

    prefix: str = field(kw_only=True)

    def size(self, index: int) -> Expr:
        return dims.symbol(f"{self.prefix}_{index}")

    def new_sizes(self, *inputs: Tensor) -> set[str]:
        shapes = (each.shape for each in self.infer_all(Checks(), *inputs))
        names = (size.text for shape in shapes for size in shape if isinstance(size, Expr))
        return {name for name in names if prefix_of(name) == self.prefix}

    def named(self, types: Iterable[TensorType]) -> list[TensorType]:
        return named(self.prefix, types)


def named(prefix: str, types: Iterable[TensorType]) -> list[TensorType]:
    """Puts a new free dimension in place of each size of a tensor that varies."""
    fresh: Callable[[], Expr] = (dims.symbol(f"{prefix}_{i}") for i in itertools.count()).__next__
    return [
        TensorType(dtype, tuple(fresh() if s == VARIES and is_plain(dtype) else s for s in shape))
        for dtype, shape in types
    ]


def prefix_of(name: str) -> str:
    return name.rpartition("_")[0]


def base_op(tensor: Tensor) -> Op:
    return tensor.op.base if isinstance(tensor.op, Result) else tensor.op


def binders_among(tensors: Iterable[Tensor]) -> list[Tensor]:
    """One result of each op that makes free dimensions."""
    found = {
        (base_op(each), each.inputs): each
        for each in tensors
        if isinstance(base_op(each), SizingOp)
    }
    return list(found.values())


def is_on_host(tensor: Tensor) -> bool:
    """An ordinary op on strings runs there too, through its `fold`."""
    return isinstance(base_op(tensor), HostOp) or any(
        "string" in (each.dtype, tensor.dtype) for each in tensor.inputs
    )


@register
@dataclass(frozen=True)
class ReadSizes(SizingOp):
    """x itself. Its integers become the free dimensions PREFIX_0, PREFIX_1 and so on

    If they are signed, each becomes two: how far it lies above 0, and how far below.
    """

    signed: bool = False

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        (x,) = inputs
        is_integer = is_plain(x.dtype) and DTYPES[x.dtype].kind in "iub"
        is_short = isinstance(x.size, int) and x.size <= MOST_READ_VALUES
        check.that(
            is_integer and is_short,
            f"expected a fixed number of integers, at most {MOST_READ_VALUES}, got {x}",
        )
        return [TensorType(x.dtype, x.shape)]

    def values(self, x: Tensor) -> Shape:
        indices = range(*dims.static([x.size]))
        if self.signed:
            return tuple(self.size(2 * i) - self.size(2 * i + 1) for i in indices)
        return tuple(map(self.size, indices))

    def new_sizes(self, *inputs: Tensor) -> set[str]:
        return {name for each in self.values(*inputs) for name in dims.free_dimensions(each)}

    def run(self, frame: Frame, results: Sequence[TensorType], *values: Any) -> Sequence[Any]:
        for index, value in enumerate(map(int, values[0].ravel().tolist())):
            if self.signed:
                frame.sizes[f"{self.prefix}_{2 * index}"] = max(value, 0)
                frame.sizes[f"{self.prefix}_{2 * index + 1}"] = max(-value, 0)
            elif value < 0:
                raise InputError(f"expected a size of at least 0, got {value}")
            else:
                frame.sizes[f"{self.prefix}_{index}"] = value
        return values


@register
class Rank(HostOp):
    """The number of axes of an unranked tensor, as an s64"""

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        element_of(UNRANKED, *inputs)
        return [TensorType("s64", ())]

    def compute(self, *values: Array) -> Sequence[Array]:
        return [np.array(values[0].ndim, np.int64)]


@register
@dataclass(frozen=True)
class WithRank(SizingOp):
    """An unranked tensor as one of `rank` axes, whose sizes are new free dimensions"""

    rank: int

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        check.that(0 <= self.rank <= MAX_RANK, f"a tensor has at most {MAX_RANK} dimensions")
        return self.named([TensorType(element_of(UNRANKED, *inputs).dtype, (VARIES,) * self.rank)])

    def compute(self, *values: Array) -> Sequence[Array]:
        if values[0].ndim != self.rank:
            raise InputError(f"expected {self.rank} dimensions, got {list(values[0].shape)}")
        return values
