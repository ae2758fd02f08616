"""Whatever a file holds, loading and running it gives results or a `primserve.Error`."""

import contextlib
import copy
import json
import os

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import primserve
from primserve.formats.onnx.importer import CONVERTERS
from primserve.graph.op import REGISTRY
from primserve.native import DTYPES
from tests.formats.onnx_cases import CASES, with_constants
from tests.graph.oracles import ORACLES, Dice
from tests.support import network, onednn_graph, onednn_op, op

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 500)),
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

INTEGERS = st.sampled_from([*range(-3, 6), 2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63)])
NUMBERS = INTEGERS | st.sampled_from([0.5, 1e39, -1e-50, float("nan"), float("inf")])
WORDS = st.sampled_from(
    ["", "n", "n*n", "1//0", "x0", "NCX", "SAME_UPPER", "per_channel", "y0", *DTYPES, *REGISTRY]
)
STRAYS = (
    NUMBERS
    | WORDS
    | st.lists(INTEGERS, max_size=5)
    | st.sampled_from([None, True, {}, [[1]], 2**70, ["n"]])
)


def load_and_run(path):
    with contextlib.suppress(primserve.Error):
        model = primserve.load(path)
        # Allocating more would test the machine.
        if model.memory_needed(model.sample_shapes()) < 2**26 and all(
            np.prod(s, dtype=float) < 2**24 for s in model.sample_shapes().values()
        ):
            model.run(model.sample_inputs())


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def as_network(name, case):
    types = {
        f"x{i}": ("f32", ["n", *each.shape[1:]][: each.ndim]) for i, each in enumerate(case.inputs)
    }
    outputs = [f"y{index}" for index in range(len(case.outputs))]
    return network(
        types, op(name, " ".join(types), " ".join(outputs), **case.attrs), outputs=outputs
    )


def as_graph(name, case):
    records = [(i, "f32", list(each.shape)) for i, each in enumerate(case.inputs + case.outputs)]
    return onednn_graph(
        onednn_op(name, records[: len(case.inputs)], records[len(case.inputs) :], **case.attrs)
    )


@pytest.mark.parametrize("write", [as_network, as_graph])
@fuzz
@given(st.sampled_from(sorted(ORACLES)), st.integers(0, 9), st.data())
def test_json(tmp_path, write, name, seed, data):
    document = json.loads(json.dumps(write(name, ORACLES[name](Dice(seed, "f32")))))
    for _ in range(data.draw(st.integers(1, 2))):
        parent, key = data.draw(st.sampled_from(list(places(document))[::-1] or [({0: 0}, 0)]))
        if data.draw(st.integers(0, 5)):
            strays = INTEGERS | STRAYS if isinstance(parent[key], int) else STRAYS
            parent[key] = copy.deepcopy(data.draw(strays))
        else:
            del parent[key]
    (tmp_path / "model.json").write_text(json.dumps(document))
    load_and_run(tmp_path)


def damage(proto, data):
    graph = proto.graph
    node, part = (
        graph.node[0],
        data.draw(
            st.sampled_from(["attribute", "extent", "type", "value", "operator", "input", "opset"])
        ),
    )
    tensor = graph.input and data.draw(st.sampled_from(list(graph.input))).type.tensor_type
    if part == "attribute" and node.attribute:
        attribute = data.draw(st.sampled_from(list(node.attribute)))
        value = data.draw(NUMBERS | WORDS | st.lists(INTEGERS, min_size=1, max_size=6))
        attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, value))
    elif part == "extent" and tensor:
        extents = data.draw(st.lists(INTEGERS | st.just("n"), max_size=5))
        tensor.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, extents).tensor_type)
    elif part == "type" and tensor:
        tensor.elem_type = data.draw(st.integers(0, 17))
    elif part == "value" and graph.initializer:
        stored = data.draw(st.sampled_from(list(graph.initializer)))
        values = np.array(
            data.draw(st.lists(INTEGERS, max_size=6)),
            np.float32 if stored.data_type == 1 else np.int64,
        )
        stored.CopyFrom(onnx.numpy_helper.from_array(values, stored.name))
    elif part == "input" and node.input:
        node.input[data.draw(st.integers(0, len(node.input) - 1))] = data.draw(
            st.sampled_from(["", *node.input])
        )
    elif part == "opset":
        proto.opset_import[0].version = data.draw(st.integers(7, 13))
    else:
        node.op_type = data.draw(st.sampled_from(sorted(CONVERTERS)))


@fuzz
@given(st.integers(0, len(CASES) - 1), st.data())
def test_onnx(tmp_path, index, data):
    proto, _ = with_constants(CASES[index])
    for _ in range(data.draw(st.integers(1, 2))):
        damage(proto, data)
    onnx.save(proto, tmp_path / "model.onnx")
    load_and_run(tmp_path)
