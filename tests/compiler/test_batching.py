import numpy as np
import pytest

import primserve
from tests.architectures import TRANSFORMER_STYLES, convolutional, transformer
from tests.support import load_network, network, normal, op


def reshape(source, output, *shape):
    return op("StaticReshape", source, output, shape=shape, special_zero=False)


@pytest.mark.parametrize("style", TRANSFORMER_STYLES)
def test_real_architectures_keep_their_rows_apart(tmp_path, style):
    assert primserve.load(transformer(tmp_path, style, classify=True)).batching_obstacle is None
    assert primserve.load(convolutional(tmp_path)).batching_obstacle is None


def test_rows_may_be_flattened_into_the_batch(tmp_path):
    ops = reshape("x", "a", -1, 2), op("MatMul", "a w", "b"), reshape("b", "y", "n", 6)
    model = load_network(tmp_path, network({"x": ["n", 4]}, *ops, w=normal(2, 3)))
    assert model.batching_obstacle is None


@pytest.mark.parametrize(
    "ops",
    [
        [op("SoftMax", "x", axis=0)],
        [op("ReduceMax", "x", "top", axes=[0]), op("Divide", "x top")],
        [op("MatMul", "x x", transpose_b=True)],
        [op("StaticTranspose", "x", "t", order=[1, 0]), reshape("t", "y", "n", 4)],
        [reshape("x", "a", 4, "n"), op("StaticTranspose", "a", order=[1, 0])],
        [op("Concat", "x x", axis=0)],
        [op("Slice", "x", axis=0, start=1)],
        [op("Range", "", "y", stop="n")],
        [
            op("Extents", "", "n", values=["n"], shape=[1]),
            op("TypeCast", "n", "f", dtype="f32"),
            op("Divide", "x f"),
        ],
        [op("Range", "", "at", start="n - 1", stop=-1, step=-1), op("Gather", "x at")],
        [op("Gather", "x first", "row"), op("Add", "x row")],
    ],
)
def test_ops_that_may_mix_rows_are_obstacles(tmp_path, ops):
    model = load_network(tmp_path, network({"x": ["n", 4]}, *ops, first=np.array([0])))
    assert model.batching_obstacle
