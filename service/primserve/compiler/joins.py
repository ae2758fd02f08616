"""Makes the parts of a concatenation inside its result, so that they need not be copied there.

This is for joins along the innermost axis, such as the channels of images. Each tensor is then a
matrix, and a part is some of the result's columns.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.lowering import Call
from primserve.graph.ops.layout import with_size
from primserve.graph.view import Buffer, Order, View, dense_strides
from primserve.native import DTYPES, operations


class _Columns(NamedTuple):
    """Columns `start` to `stop` of a buffer that holds `rows` rows of `width` values."""

    buffer: Buffer
    rows: Dim
    width: int
    start: int
    stop: int

    def can_move(self, dtype: str) -> bool:
        """Whether they are a whole buffer, which nothing outside the stream sees."""
        size = self.rows * self.width * DTYPES[dtype].itemsize
        is_whole = (self.start, self.stop, self.buffer.size) == (0, self.width, size)
        # A single column is contiguous down its rows, which a reader may rely on.
        return is_whole and self.width > 1 and self.buffer.kind == "arena"


def _columns(view: View, order: Order) -> _Columns | None:
    *outer, axis = order
    count, start = view.shape[axis], view.offset
    width = next((view.strides[each] for each in reversed(outer) if view.shape[each] != 1), count)
    if not (isinstance(count, int) and isinstance(start, int) and isinstance(width, int)):
        return None
    whole = replace(view, strides=dense_strides(with_size(view.shape, axis, width), order))
    if whole.sliced(axis, 0, count) != view or start + count > width:
        return None
    rows = dims.product(view.shape[each] for each in outer)
    return _Columns(view.buffer, rows, width, start, start + count)


def _moved(view: View, width: int, place: _Columns) -> View | None:
    """A view of a buffer with rows of `width` values, once that buffer lies at `place`."""
    row = view.offset // width
    reach = column = view.offset - row * width
    strides = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        skips_rows = stride // width * width == stride
        strides.append(stride // width * place.width if skips_rows else stride)
        reach += 0 if skips_rows else (size - 1) * stride
    if not isinstance(reach, int) or reach >= width:
        return None
    offset = row * place.width + place.start + column
    return replace(view, buffer=place.buffer, strides=tuple(strides), offset=offset)


class _Stream:
    def __init__(self, calls: list[Call]) -> None:
        self.calls = list(calls)
        self._users: defaultdict[Buffer, set[int]] = defaultdict(set)
        for index, call in enumerate(calls):
            for view in call.arguments.values():
                self._users[view.buffer].add(index)

    def move(self, source: _Columns, place: _Columns, dtype: str) -> bool:
        """Puts a buffer into another, if all its users can follow it there."""
        if not source.can_move(dtype) or source.buffer is place.buffer:
            return False
        changed = {}
        for index in self._users[source.buffer]:
            call = self.calls[index]
            arguments = dict(call.arguments)
            for name, view in call.arguments.items():
                if view.buffer is source.buffer:
                    # The int8 kernels copy a source that has gaps.
                    follows = call.allows_gaps and (dtype == "f32" or name == "dst" or _joins(call))
                    if not follows or (moved := _moved(view, source.width, place)) is None:
                        return False
                    arguments[name] = moved
            changed[index] = replace(call, arguments=arguments)
        for index, call in changed.items():
            self.calls[index] = call
        self._users[place.buffer] |= self._users.pop(source.buffer)
        return True

    def place_parts(self, index: int) -> None:
        whole, parts, axis = _operands(self.calls[index])
        order = [*(each for each in whole.order if each != axis), axis]
        counts = [part.shape[axis] for part in parts]
        if not (result := _columns(whole, order)) or any(map(dims.free_dimensions, counts)):
            return
        # Neighbours that are already side by side, such as the halves of a split, move together.
        runs: list[tuple[int, _Columns]] = []
        start = result.start
        for part, count in zip(parts, dims.static(counts), strict=True):
            if own := _columns(part, order):
                at, last = runs[-1] if runs else (0, None)
                follows = last and (own.buffer, own.width) == (last.buffer, last.width)
                if last and follows and own.start == last.stop == last.start + start - at:
                    runs[-1] = at, last._replace(stop=own.stop)
                else:
                    runs.append((start, own))
            start += count
        for at, run in runs:
            is_all = run.stop - run.start == result.stop - result.start
            if not self.move(run, result._replace(start=at), whole.dtype) and is_all:
                self.move(result, run, whole.dtype)


def _joins(call: Call) -> bool:
    return call.operation is operations.concat


def _operands(concat: Call) -> tuple[View, list[View], int]:
    axis = concat.parameters["axis"]
    assert isinstance(axis, int)
    parts = [view for name, view in concat.arguments.items() if name != "dst"]
    return concat.arguments["dst"], parts, axis


def _remaining_copies(concat: Call) -> list[Call]:
    whole, parts, axis = _operands(concat)
    order = [*(each for each in whole.order if each != axis), axis]
    copies = []
    start: Dim = 0
    for part in parts:
        place = whole.sliced(axis, start, part.shape[axis])
        start += part.shape[axis]
        # The parts' other sizes are equal, though their expressions may differ.
        here, there = (_columns(each, order) for each in (part, place))
        if not (here and there and here._replace(rows=there.rows) == there):
            copies.append(Call(concat.source, operations.reorder, {"src": part, "dst": place}, {}))
    return [concat] if len(copies) == len(parts) else copies


def concat_in_place(calls: list[Call]) -> list[Call]:
    stream = _Stream(calls)
    # The last join of a dense block has room for all the earlier ones.
    for index in reversed(range(len(calls))):
        if _joins(calls[index]):
            stream.place_parts(index)
    return [
        e for call in stream.calls for e in (_remaining_copies(call) if _joins(call) else [call])
    ]
