"""Ops on sequences of tensors, and on optional values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from primserve.errors import InputError
from primserve.graph.checks import Checks
from primserve.graph.host_types import (
    ABSENT,
    OPTIONAL,
    SEQUENCE,
    UNRANKED,
    VARIES,
    element_of,
    holding,
    is_plain,
    join,
)
from primserve.graph.op import TensorType, register
from primserve.graph.ops.host import HostOp, SizingOp
from primserve.graph.ops.layout import with_size
from primserve.graph.tensor import Tensor
from primserve.ledger import SMALLEST_TRACKED, Charge, ledger
from primserve.native import MAX_RANK, Array

# What Python and NumPy need for an array, beside its values.
_ARRAY_BYTES = 160

# A sequence holds the detections in an image or the steps of a loop, which are far fewer.
_MOST_ITEMS = 2**20


class Items:
    """An immutable sequence of arrays. Longer ones share its list, so appending copies nothing."""

    __slots__ = ("_charge", "_length", "_shared")

    def __init__(self, arrays: Iterable[Array] = ()) -> None:
        self._shared: list[Array] = []
        self._length, self._charge = 0, Charge()
        for array in arrays:
            self._push(array)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Array]:
        return islice(self._shared, self._length)

    def __getitem__(self, index: int) -> Array:
        return self._shared[self.position(index)]

    def position(self, index: int, past_the_end: bool = False) -> int:
        """The index, counted from the front."""
        if not -self._length <= index < self._length + past_the_end:
            raise InputError(f"position {index} is outside a sequence of {self._length}")
        return index + self._length if index < 0 else index

    def appended(self, array: Array) -> "Items":
        if len(self._shared) != self._length:
            return Items([*self, array])
        longer = Items()
        longer._shared, longer._length, longer._charge = self._shared, self._length, self._charge
        longer._push(array)
        return longer

    def _push(self, array: Array) -> None:
        _check_length(self._length + 1)
        self._charge.grow(_ARRAY_BYTES + array.nbytes * (array.nbytes < SMALLEST_TRACKED))
        self._shared.append(array)
        self._length += 1


def _check_length(length: int) -> None:
    if length > _MOST_ITEMS:
        raise InputError(f"a sequence holds at most {_MOST_ITEMS} tensors")


def joined(items: Items, axis: int, new_axis: bool) -> Array:
    size, join_arrays = sum(each.nbytes for each in items), np.stack if new_axis else np.concatenate
    try:
        return ledger.array(size, join_arrays, list(items), axis)
    except ValueError as error:
        raise InputError(f"cannot join {len(items)} tensors: {error}") from None


def _check_tensors(check: Checks, *values: Tensor) -> None:
    for each in values:
        check.that(is_plain(each.dtype.removeprefix(UNRANKED)), f"expected a tensor, got {each}")


def _check_position(check: Checks, *given: Tensor) -> None:
    for each in given:
        is_integer = each.dtype in ("s32", "s64") and each.size == 1
        check.that(is_integer, f"expected one integer as the position, got {each}")


def _present(element: TensorType) -> TensorType:
    """No run gets an element that is absent, so any type will do for it."""
    return TensorType(element.dtype.replace(ABSENT, UNRANKED), element.shape)


@register
@dataclass(frozen=True)
class SequenceConstruct(HostOp):
    """A sequence of the inputs. Without any, `dtype` is that of the elements to come"""

    dtype: str = "f32"

    arity = (0, 4096)

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        _check_tensors(check, *inputs)
        absent = TensorType(ABSENT + (inputs[0].dtype if inputs else self.dtype), ())
        return [holding(SEQUENCE, reduce(join, inputs, absent))]

    def compute(self, *values: Array) -> Sequence[Items]:
        return [Items(values)]


@register
class SequenceInsert(HostOp):
    """Of (sequence, x, position): the sequence with x there, or by default at its end"""

    arity = (2, 3)

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        _check_tensors(check, inputs[1])
        _check_position(check, *inputs[2:])
        return [holding(SEQUENCE, join(element_of(SEQUENCE, inputs[0]), inputs[1]))]

    def compute(self, *values: Any) -> Sequence[Items]:
        items, x, *given = values
        at = items.position(given[0].item(), past_the_end=True) if given else len(items)
        if at == len(items):
            return [items.appended(x)]
        return [Items([*islice(items, at), x, *islice(items, at, None)])]


@register
class SequenceErase(HostOp):
    """Of (sequence, position): the sequence without that element"""

    arity = (2, 2)

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        _check_position(check, inputs[1])
        return [holding(SEQUENCE, element_of(SEQUENCE, inputs[0]))]

    def compute(self, *values: Any) -> Sequence[Items]:
        at = values[0].position(values[1].item())
        return [Items(each for index, each in enumerate(values[0]) if index != at)]


@register
class SequenceAt(SizingOp):
    """Of (sequence, position): that element. Sizes that vary are new free dimensions"""

    arity = (2, 2)

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        _check_position(check, inputs[1])
        return self.named([_present(element_of(SEQUENCE, inputs[0]))])

    def compute(self, *values: Any) -> Sequence[Array]:
        return [values[0][values[1].item()]]


@register
class SequenceLength(HostOp):
    """The number of elements, as an s64"""

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        element_of(SEQUENCE, *inputs)
        return [TensorType("s64", ())]

    def compute(self, *values: Items) -> Sequence[Array]:
        return [np.array(len(values[0]), np.int64)]


@register
@dataclass(frozen=True)
class SplitToSequence(HostOp):
    """Of (x, lengths): the parts of x along an axis. A scalar is the length of all but the last

    Without keep_dims each part has length 1, and loses the axis.
    """

    axis: int = 0
    keep_dims: bool = True

    arity = (2, 2)

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        x, lengths = inputs
        axis, is_list = check.axis(self.axis, x.rank), lengths.rank <= 1
        check.that(is_plain(x.dtype), f"expected a tensor, got {x}")
        check.that(is_list and lengths.dtype in ("s32", "s64"), f"expected lengths, got {lengths}")
        check.that(self.keep_dims or lengths.scalar == 1, "expected keep_dims, or parts of 1")
        length = 1 if lengths.scalar == 1 else VARIES
        shape = (*x.shape[:axis], *[length] * self.keep_dims, *x.shape[axis + 1 :])
        return [holding(SEQUENCE, TensorType(x.dtype, shape))]

    def compute(self, *values: Array) -> Sequence[Items]:
        x, lengths = values
        axis, size = self.axis % x.ndim, x.shape[self.axis]
        if lengths.min(initial=1) < 1 - lengths.ndim or (lengths.ndim and lengths.sum() != size):
            raise InputError(f"cannot split a size of {size} into lengths of {lengths}")
        _check_length(len(lengths) if lengths.ndim else size // lengths.item())
        starts = accumulate([0, *lengths]) if lengths.ndim else [*range(0, size, lengths), size]
        cuts = (slice(*bounds) if self.keep_dims else bounds[0] for bounds in pairwise(starts))
        parts = (x[(*[slice(None)] * axis, cut, ...)] for cut in cuts)
        return [Items(ledger.array(each.nbytes, each.copy) for each in parts)]


@register
@dataclass(frozen=True)
class ConcatFromSequence(SizingOp):
    """A sequence's elements joined along an axis, or stacked along a new one"""

    axis: int = 0
    new_axis: bool = False

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        element = _present(element_of(SEQUENCE, *inputs))
        if not is_plain(element.dtype):
            return [element]
        axis, shape = check.axis(self.axis, element.rank + self.new_axis), element.shape
        check.that(element.rank < MAX_RANK, f"a tensor has at most {MAX_RANK} dimensions")
        shape = (*shape[:axis], 1, *shape[axis:]) if self.new_axis else shape
        return self.named([TensorType(element.dtype, with_size(shape, axis, VARIES))])

    def compute(self, *values: Items) -> Sequence[Array]:
        return [joined(values[0], self.axis, self.new_axis)]


@register
@dataclass(frozen=True)
class Optional(HostOp):
    """Its input as an optional value. Without one, an empty optional of `dtype`"""

    dtype: str = "f32"

    arity = (0, 1)

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        element = inputs[0] if inputs else TensorType(ABSENT + self.dtype, ())
        return [holding(OPTIONAL, TensorType(element.dtype.removeprefix(OPTIONAL), element.shape))]

    def compute(self, *values: Any) -> Sequence[Any]:
        return values or [None]


@register
class OptionalHasElement(HostOp):
    """Whether an optional holds a value"""

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        element_of(OPTIONAL, *inputs)
        return [TensorType("boolean", ())]

    def compute(self, *values: Any) -> Sequence[Array]:
        return [np.array(values[0] is not None)]


@register
class OptionalGetElement(SizingOp):
    """The value that an optional holds"""

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        element = element_of(OPTIONAL, *inputs)
        return self.named([_present(element) if element.dtype.startswith(ABSENT) else element])

    def compute(self, *values: Any) -> Sequence[Any]:
        if values[0] is None:
            raise InputError("the optional value is empty")
        return values
