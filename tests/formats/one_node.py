"""Models of one node in any domain, held to ONNX Runtime before and after saving."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from tests.support import assert_close, unfused_onnxruntime


class Given(NamedTuple):
    """An input of the model. `names` has a letter for each leading axis: `_` keeps it fixed."""

    array: np.ndarray
    names: str = ""


def one_node(folder, operator, *inputs, outputs=1, domain="com.microsoft", opset=21, **attributes):
    """Returns the path and the feed. Arrays become initializers, and None omits an input.

    `outputs` is a count, or the indices of those that are wanted.
    """
    names = ["" if each is None else f"x{index}" for index, each in enumerate(inputs)]
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{index}" if index in wanted else "" for index in range(max(wanted) + 1)]
    infos, weights, feed = [], [], {}
    for name, each in zip(names, inputs, strict=True):
        if isinstance(each, Given):
            feed[name] = array = np.asarray(each.array)
            letters = each.names.ljust(array.ndim, "_")
            shape = [s if n == "_" else n for s, n in zip(array.shape, letters, strict=True)]
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            infos.append(helper.make_tensor_value_info(name, code, shape))
        elif each is not None:
            weights.append(numpy_helper.from_array(np.asarray(each), name))
    node = helper.make_node(operator, names, results, domain=domain, **attributes)
    declared = [helper.make_empty_tensor_value_info(name) for name in results if name]
    graph = helper.make_graph([node], "test", infos, declared, weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "node.onnx")
    return folder / "node.onnx", feed


def assert_gives(path, feed, expected, tolerance=2e-5):
    """Returns the model."""
    saved = write_network(formats.read(path), path.parent / "saved")
    for model in (primserve.load(saved), primserve.load(path)):
        for found, wanted in zip(model.run(feed).values(), expected, strict=True):
            assert found.dtype == wanted.dtype
            assert_close(found, wanted, tolerance)
    return model


def check_node(folder, operator, *inputs, tolerance=2e-5, **options):
    """Returns the model."""
    path, feed = one_node(folder, operator, *inputs, **options)
    return assert_gives(path, feed, unfused_onnxruntime(path).run(None, feed), tolerance)


def integers(dtype, *shape, low=None, high=None, seed=0):
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True)
