import operator
import random

import pytest

from primserve import ModelError
from primserve.graph import dims

STEPS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.divide_toward_zero, lambda x, y: int(x / y)),
    (operator.floordiv, operator.floordiv),
]


def random_pair(chooser, sizes, depth):
    """A symbolic size, and its value by plain arithmetic."""
    if depth == 0:
        leaf = chooser.choice([*sizes, -3, 1, 2, 7])
        return (dims.symbol(leaf), sizes[leaf]) if isinstance(leaf, str) else (leaf, leaf)
    (a, x), (b, y) = (random_pair(chooser, sizes, chooser.randrange(depth)) for _ in range(2))
    symbolic, plain = chooser.choice(STEPS if y else STEPS[:-2])
    return symbolic(a, b), plain(x, y)


def test_algebra_and_its_text_agree_with_plain_arithmetic():
    chooser = random.Random(0)
    for _ in range(2000):
        sizes = {"n": chooser.randrange(20), "m": chooser.randrange(20)}
        dim, value = random_pair(chooser, sizes, 4)
        assert dims.evaluate(dim, sizes) == value, (dim, sizes)
        assert dims.evaluate(dims.parse(str(dim), sizes), sizes) == value, (dim, sizes)
        assert value >= 0 or not dims.is_nonnegative(dim), (dim, sizes)


def test_division_cancels_common_factors():
    n, frames = dims.symbol("n"), dims.symbol("samples") // 5 - 1
    assert (n * frames * 768) // (n * frames * 64) == 12


@pytest.mark.parametrize("text", ["n +", "n ** 2", "__import__('os')", "1 // 0", "1.5", "(" * 500])
def test_other_text_is_refused(text):
    with pytest.raises(ModelError, match="is not an expression"):
        dims.parse(text, ["n"])
