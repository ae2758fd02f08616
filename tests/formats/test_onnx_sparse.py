"""Sparse initializers and constants."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import primserve
from tests.support import OnnxBuilder, assert_matches_onnxruntime, normal

VALUES = np.float32([5, -6, 7])


def sparse(values, indices, shape):
    tensors = numpy_helper.from_array(values, "w"), numpy_helper.from_array(np.asarray(indices))
    return helper.make_sparse_tensor(*tensors, shape)


def product_with(folder, weights, as_node=False):
    b = OnnxBuilder()
    w = b.Constant(sparse_value=weights) if as_node else "w"
    proto = onnx.load(path := b.save(folder, b.MatMul(b.input("x", 2, weights.dims[0]), w)))
    proto.graph.sparse_initializer.extend([] if as_node else [weights])
    onnx.save(proto, path)
    return path


@pytest.mark.parametrize("as_node", [False, True])
@pytest.mark.parametrize("shape", [(3, 4), (100, 50)])
@pytest.mark.parametrize("indices", [[1, 6, 11], [[0, 1], [1, 2], [2, 3]], np.zeros(0, int)])
def test_it_stands_for_its_dense_form(tmp_path, indices, shape, as_node):
    path = product_with(tmp_path, sparse(VALUES[: len(indices)], indices, shape), as_node)
    assert_matches_onnxruntime(primserve.load(path), path, {"x": normal(2, shape[0])})


@pytest.mark.parametrize(
    ("indices", "shape", "message"),
    [
        ([1, 6, 12], (3, 4), "outside shape"),
        ([1, 6, -1], (3, 4), "outside shape"),
        ([[0, 1], [1, 4], [2, 3]], (3, 4), "outside shape"),
        ([1, 6], (3, 4), "cannot place"),
        ([1.0, 6.0, 7.0], (3, 4), "cannot place"),
        ([1, 6, 7], (2**30, 2**30, 2**30), "too large"),
    ],
)
def test_a_fault_is_named(tmp_path, indices, shape, message):
    with pytest.raises(primserve.ModelError, match=message):
        primserve.load(product_with(tmp_path, sparse(VALUES, indices, shape)))


def test_a_small_file_cannot_take_all_memory(tmp_path):
    with pytest.raises(primserve.Error, match=r"memory|cannot allocate"):
        primserve.load(product_with(tmp_path, sparse(VALUES, [1, 6, 7], (2**24, 2**24))))
