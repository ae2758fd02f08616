"""The keys and values that GroupQueryAttention carries from step to step.

Sequences differ in length, so every count here is a tensor with one value for each of them.
"""

from typing import NamedTuple

from primserve.formats.onnx import heads
from primserve.formats.onnx.maths import add, divide, less, maximum, multiply, subtract, where
from primserve.graph.dims import Dim
from primserve.graph.ops.batch_gather import BatchGather
from primserve.graph.ops.indexing import Pad, Slice
from primserve.graph.ops.layout import Broadcast, Concat, reshape
from primserve.graph.tensor import Tensor, apply, constant


class Update(NamedTuple):
    seen: Tensor  # what attention reads
    present: Tensor  # the next step's past


def _spliced(past: Tensor, new: Tensor, kept: Tensor, at: Tensor) -> Tensor:
    """The entries `at` of a sequence: `kept` entries of its past, then the new ones, then zeros."""
    batch, count, tokens, size = new.shape
    zeros = apply(Broadcast((batch, count, 1, size)), constant(0, "f32"))
    room = past.shape[2]
    later = where(less(at, add(kept, tokens)), add(subtract(at, kept), room), room + tokens)
    picks = reshape(where(less(at, kept), at, later), (batch, at.shape[3]))
    return apply(BatchGather(2), apply(Concat(2), past, new, zeros), picks)


def growing(past: Tensor | None, new: Tensor, before: Tensor, total: Dim, capacity: Dim) -> Update:
    """A cache that keeps every token. Attention reads `total` of its `capacity` entries."""
    if past:
        present = _spliced(past, new, before, heads.key_positions(capacity))
    else:
        present = apply(Pad(2, 0, capacity - new.shape[2]), new, constant(0, "f32"))
    return Update(apply(Slice(2, 0, total), present), present)


def evicted(tokens: Tensor, capacity: Dim, window: int) -> Tensor:
    """How many of its tokens a windowed cache has dropped. When full, it drops all that it may."""
    at_once, excess = capacity - window + 1, maximum(subtract(tokens, capacity), 0)
    return multiply(divide(add(excess, at_once - 1), at_once), at_once)


def windowed(past: Tensor, new: Tensor, kept: Tensor, dropped: Tensor) -> Update:
    """A cache of a fixed size, which holds `kept` entries, and drops some after this step."""
    capacity = past.shape[2]
    seen = _spliced(past, new, kept, heads.key_positions(capacity + new.shape[2]))
    return Update(seen, _spliced(past, new, kept, add(heads.key_positions(capacity), dropped)))
