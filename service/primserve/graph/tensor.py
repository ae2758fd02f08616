"""Tensors, each of which is also the node that computes it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from primserve.errors import ModelError, UnsupportedError
from primserve.graph import dims
from primserve.graph.checks import Checks, ShapeConstraint
from primserve.graph.dims import Dim, Expr, Shape
from primserve.graph.op import Op, TensorType, register
from primserve.ledger import ledger
from primserve.native import COMPUTED_FLOATS, DTYPES, MAX_RANK, Array, dtype_name

if TYPE_CHECKING:
    from primserve.graph.lowering import Lowering
    from primserve.graph.view import View

# Constants with more elements than this are weights: they stay in their file until they are packed.
SMALL = 4096

# A weight is recomputed from its file each time it is read, unless that takes more folds than this.
_MOST_DEFERRED_FOLDS = 32

# The library's sizes are C ints, and must still fit after padding to whole blocks.
_TOO_LONG = 2**31 - 64


@dataclass(eq=False, slots=True)
class Tensor:
    op: Op
    inputs: tuple[Tensor, ...]
    dtype: str
    shape: Shape
    name: str = ""
    constraints: Sequence[ShapeConstraint] = ()

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.op, Constant)

    @property
    def is_known(self) -> bool:
        """Whether `value` can be read: the tensor is a constant, or holds sizes."""
        return isinstance(self.op, Constant | Extents)

    @property
    def value(self) -> Array:
        if isinstance(self.op, Extents):
            return np.array(self.op.values, object).reshape(self.op.shape)
        if isinstance(self.op, Constant):
            return self.op.load()
        raise UnsupportedError(f"{self.name!r} must be a constant, or computed from shapes alone")

    @property
    def int_values(self) -> Shape:
        """The values of a list of integers that is known before a run."""
        if self.dtype not in ("s32", "s64"):
            raise ModelError(f"expected integers, but {self.name!r} is {self}")
        return tuple(self.value.ravel().tolist())

    @property
    def scalar(self) -> float | None:
        """The value of a constant with one element."""
        return float(self.value.item()) if self.is_constant and self.size == 1 else None


@dataclass(frozen=True, eq=False)
class Input(Op):
    """Stands for an input of the model. A run may leave it out if it has a `default`."""

    default: Array | None = None


@dataclass(frozen=True)
class Constant(Op):
    load: Callable[[], Array]
    folds: int = field(default=0, compare=False)

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.dense(result)


@register
@dataclass(frozen=True)
class Extents(Op):
    """An s64 tensor of `values`, which may depend on the free dimensions."""

    values: tuple[Dim, ...]
    shape: tuple[int, ...]

    arity = (0, 0)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check.equal("the number of values", len(self.values), math.prod(self.shape))
        return TensorType("s64", self.shape)

    def array(self) -> Array:
        """Only once the values are integers."""
        return _as_s64(np.array(self.values, object)).reshape(self.shape)

    def lower(self, to: Lowering, result: Tensor) -> View:
        return to.per_shape(result, self.values, lambda *values: _as_s64(np.array(values, object)))


def _as_s64(integers: Array) -> Array:
    """Python's integers have no limit, so wrap them as s64 arithmetic would have."""
    return np.asarray((integers + 2**63) % 2**64 - 2**63, np.int64)


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    """A value too large for a float type becomes infinity without a warning, as at run time."""
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def deferred_constant(
    dtype: str, shape: Shape, load: Callable[[], Array], folds: int = 0
) -> Tensor:
    numpy_type(dtype)
    if dims.estimate(dims.product(shape)) <= SMALL or folds > _MOST_DEFERRED_FOLDS:
        array = load()
        return Tensor(Constant(lambda: array), (), dtype, shape)
    return Tensor(Constant(load, folds), (), dtype, shape)


