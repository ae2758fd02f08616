import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from primserve.native import DTYPES, SMALL_TYPES
from tests.support import DIGITS, load_network, network, normal, op

X = {"x": ["n", 4]}
RELU = network(X, op("ReLU", "x"))


def requiring(**condition):
    return RELU | {"requirements": [{"tensor": "y", "what": "the rows"} | condition]}


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (
            network(X, op("Convolusion", "x")),
            "unknown op 'Convolusion'; did you mean 'Convolution'",
        ),
        (
            network(X, op("Add", "x b", "a"), op("ReLU", "a", "b"), outputs=["b"]),
            r"cycle: .*Add 'a'",
        ),
        (
            network(X, op("MatMul", "x weigth"), weight=normal(4, 2)),
            "'weigth' is not .* did you mean 'weight'",
        ),
        (
            network(X, op("MatMul", "x w"), w=normal(5, 2)),
            r"MatMul 'y'.*inner size.*expected 5, got 4",
        ),
        (
            network(X, op("Add", "x w"), w=normal(3)),
            r"Add 'y'.*broadcasting \[3\] to|broadcasting \[n, 4\]",
        ),
        (network(X, op("Add", "x w"), w=np.arange(4)), r"expected type f32, but 'w' is s64\[4\]"),
        (network(X, op("Add", "x")), "expected 2 inputs, got 1"),
        (network(X, op("ReLU", "x", "y z")), "expected 1 outputs, got 2"),
        (network(X, op("ReLU", "x"), op("Abs", "x")), "'y' is defined twice"),
        (network(X, op("ReLU", "x"), x=normal(1)), "'x' is defined twice"),
        (network(X, op("SoftMax", "x", axes=1)), "unknown attribute 'axes'; did you mean 'axis'"),
        (network(X, op("SoftMax", "x", axis=2)), "axis 2 is outside a tensor of rank 2"),
        (network(X, op("SoftMax", "x", axis=0.5)), r"attrs.axis: .*integer.*0\.5"),
        (network(X, op("SoftMax", "x", axis=True)), r"attrs.axis: .*True"),
        (network(X, op("Elu", "x")), "missing attribute 'alpha'"),
        (network(X, op("Broadcast", "x", shape=["m", 4])), "no input has a free dimension 'm'"),
        (
            network({"x": [1, 3, 2]}, op("MaxPool", "x", kernel=[2], strides=[0])),
            "strides: expected at least 1",
        ),
        (network({"x": [1, 3, 2]}, op("MaxPool", "x", kernel=[4])), "expected at least 4, got 3"),
        (network({"x": [-1, 4]}), r"inputs\[0\].shape\[0\]: .*name of a free dimension"),
        (network({"x": ("f80", [4])}), r"inputs\[0\].dtype: expected one of f32"),
        (network(X, outputs=[]), "no outputs"),
        (requiring(value="m"), r"requirements\[0\]: no input has a free dimension 'm'"),
        (requiring(value="n", allow=[1]), "unknown key; did you mean 'allowed'"),
        (requiring(value="n", allowed=[1], least=1), "allowed or least, not both"),
        ({**RELU, "format": 2}, "format: .*1"),
        ({**RELU, "weight": "w.safetensors"}, "weight: unknown key; did you mean 'weights'"),
        ({**RELU, "weights": "w.safetensors"}, "'w.safetensors' is missing"),
        ({**RELU, "weights": "../w.safetensors"}, "outside the model's folder"),
        (
            {**RELU, "constants": {"c": {"dtype": "s32", "shape": [1], "data": [0.5]}}},
            "'c': expected s32 values, got 0.5",
        ),
        (
            {**RELU, "constants": {"c": {"dtype": "f32", "shape": [3], "data": [1]}}},
            r"'c': expected data for shape \[3\]",
        ),
    ],
)
def test_a_fault_is_named(tmp_path, description, message):
    with pytest.raises(primserve.ModelError, match=message):
        load_network(tmp_path, description)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1,\n}', "line 2.*no comma after the last item"),
        ('{\n// why\n"format": 1}', "line 2.*no comments"),
        ('{"format": 1, "format": 1}', "'format' appears twice"),
        ('{"format": 1, "inp', "cut off"),
        ("", "cut off"),
        ("```json\n{}\n```", "Markdown fence"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_invalid_json_is_explained(tmp_path, text, message):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(primserve.ModelError, match=message):
        primserve.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it(tmp_path, encoding):
    ops = op("relu", "größe", "y"), op("SOFTMAX", "x", "größe", axis=1.0)
    description = network({"x": ("Float32", ["n", 2.0])}, *ops)
    text = json.dumps(description, indent=1, ensure_ascii=False)
    (tmp_path / "model.json").write_text(text, encoding, newline="\r\n")
    assert primserve.load(tmp_path).run({"x": [[3, 3]]})["y"].tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(
    ("condition", "message"),
    [({"least": 6}, "at least 6, got 4"), ({"allowed": [2, "n + 3"]}, "2 or 5, got 4")],
)
def test_a_requirement_refuses_just_the_shapes_that_break_it(tmp_path, condition, message):
    model = load_network(tmp_path, requiring(value="2*n", **condition))
    assert model.run({"x": np.ones((3, 4))})["y"].all()
    with pytest.raises(primserve.InputError, match=f"n = 2, 'y' .* the rows: expected {message}"):
        model.run({"x": np.ones((2, 4))})


@pytest.mark.parametrize("name", ["batch size", "in", "it's", "a - b", "ﬁrst"])
def test_a_free_dimension_of_any_name_survives_saving(tmp_path, name):
    ops = (
        op("StaticReshape", "x", "flat", shape=[-1], special_zero=False),
        op("Slice", "flat", axis=0, start=0, stop=f"min({name!r}, 9) // 2"),
    )
    load_network(tmp_path, network({"x": [name, 4]}, *ops))
    saved = primserve.load(write_network(formats.read(tmp_path), tmp_path / "saved"))
    x = normal(7, 4)
    np.testing.assert_array_equal(saved.run({"x": x})["y"], x.ravel()[:3])


@pytest.mark.parametrize("dtype", [each for each in DTYPES if each not in (*SMALL_TYPES, "string")])
def test_weights_of_each_type(tmp_path, dtype):
    w = np.arange(6).reshape(2, 3).astype(DTYPES[dtype])
    stored = safetensors.numpy.save({"unused": np.zeros(3), "y": w}, {"format": "pt"})
    (tmp_path / "w").write_bytes(stored)
    y = load_network(tmp_path, network({}) | {"weights": "w"}).run({})["y"]
    assert (y.dtype, y.tolist()) == (w.dtype, w.tolist())


def weights_file(**changes):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes
    header = json.dumps({"y": entry}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(8)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (b"", "w is cut off"),
        (b"version https://git-lfs", "is not a safetensors file"),
        (bytes([2, 0, 0, 0, 0, 0, 0, 0]) + b"[]", "is not a safetensors file"),
        (weights_file(shape=[3]), r"'y': expected 12 bytes for shape \[3\], got 8"),
        (weights_file(shape=[-1, -2]), "'y': a size: expected at least 0"),
        (weights_file(data_offsets=[-4, 4]), r"y.data_offsets\[0\]"),
        (weights_file(dtype="C64"), "'y': type C64 is not supported"),
    ],
    ids=range(7),
)
def test_a_fault_in_the_weights_is_named(tmp_path, stored, message):
    (tmp_path / "w").write_bytes(stored)
    with pytest.raises(primserve.ModelError, match=message):
        load_network(tmp_path, network({}) | {"weights": "w"})


