"""Scales vectors to unit length, for a request that asks for more than the model's graph does."""

from functools import cache

import numpy as np

from primserve.graph.graph import Graph, model_input
from primserve.graph.ops.binary import Divide, Maximum
from primserve.graph.ops.reduction import ReduceL2
from primserve.graph.tensor import apply, constant
from primserve.native import Array
from primserve.runtime import Model

# A vector of zeros stays so, as in PyTorch.
_SMALLEST_NORM = 1e-12


@cache
def _model() -> Model:
    x = model_input("x", "f32", ["rows", "width"])
    norms = apply(ReduceL2((1,), keep_dims=True), x)
    norms = apply(Maximum(), norms, constant(np.array(_SMALLEST_NORM, np.float32)))
    return Model(Graph([x], {"y": apply(Divide(), x, norms)}), threads=1)


def normalize(vectors: Array) -> Array:
    return _model().run({"x": vectors})["y"]
