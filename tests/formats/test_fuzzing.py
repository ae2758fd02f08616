"""Whatever a file holds, loading and running it gives results or a `primserve.Error`."""

import contextlib
import copy
import json
import os

import numpy as np
import onnx
import onnx.parser
import pytest
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st

import primserve
from primserve import formats
from primserve.formats.gguf.header import read_header
from primserve.formats.onnx.node import CONVERTERS
from primserve.formats.saving import write_network
from primserve.graph.op import REGISTRY
from primserve.native import DTYPES
from tests.decoders import logits_of, write_decoder, write_gguf
from tests.formats.onnx_cases import ALL_CASES, CASES, REWRITES, with_constants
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
ODD_VALUES = (
    NUMBERS
    | WORDS
    | st.lists(INTEGERS, max_size=5)
    | st.sampled_from([None, True, {}, [[1]], 2**70, ["n"]])
)


def load_and_run(path):
    with contextlib.suppress(primserve.Error):
        model = primserve.load(path)
        # Skip runs that would only test how much memory the machine has.
        if model.memory_needed(model.sample_shapes()) < 2**26 and all(
            np.prod(s, dtype=float) < 2**24 for s in model.sample_shapes().values()
        ):
            inputs = model.sample_inputs()
            lists = {info.name for info in model.inputs if "sequence:" in info.dtype}
            model.run({name: [x, x] if name in lists else x for name, x in inputs.items()})


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def damage_document(document, data, odd):
    for _ in range(data.draw(st.integers(1, 2))):
        parent, key = data.draw(st.sampled_from(list(places(document))[::-1] or [({0: 0}, 0)]))
        if data.draw(st.integers(0, 5)):
            values = INTEGERS | odd if isinstance(parent[key], int) else odd
            parent[key] = copy.deepcopy(data.draw(values))
        else:
            del parent[key]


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
    damage_document(document, data, ODD_VALUES)
    (tmp_path / "model.json").write_text(json.dumps(document))
    load_and_run(tmp_path)


def odd_tensor(data, name):
    dtype = data.draw(st.sampled_from([np.float32, np.int64, np.int64, np.uint8, np.bool_]))
    numbers = NUMBERS if dtype is np.float32 else INTEGERS
    shape = data.draw(
        st.lists(st.integers(0, 4), max_size=1) | st.lists(st.integers(0, 2), max_size=4)
    )
    count = int(np.prod(shape))
    values = data.draw(st.lists(numbers, min_size=count, max_size=count))
    with np.errstate(over="ignore"):
        return onnx.numpy_helper.from_array(np.array(values).astype(dtype).reshape(shape), name)


def damage_attribute(proto, node, data):
    """Changes, adds or removes an attribute."""
    known = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else ()
    name = data.draw(st.sampled_from(sorted({"axes", *known, *(a.name for a in node.attribute)})))
    kept = [each for each in node.attribute if each.name != name]
    value = data.draw(NUMBERS | WORDS | st.lists(INTEGERS, min_size=1, max_size=6) | st.none())
    del node.attribute[:]
    node.attribute.extend(
        kept + ([] if value is None else [onnx.helper.make_attribute(name, value)])
    )


def damage_type(proto, node, data):
    if not proto.graph.input:
        return
    tensor = data.draw(st.sampled_from(list(proto.graph.input))).type.tensor_type
    if data.draw(st.booleans()):
        tensor.elem_type = data.draw(st.integers(0, 28))
    elif tensor.shape.dim and data.draw(st.booleans()):
        data.draw(st.sampled_from(list(tensor.shape.dim))).dim_value = data.draw(INTEGERS)
    else:
        sizes = data.draw(st.lists(INTEGERS | st.just("n"), max_size=5))
        tensor.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, sizes).tensor_type)


def damage_value(proto, node, data):
    """Replaces an input of the node by a random constant, or appends one."""
    name, at = f"odd{len(proto.graph.initializer)}", data.draw(st.integers(0, len(node.input)))
    proto.graph.initializer.append(odd_tensor(data, name))
    node.input[:] = [*node.input[:at], name, *node.input[at + 1 :]]


def damage_storage(proto, node, data):
    if not proto.graph.initializer:
        return
    stored = data.draw(st.sampled_from(list(proto.graph.initializer)))
    stored.data_type = data.draw(st.sampled_from([stored.data_type, *range(29)]))
    if data.draw(st.booleans()):
        stored.ClearField("raw_data")
        stored.int32_data.extend(data.draw(st.lists(st.integers(-999, 999), max_size=3)))
    if data.draw(st.booleans()):
        stored.data_location = onnx.TensorProto.EXTERNAL
        for key in ("location", "offset", "length"):
            value = data.draw(st.sampled_from(["model.onnx", "", "4", "-1", "x"]))
            stored.external_data.add(key=key, value=value)


def damage_wiring(proto, node, data):
    names = data.draw(st.sampled_from([node.input, node.input, node.output]))
    at = data.draw(st.integers(0, len(names)))
    inserted = data.draw(st.lists(st.sampled_from(["", "other", *node.input]), max_size=1))
    names[:] = [*names[:at], *inserted, *names[at + 1 :]]


