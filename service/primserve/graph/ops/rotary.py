"""Rotary position embedding."""

from primserve.graph.checks import Checks
from primserve.graph.ops.binary import Add, Multiply
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import Concat, reshape
from primserve.graph.tensor import Tensor, apply, constant


def rotated(check: Checks, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns pairs of x's last axis, each by an angle of the last axis of `cos` and `sin`.

    A pair is two neighbours if `interleaved`, and otherwise one value from each half of the rotated
    part. Values beyond that part stay as they are.
    """
    check.same_shape(sin, cos)
    pairs = cos.shape[-1]

    def joined(first: Tensor, second: Tensor) -> Tensor:
        if not interleaved:
            return apply(Concat(-1), first, second)
        both = apply(Concat(-1), *(reshape(each, (*each.shape, 1)) for each in (first, second)))
        return reshape(both, (*first.shape[:-1], 2 * pairs))

    part, rest = apply(Slice(-1, 0, 2 * pairs), x), apply(Slice(-1, 2 * pairs), x)
    check.stretches((*cos.shape[:-1], 2 * pairs), part.shape)
    halves = (Slice(-1, 0, pairs), Slice(-1, pairs))
    neighbours = (Slice(-1, 0, step=2), Slice(-1, 1, step=2))
    first, second = (apply(each, part) for each in (neighbours if interleaved else halves))
    # The two factors depend only on the positions, so all layers share them.
    signed_sin = joined(apply(Multiply(), sin, constant(-1, "f32")), sin)
    y = apply(
        Add(),
        apply(Multiply(), part, joined(cos, cos)),
        apply(Multiply(), joined(second, first), signed_sin),
    )
    y = reshape(y, part.shape)
    return y if rest.shape[-1] == 0 else apply(Concat(-1), y, rest)