def test_cut_off_weights(tmp_path):
    folder = shutil.copytree(DIGITS, tmp_path / "digits")
    weights = folder / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(primserve.ModelError, match=r"weights\.safetensors is cut off"):
        primserve.load(folder)


def test_a_long_chain_needs_no_recursion(tmp_path):
    ops = [op("Add", f"t{i} one", f"t{i + 1}") for i in reversed(range(3000))]
    description = network({"t0": ["n"]}, *ops, outputs=["t3000"], one=np.float32([1]))
    assert load_network(tmp_path, description).run({"t0": [5]})["t3000"].tolist() == [3005]


def test_damaged_networks_give_only_our_errors(tmp_path):
    shutil.copy(DIGITS / "weights.safetensors", tmp_path)
    strays = [
        None,
        True,
        -1,
        0,
        2**40,
        2**70,
        0.5,
        "",
        "batch",
        "image",
        [],
        [0],
        [-1, 3],
        [[1]],
        {},
    ]
    random, refused = np.random.default_rng(0), 0
    for _ in range(400):
        description = parent = json.loads((DIGITS / "model.json").read_text())
        while True:
            keys = list(parent) if isinstance(parent, dict) else range(len(parent))
            key = (
                "ops"
                if parent is description and random.random() < 0.7
                else keys[random.integers(len(keys))]
            )
            if not isinstance(parent[key], dict | list) or random.random() < 0.1:
                break
            parent = parent[key]
        parent[key] = strays[random.integers(len(strays))]
        try:
            load_network(tmp_path, description).run({"image": np.ones((1, 1, 8, 8))})
        except primserve.Error:
            refused += 1
    assert refused > 300


def test_weights_that_are_cut_off_while_the_model_loads(tmp_path):
    folder = shutil.copytree(DIGITS, tmp_path / "digits")
    graph = formats.read(folder)
    (folder / "weights.safetensors").write_bytes(b"")
    with pytest.raises(primserve.ModelError, match="cut off while"):
        primserve.Model(graph)
