"""Random models that compute with their own shapes agree with ONNX Runtime, or refuse the run."""

import itertools
import random
from collections import Counter

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from tests.support import OnnxBuilder, normal, unfused_onnxruntime

MODELS = 300
# Empty and very short axes are where a shape that was worked out at load goes wrong.
SIZES = 0, 1, 2, 5


class RandomModel:
    """Every tensor has two axes."""

    def __init__(self, seed):
        self.random, self.b = random.Random(seed), OnnxBuilder()
        self.tensors = [self.b.input("x", "n", "m"), self.b.input("y", "m", 3)]
        for _ in range(self.random.randint(1, 2)):
            self.tensors.append(self.step())
        self.output = self.pick(self.b.Identity, self.b.Shape)(self.tensors[-1])

    def pick(self, *choices):
        return self.random.choice(choices)

    def size(self, depth=2):
        b, chance = self.b, self.random.random()
        if chance < 0.3:
            return b.Identity([self.random.randint(-3, 4)])
        if chance < 0.7 or not depth:
            return b.Gather(b.Shape(self.pick(*self.tensors)), [self.pick(0, 1)])
        if chance < 0.8:
            return self.pick(b.Div, b.Mod, b.Mul)(self.size(depth - 1), [self.pick(2, 3, -1)])
        return self.pick(b.Add, b.Sub, b.Min, b.Max)(self.size(depth - 1), self.size(depth - 1))

    def shape(self, *given):
        sizes = [*given, *(self.size() for _ in range(2 - len(given)))]
        return self.b.Concat(*self.random.sample(sizes, 2), axis=0)

    def step(self):
        b, x, axis = self.b, self.tensors[-1], self.pick(0, 1)
        return self.pick(
            lambda: b.Slice(x, self.size(), self.size(), [axis], [self.pick(1, 2)]),
            lambda: b.Slice(x, self.size(), self.size(), [axis], [self.pick(-1, -2)]),
            lambda: b.Reshape(x, self.shape()),
            lambda: b.Reshape(x, self.shape([-1])),
            lambda: b.Pad(x, b.Concat(self.shape([0]), self.shape([1]), axis=0)),
            lambda: self.pick(b.Expand, b.Tile)(x, self.shape()),
            lambda: b.Add(x, self.pick(*self.tensors)),
        )()


def test_a_computed_shape_is_right_or_refused_and_stays_so_when_saved(tmp_path):
    outcomes = Counter()
    for seed in range(MODELS):
        made = RandomModel(seed)
        path = made.b.save(tmp_path, made.output)
        try:
            oracle, model = unfused_onnxruntime(path), primserve.load(path)
        except (Fail, primserve.ModelError):
            continue
        saved = primserve.load(write_network(formats.read(path), tmp_path / "saved"))
        for (n, m), each in itertools.product(itertools.product(SIZES, SIZES), (model, saved)):
            inputs = {"x": normal(n, m), "y": normal(m, 3, seed=1)}
            try:
                (expected,), (found,) = oracle.run(None, inputs), each.run(inputs).values()
            except (Fail, InvalidArgument, primserve.InputError) as error:
                outcomes["refused" if isinstance(error, primserve.Error) else "invalid"] += 1
                continue
            np.testing.assert_array_equal(found, expected, f"{seed=} {n=} {m=}", strict=True)
            outcomes["right"] += 1
    assert outcomes["right"] > 10 * outcomes["refused"] > 0, outcomes
