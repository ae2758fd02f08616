"""Small models for tests, and their oracles."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import primserve
from primserve.native import dtype_name

DIGITS = Path(__file__).parents[1] / "models" / "digits"


def primserve_command(*arguments, status=0):
    command = [Path(sys.executable).with_name("primserve"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(found, expected, tolerance=1e-5, least=0):
    """Floats may differ by `tolerance` of the largest expected value, or of `least`."""
    expected = np.asarray(expected)
    assert found.shape == expected.shape
    if found.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected)
        return
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=least)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * largest)


def op(name, inputs, output="y", **attrs):
    return {"op": name, "inputs": inputs.split(), "outputs": output.split(), "attrs": attrs}


def network(inputs, *ops, outputs=("y",), **constants):
    """`inputs` maps each name to a shape of f32, or to a type and a shape."""
    typed = {n: each if isinstance(each, tuple) else ("f32", each) for n, each in inputs.items()}
    return {
        "format": 1,
        "inputs": [
            {"name": n, "dtype": dtype, "shape": shape} for n, (dtype, shape) in typed.items()
        ],
        "constants": {
            name: {"dtype": dtype_name(array.dtype), "shape": array.shape, "data": array.tolist()}
            for name, array in constants.items()
        },
        "ops": list(ops),
        "outputs": list(outputs),
    }


def onednn_op(kind, inputs, outputs, **attrs):
    """Each tensor is an id, a type and a shape."""

    def records(tensors):
        return [dict(zip(("id", "dtype", "shape"), each, strict=True)) for each in tensors]

    values = {name: {"value": int(v) if isinstance(v, bool) else v} for name, v in attrs.items()}
    return {"kind": kind, "attrs": values, "inputs": records(inputs), "outputs": records(outputs)}


def onednn_graph(*ops):
    return {"version": "3.7.0", "graph": [{"id": index, **each} for index, each in enumerate(ops)]}


def load_network(folder, description, **options):
    (folder / "model.json").write_text(json.dumps(description))
    return primserve.load(folder, **options)


class OnnxBuilder:
    """`b.Add(x, 1.0)` adds a node and returns its output. Numbers become initializers."""

    def __init__(self, opset=17):
        self.opset, self.nodes, self.inputs, self.initializers = opset, [], [], []

    def input(self, name, *shape, dtype=np.float32):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def weight(self, *shape):
        scale = np.float32(shape[0] if len(shape) == 2 else np.prod(shape[1:])) ** -0.5
        return normal(*shape, seed=len(self.initializers)) * scale

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{operator}{len(self.nodes)}.{index}" for index in range(outputs)]
            self.nodes.append(
                helper.make_node(operator, [*map(self._name, inputs)], names, **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def save(self, folder, *outputs, **options):
        infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, infos, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(each, 1) for each in {n.domain for n in self.nodes} - {""}]
        onnx.save(
            helper.make_model(graph, opset_imports=opsets, ir_version=9),
            folder / "model.onnx",
            **options,
        )
        return folder / "model.onnx"


def unfused_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # its failures are raised too
    return onnxruntime.InferenceSession(path, options)


def assert_matches_onnxruntime(model, path, inputs, tolerance=2e-5):
    expected = unfused_onnxruntime(path).run(None, inputs)
    for found, wanted in zip(model.run(inputs).values(), expected, strict=True):
        assert found.dtype == wanted.dtype
        assert_close(found, wanted, tolerance)


def onnx_model(folder, compute, inputs, opset=17):
    """Saves `compute(builder, *input names)`, with every size but 1 free. Returns the path."""
    b = OnnxBuilder(opset)
    for name, array in inputs.items():
        shape = [1 if size == 1 else f"size{size}" for size in array.shape]
        b.input(name, *shape, dtype=array.dtype)
    results = compute(b, *inputs)
    return b.save(folder, *([results] if isinstance(results, str) else results))


def run_onnx(folder, compute, opset=17, **inputs):
    """Our first output for such a model."""
    return next(
        iter(primserve.load(onnx_model(folder, compute, inputs, opset)).run(inputs).values())
    )


def check_onnx(folder, compute, opset=17, tolerance=2e-5, **inputs):
    path = onnx_model(folder, compute, inputs, opset)
    assert_matches_onnxruntime(primserve.load(path), path, inputs, tolerance)
