"""Memory planning: constants go in one block, and intermediate tensors in one arena."""

import hashlib
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from primserve import native
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.view import Buffer
from primserve.ledger import Charge, ledger
from primserve.native import Array, Engine, MemoryDesc, operations

_CACHE_LINE = 64

# Real models have a few gaps at a time. Looking no further keeps planning linear for any graph.
_GAPS_TRIED = 64


def _aligned(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


def store_constants(
    stages: Sequence[Sequence[Buffer]], engine: Engine
) -> tuple[Array, dict[Buffer, int], int]:
    """Reads and packs the constants of each stage. Those that stages have in common are kept once.

    Returns their block, where each begins in it, and the bytes that they take.
    """
    buffers = [buffer for stage in stages for buffer in stage]
    sharers = Counter(desc for stage in stages for desc in {buffer.desc for buffer in stage})
    stored: dict[Hashable, int] = {}
    starts, end = {}, 0
    for buffer in buffers:
        starts[buffer], end = end, end + _aligned(dims.evaluate(buffer.size, {}))
    for stage in stages:
        ledger.check(sum(dims.evaluate(buffer.size, {}) for buffer in stage), "the model")
    block, written = native.allocate(end), Charge()
    # Pages become resident only when written. Packing the largest weights first keeps the peak low,
    # because their unpacked copy exists while the block is still mostly untouched.
    for buffer in sorted(buffers, key=lambda each: -dims.evaluate(each.size, {})):
        assert buffer.make
        assert buffer.desc
        values = buffer.make()
        # A view that is not dense may have to be copied.
        values = ledger.array(values.nbytes, values.reshape, buffer.desc.shape)
        values = np.require(values, requirements="A")
        place = starts[buffer]
        if sharers[buffer.desc] > 1:
            starts[buffer] = stored.setdefault((buffer.desc, _digest(values)), place)
        if starts[buffer] == place:
            written.grow(_aligned(dims.evaluate(buffer.size, {})))
            reorder = operations.reorder(engine, src=MemoryDesc.of(values), dst=buffer.desc)
            reorder.execute(src=values, dst=block[place:])
        del values  # before the next is read
    size = written.size
    ledger.attach(written, block)
    return block, starts, size


def _digest(values: Array) -> Hashable:
    """Takes the values in the order of memory, so that a transposed matrix is not copied."""
    data = values.ravel("K").view(np.uint8)
    return values.dtype, values.strides, hashlib.sha256(data.data).digest()


def _take(gaps: list[tuple[int, float]], size: int) -> int:
    """`gaps` holds each free range's start and end, in order. The last has no end."""
    tried = enumerate(gaps[:_GAPS_TRIED])
    index = next((i for i, (start, end) in tried if end - start >= size), len(gaps) - 1)
    start, end = gaps[index]
    gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
    return start


def _give_back(gaps: list[tuple[int, float]], start: int, end: float) -> None:
    first = last = bisect_left(gaps, (start, end))
    if gaps[last][0] == end:
        end, last = gaps[last][1], last + 1
    if first and gaps[first - 1][1] == start:
        start, first = gaps[first - 1][0], first - 1
    gaps[first:last] = [(start, end)]


class ArenaPlanner:
    """Lets buffers share memory when their lifetimes do not overlap."""

    def __init__(self, used: Sequence[Sequence[Buffer]]) -> None:
        """`used` lists the buffers that each step touches."""
        last_step = {buffer: step for step, buffers in enumerate(used) for buffer in buffers}
        self.slots = {buffer: slot for slot, buffer in enumerate(last_step)}
        self._sizes = [buffer.size for buffer in self.slots]
        # The first event of a slot allocates its memory, and the second frees it.
        self._events: list[int] = []
        taken: set[Buffer] = set()
        for step, buffers in enumerate(used):
            distinct = dict.fromkeys(buffers)
            self._events += [self.slots[each] for each in distinct if each not in taken]
            self._events += [self.slots[each] for each in distinct if last_step[each] == step]
            taken.update(distinct)

    def plan(self, evaluate: Callable[[Dim], int]) -> tuple[list[int], int]:
        """Returns each slot's offset, and the arena's size.

        Each buffer takes the lowest gap that fits, so the same addresses are reused and stay
        cached.
        """
        aligned = {size: _aligned(evaluate(size)) for size in set(self._sizes)}
        offsets = [-1] * len(self._sizes)
        gaps: list[tuple[int, float]] = [(0, math.inf)]
        for slot in self._events:
            size = aligned[self._sizes[slot]]
            if not size:
                offsets[slot] = 0
            elif offsets[slot] < 0:
                offsets[slot] = _take(gaps, size)
            else:
                _give_back(gaps, offsets[slot], offsets[slot] + size)
        ends = (start + aligned[size] for start, size in zip(offsets, self._sizes, strict=True))
        return offsets, max(ends, default=0)