def damage_operator(proto, node, data):
    domain, _, node.op_type = data.draw(st.sampled_from(sorted(CONVERTERS))).rpartition(".")
    node.domain = domain
    del node.attribute[:]


def damage_opset(proto, node, data):
    proto.opset_import[0].version = data.draw(st.integers(1, 30))


DAMAGES = [damage_attribute, damage_type, damage_value, damage_storage]
DAMAGES += [damage_wiring, damage_operator, damage_opset]


@fuzz
@given(st.integers(0, len(CASES) - 1), st.data())
def test_onnx(tmp_path, index, data):
    proto, inputs = with_constants(CASES[index])
    data.draw(st.sampled_from(REWRITES))(proto.graph, inputs)
    for _ in range(data.draw(st.integers(1, 2))):
        data.draw(st.sampled_from(DAMAGES))(proto, proto.graph.node[0], data)
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    load_and_run(tmp_path)


def with_subgraphs():
    """Small models of each kind of control flow, and of a function."""
    kinds = {"If", "Loop", "Scan", "SequenceMap", "SequenceInsert", "SplitToSequence"}
    found = [each.model for each in ALL_CASES if kinds & {n.op_type for n in each.model.graph.node}]
    call = """<ir_version: 9, opset_import: ["": 18, "local": 1]>
    g (float[N] x) => (float[N] y) { y = local.F<a=0.5>(x) }
    <domain: "local", opset_import: ["": 18]>
    F <a> (x) => (y) { h = Elu<alpha: float = @a>(x) y = Add(h, x) }"""
    return [each for each in found if each.ByteSize() < 3000] + [onnx.parser.parse_model(call)]


NESTED = with_subgraphs()


def damage_ports(graph, node, data):
    ports = data.draw(st.sampled_from([graph.input, graph.output]))
    if ports and data.draw(st.booleans()):
        del ports[data.draw(st.integers(0, len(ports) - 1))]
    else:
        ports.add(name=data.draw(st.sampled_from(["", "other", *node.input, *node.output])))


def graphs_within(graph):
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from graphs_within(attribute.g)


@pytest.fixture
def _short_loops(monkeypatch):
    monkeypatch.setattr("primserve.runtime.executor.MOST_ITERATIONS", 20)


@fuzz
@pytest.mark.usefixtures("_short_loops")
@given(st.sampled_from(range(len(NESTED))), st.data())
def test_onnx_subgraphs(tmp_path, index, data):
    proto = copy.deepcopy(NESTED[index])
    for _ in range(data.draw(st.integers(1, 2))):
        graph = data.draw(st.sampled_from([*graphs_within(proto.graph), *proto.functions]))
        node = data.draw(st.sampled_from(list(graph.node) or [onnx.NodeProto()]))
        if isinstance(graph, onnx.GraphProto) and not data.draw(st.integers(0, 4)):
            damage_ports(graph, node, data)
        else:
            data.draw(st.sampled_from(DAMAGES))(proto, node, data)
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    load_and_run(tmp_path)


@fuzz
@pytest.mark.usefixtures("_short_loops")
@given(st.sampled_from(range(len(NESTED))), st.data())
def test_json_bodies(tmp_path, index, data):
    if not (folder := tmp_path / str(index)).exists():
        onnx.save(NESTED[index], tmp_path / "model.onnx")
        try:
            write_network(formats.read(tmp_path / "model.onnx"), folder)
        except primserve.UnsupportedError:
            reject()
    document = json.loads((folder / "model.json").read_text())
    parents = list(places(document))
    words = sorted({parent[key] for parent, key in parents if isinstance(parent[key], str)})
    damage_document(document, data, ODD_VALUES | st.sampled_from(words))
    (folder / "damaged.json").write_text(json.dumps(document))
    load_and_run(folder / "damaged.json")


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    folder = write_decoder(tmp_path_factory.mktemp("gguf"), num_hidden_layers=1)
    path = write_gguf(folder / "whole.gguf", folder, "Q4_0")
    header = read_header(path)
    content = path.read_bytes()
    # The numbers follow the names, and are few among the vocabulary's bytes.
    ends = [
        content.index(name.encode()) + len(name) for name in (*header.metadata, *header.tensors)
    ]
    return path, content, header.data_start, ends


@fuzz
@given(data=st.data())
def test_gguf_with_a_damaged_header(gguf_file, data):
    path, content, header_size, ends = gguf_file
    damaged = bytearray(content)
    near_names = st.tuples(st.sampled_from(ends), st.integers(-3, 8).map(lambda i: i * 4)).map(sum)
    for _ in range(data.draw(st.integers(1, 2))):
        at = data.draw(near_names | st.integers(0, header_size))
        number = (data.draw(INTEGERS | st.integers(0, 64)) % 2**64).to_bytes(8, "little")
        length = data.draw(st.sampled_from([1, 4, 4, 8]))
        damaged[at : at + length] = number[:length]
    (path := path.with_name("damaged.gguf")).write_bytes(damaged)
    with contextlib.suppress(primserve.Error):
        logits_of(primserve.load(path), [1, 0, 1])
    path.unlink()