def constant(value: Any, dtype: str | None = None) -> Tensor:
    """Symbolic sizes among the values make it an `Extents`."""
    array = np.asarray(value)
    is_text = dtype == "string" or (
        array.dtype == object and any(type(e) is str for e in array.flat[:1])
    )
    if array.dtype == object and not is_text:
        if any(isinstance(item, Expr) for item in array.flat):
            values = tuple(item if isinstance(item, Expr) else int(item) for item in array.flat)
            return Tensor(Extents(values, array.shape), (), "s64", array.shape)
        array = _as_s64(array)
    if dtype:
        array = _converted(array, DTYPES[dtype])
    return deferred_constant(dtype_name(array.dtype), array.shape, lambda: array)


def _fold(op: Op, inputs: Sequence[Tensor], result: TensorType) -> Tensor | None:
    fold = op.fold
    if fold is None or not all(tensor.is_known for tensor in inputs):
        return None
    if any(isinstance(each, Expr) for each in (*vars(op).values(), *result.shape)):
        return None
    size = dims.product(result.shape)
    # Do not fold an op whose result is much larger than its inputs, such as a broadcast.
    if isinstance(size, Expr) or size > SMALL + sum(dims.estimate(t.size) for t in inputs):
        return None

    dtype = DTYPES[result.dtype]

    def compute(values: list[Array]) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(fold(*values))

    def load() -> Array:
        values = [tensor.value for tensor in inputs]
        return ledger.array(size * dtype.itemsize, lambda: _converted(compute(values), dtype))

    constants = [tensor.op for tensor in inputs if isinstance(tensor.op, Constant)]
    if len(constants) == len(inputs):
        folds = 1 + sum(each.folds for each in constants)
        return deferred_constant(*result, load, folds)
    if op.folds_symbolic and result.dtype in ("s64", "boolean") and size <= SMALL:
        with contextlib.suppress(TypeError):  # the answer depends on the sizes' values
            return constant(compute([tensor.value for tensor in inputs]), result.dtype)
    return None


def apply_all(op: Op, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The results of an op: checked, made canonical, and folded if they can be."""
    check = Checks()
    least, most = op.arity
    if not least <= len(inputs) <= most:
        expected = least if least == most else f"{least} to {most}"
        raise ModelError(f"expected {expected} inputs, got {len(inputs)}")
    results = op.expand(check, *inputs)
    if results is None:
        inferred = op.infer(check, *inputs)
        if not op.takes_strings and "string" in (inferred.dtype, *(x.dtype for x in inputs)):
            raise UnsupportedError(f"{op} does not work on strings")
        check_shape(check, inferred.shape)
        if results := _fold(op, inputs, inferred):
            # The inputs leave the graph, but their values held only under these constraints.
            results.constraints = tuple({r: None for each in inputs for r in each.constraints})
        results = results or Tensor(op, inputs, *inferred)
    if isinstance(results, Tensor):
        results = (results,)
    return tuple(with_constraints(check, each) for each in results)


def with_constraints(check: Checks, tensor: Tensor) -> Tensor:
    """Attaches the constraints that `check` deferred to a tensor, to be checked for each shape."""
    if check.deferred:
        tensor.constraints = (*tensor.constraints, *check.deferred)
    return tensor


def apply(op: Op, *inputs: Tensor) -> Tensor:
    return apply_all(op, *inputs)[0]


def numpy_type(dtype: str) -> np.dtype[Any]:
    """Returns the NumPy type for one of our type names, and refuses any other name."""
    if dtype not in DTYPES:
        raise UnsupportedError(f"type {dtype} is not supported; use one of {', '.join(DTYPES)}")
    return DTYPES[dtype]


def check_shape(check: Checks, shape: Shape) -> None:
    check.that(len(shape) <= MAX_RANK, f"a tensor has at most {MAX_RANK} dimensions")
    for size in shape:
        check.at_least("a size", size, 0)
        if isinstance(size, int) and size >= _TOO_LONG:
            raise ModelError(f"a size of {size} is too large")


def check_dtype(dtype: str, *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != dtype:
            name = tensor.name or "an input"
            raise UnsupportedError(f"expected type {dtype}, but {name!r} is {tensor}")


def check_float(first: Tensor, *others: Tensor) -> str:
    """Returns the type of the tensors, which must all be f32 or all be f64."""
    dtype = first.dtype if first.dtype in COMPUTED_FLOATS else "f32"
    check_dtype(dtype, first, *others)
    return dtype
