"""The library evaluates a program's sizes exactly as Python's integers do."""

import operator
import random

import numpy as np
import pytest

import primserve
from primserve.compiler.sizes import SizeTable
from primserve.graph import dims
from primserve.graph.checks import ShapeConstraint
from primserve.native import PrimitiveError
from primserve.native.program import TOO_WIDE, NativeProgram
from primserve.native.recording import Recorder
from tests.support import load_network, network, normal, op

NAMES = ["a", "b"]
OPERATORS = [operator.add, operator.sub, operator.mul, dims.minimum, dims.maximum, dims.broadcast]
OPERATORS += [lambda a, b: a if b == 0 else a // b] * 2


def random_size(choose, depth=3):
    if not depth:
        return choose([*map(dims.symbol, NAMES * 3), 0, 1, -1, 2, 7, -32])
    return choose(OPERATORS)(random_size(choose, depth - 1), random_size(choose, depth - 1))


def evaluate(sizes, free, constraints=()):
    table = SizeTable(NAMES)
    indices, conditions = [*map(table.index, sizes)], [*map(table.condition, constraints)]
    program = NativeProgram(Recorder(table.index), [], [*table.rules], conditions, [], [])
    values = program.reshape(free).sizes
    return [values[index] for index in indices]


def test_random_sizes_and_constraints():
    choose = random.Random(0).choice
    for _ in range(300):
        sizes, free = (
            [random_size(choose, choose([1, 3])) for _ in range(3)],
            [choose(range(9)) for _ in NAMES],
        )
        named = dict(zip(NAMES, free, strict=True))
        value, *others = expected = [dims.evaluate(each, named) for each in sizes]
        assert evaluate(sizes, free) == expected
        for constraint, holds in [
            (ShapeConstraint("", sizes[0], tuple(sizes[1:])), value in others),
            (ShapeConstraint("", sizes[0], least=sizes[1]), value >= others[0]),
        ]:
            if holds:
                evaluate([], free, [constraint])
            else:
                with pytest.raises(PrimitiveError, match="constraints"):
                    evaluate([], free, [constraint])


def test_sizes_beyond_64_bits_never_wrap():
    a, b = map(dims.symbol, NAMES)
    sizes = [dims.minimum(a + 2**63 - 1, b), dims.maximum(a - 2**70, b), a * b // (b + 1), a * b]
    assert evaluate(sizes, [2**63, 2**40]) == [2**40, 2**40, 2**103 // (2**40 + 1), TOO_WIDE]
    with pytest.raises(PrimitiveError, match="too large"):
        evaluate([a * a * a], [2**43, 0])


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("n * 1000000000", "Broadcast 'y': a number is too large"),
        ("n*n*n*n*n*n*n", "with n = 1000, the tensors need too much memory"),
        ("*".join("n" * 14), "with n = 1000, the tensors need too much memory"),
    ],
)
def test_a_size_that_explodes_is_refused(tmp_path, size, message):
    ops = op("ReduceMax", "x", "top", axes=[0]), op("Broadcast", "top", shape=[size])
    model = load_network(tmp_path, network({"x": ["n"]}, *ops))
    with pytest.raises(primserve.InputError, match=message):
        model.run({"x": np.zeros(1000)})


def test_a_plan_borrows_only_the_primitives_whose_sizes_are_the_same(tmp_path):
    ops = op("Abs", "a", "x"), op("Square", "b", "y")
    model = load_network(tmp_path, network({"a": ["m"], "b": ["n"]}, *ops, outputs=["x", "y"]))
    choose = random.Random(0).choice
    for _ in range(300):  # more shapes than are kept
        a, b = normal(choose(range(12))), normal(choose(range(12)))
        x, y = model.run({"a": a, "b": b}).values()
        assert (x.tolist(), y.tolist()) == (abs(a).tolist(), (b * b).tolist())
