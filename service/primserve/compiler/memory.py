"""Where things go: constants in one block, and intermediate tensors in one arena."""

from bisect import insort
from collections.abc import Callable, Sequence

import numpy as np

from primserve import native
from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.view import Buffer
from primserve.native import Array, Engine, MemoryDesc, operations

_CACHE_LINE = 64


def _aligned(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


def store_constants(buffers: Sequence[Buffer], engine: Engine) -> tuple[Array, dict[Buffer, int]]:
    """Reads and packs the constants. Returns their block, and where each begins in it."""
    starts, end = {}, 0
    for buffer in buffers:
        starts[buffer], end = end, end + _aligned(dims.evaluate(buffer.size, {}))
    block = native.allocate(end)
    # Pages count only once written, so taking the largest first hides its unpacked copy.
    for buffer in sorted(buffers, key=lambda each: -dims.evaluate(each.size, {})):
        assert buffer.make
        assert buffer.desc
        values = np.require(buffer.make().reshape(buffer.desc.shape), requirements="A")
        reorder = operations.reorder(engine, src=MemoryDesc.of(values), dst=buffer.desc)
        reorder.execute(src=values, dst=block[starts[buffer] :])
    return block, starts


class ArenaPlanner:
    """Lets buffers share memory when their lifetimes do not overlap."""

    def __init__(self, used: Sequence[Sequence[Buffer]]) -> None:
        """`used` lists the buffers that each step touches."""
        last_step = {buffer: step for step, buffers in enumerate(used) for buffer in buffers}
        self.slots = {buffer: slot for slot, buffer in enumerate(last_step)}
        self._sizes = [buffer.size for buffer in self.slots]
        # A slot's first appearance takes its memory, and its second gives it back.
        self._events: list[int] = []
        taken: set[Buffer] = set()
        for step, buffers in enumerate(used):
            distinct = dict.fromkeys(buffers)
            self._events += [self.slots[each] for each in distinct if each not in taken]
            self._events += [self.slots[each] for each in distinct if last_step[each] == step]
            taken.update(distinct)

    def plan(self, evaluate: Callable[[Dim], int]) -> tuple[list[int], int]:
        """Returns each slot's offset, and the arena's size.

        The lowest gap that fits keeps the arena's busy end in the cache.
        """
        aligned = {size: _aligned(evaluate(size)) for size in set(self._sizes)}
        offsets = [-1] * len(self._sizes)
        live: list[tuple[int, int]] = []
        for slot in self._events:
            size = aligned[self._sizes[slot]]
            if offsets[slot] >= 0:
                live.remove((offsets[slot], offsets[slot] + size))
                continue
            start = 0
            for begin, end in live:
                if begin - start >= size:
                    break
                start = end
            insort(live, (start, start + size))
            offsets[slot] = start
        ends = (start + aligned[size] for start, size in zip(offsets, self._sizes, strict=True))
        return offsets, max(ends, default=0)
