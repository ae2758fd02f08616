"""Packs a model's constants into one block."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from primserve import native
from primserve.graph import dims
from primserve.graph.view import Buffer
from primserve.ledger import Charge, ledger
from primserve.native import Array, Engine, MemoryDesc, operations

_CACHE_LINE = 64

# A smaller constant saves nothing by being shared, and may be a generator's state, which changes.
_SMALLEST_SHARED = 1024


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
        if sharers[buffer.desc] > 1 and values.nbytes >= _SMALLEST_SHARED:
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
