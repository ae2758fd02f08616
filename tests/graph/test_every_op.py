"""Each op against PyTorch: on inputs, on constants, with narrow floats, and after saving."""

import zlib

import ml_dtypes
import numpy as np
import pytest
import torch

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from primserve.graph.op import REGISTRY
from primserve.graph.ops.host import HostOp
from primserve.native import DTYPES, dtype_name
from tests.graph import oracles_packed  # noqa: F401
from tests.graph.oracles import ORACLES, Dice
from tests.support import assert_close, load_network, network, op

SEEDS = 16


def test_each_op_that_computes_has_an_oracle():
    """The host's ops are compared with ONNX Runtime, through the operators that make them."""
    computing = {name for name, each in REGISTRY.items() if not issubclass(each, HostOp)}
    assert ORACLES.keys() == computing - {"End", "Wildcard"}


def arrays(case, dtype):
    found = {}
    for index, tensor in enumerate(case.inputs):
        array = tensor.detach().numpy()
        is_data = case.first_fixed is None or index < case.first_fixed
        floats = DTYPES[dtype if is_data else "f32"]
        found[f"x{index}"] = array.astype(floats) if array.dtype.kind == "f" else array
    return found


def check(model, inputs, case, dtype):
    # A narrow result is rounded once, and so is an input y, which moves the gradient made from it.
    tolerance = 1e-5 if dtype == "f32" else 4 * float(ml_dtypes.finfo(DTYPES[dtype]).eps)
    results = model.run({info.name: inputs[info.name] for info in model.inputs})
    for index, (found, expected) in enumerate(zip(results.values(), case.outputs, strict=True)):
        if expected.dtype != torch.double:
            assert found.dtype == expected.detach().numpy().dtype
        elif index == 0:
            assert found.dtype == DTYPES[dtype]
        if expected.is_floating_point():
            found = found.astype(np.float32)
        assert_close(found, expected.detach().numpy(), tolerance, least=1)


@pytest.mark.parametrize("name", sorted(ORACLES))
def test_op(tmp_path, name):
    for seed in range(SEEDS):
        dtype = {0: "bf16", 1: "f16"}.get(seed % 8, "f32")
        case = ORACLES[name](Dice([zlib.crc32(name.encode()), seed], dtype))
        inputs, outputs = arrays(case, dtype), [f"y{index}" for index in range(len(case.outputs))]
        free = list(inputs)[: 1 if seed % 3 == 0 and case.first_fixed != 0 else case.first_fixed]
        free += [f"x{index}" for index in REGISTRY[name].written_inputs]
        types = {key: (dtype_name(inputs[key].dtype), list(inputs[key].shape)) for key in free}
        if seed % 2 and free and types["x0"][1]:
            types["x0"][1][0] = "n"
        constants = {key: array for key, array in inputs.items() if key not in free}
        statement = op(name, " ".join(inputs), " ".join(outputs), **case.attrs)
        description = network(types, statement, outputs=outputs, **constants)
        try:
            check(load_network(tmp_path, description), inputs, case, dtype)
            saved = write_network(formats.read(tmp_path), tmp_path / "saved")
            check(primserve.load(saved), inputs, case, dtype)
        except (AssertionError, primserve.Error) as error:
            error.add_note(
                f"seed {seed}: {statement} on {[(a.dtype, a.shape) for a in inputs.values()]}"
            )
            raise
