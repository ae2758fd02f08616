"""oneDNN Graph JSON, and the ops that mark a graph."""

import json

import ml_dtypes
import numpy as np
import pytest

import primserve
from tests.support import assert_close, load_network, network, normal, onednn_graph, onednn_op, op

UNKNOWN = -(2**63)


def load(folder, *ops, **more):
    (folder / "graph-1.json").write_text(json.dumps(onednn_graph(*ops) | more))
    return primserve.load(folder)


def test_tensors_are_named_by_id_whatever_the_order_ports_and_strides(tmp_path):
    x, y = (4, "f32", [2, 3]), (9, "f32", [UNKNOWN])
    ops = onednn_op("Elu", [y], [(12, "f32", [2, 3])], alpha=2), onednn_op("Add", [x, x], [y])
    ops[1]["inputs"][0]["stride"] = [1, 2]
    model = load(tmp_path, *ops, input_ports=[7, 7], output_ports=[9])
    twice = 2 * normal(2, 3)
    assert [each.name for each in model.inputs + model.outputs] == ["4", "12"]
    assert_close(model.run({"4": twice / 2})["12"], np.where(twice > 0, twice, 2 * np.expm1(twice)))


def test_each_result_is_rounded_to_its_declared_type(tmp_path):
    a, narrow, wide = (0, "bf16", [1, 2]), (1, "bf16", [1, 1]), (2, "f32", [1, 1])
    ops = [onednn_op("MatMul", [a, a], [each], transpose_b=True) for each in (narrow, wide)]
    model = load(tmp_path, *ops, onednn_op("TypeCast", [narrow], [(3, "f32", [1, 1])]))
    results = model.run({"0": np.array([[16, 0.5]], ml_dtypes.bfloat16)})
    assert {name: each.item() for name, each in results.items()} == {"2": 256.25, "3": 256}


def test_the_names_of_the_previews_and_an_unknown_size(tmp_path):
    x, dy = (0, "f32", [-1, 3, 1]), (1, "f32", [-1, 2, 1])
    spec = onednn_op(
        "ConvolutionBackpropFilters", [x, dy], [(2, "f32", [1, 1, 2])], filter_format="OIX"
    )
    results = load(tmp_path, spec).run({"0": [[[1], [2], [3]]], "1": [[[10], [1]]]})
    assert results["2"].tolist() == [[[12, 23]]]


def test_a_negative_pad_crops(tmp_path):
    window = {"kernel": [2], "pads_begin": [-1], "pads_end": [-2], "exclude_pad": False}
    model = load(
        tmp_path, onednn_op("AvgPool", [(0, "f32", [1, 6, 1])], [(1, "f32", [1, 2, 1])], **window)
    )
    assert model.run({"0": np.arange(6).reshape(1, 6, 1)})["1"].ravel().tolist() == [1.5, 2.5]


X, Y, Z = ((number, "f32", [2]) for number in range(3))


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        (
            [onednn_op("ReLU", [X], [(1, "f32", [3])])],
            r"op 0 \(ReLU\): the result is f32\[2\], not f32\[3\]",
        ),
        ([onednn_op("ReLU", [X], [(1, "s8", [2])])], r"not s8\[2\]"),
        ([onednn_op("Add", [X, (0, "f32", [1])], [Y])], "'0' is declared with different"),
        ([onednn_op("ReLU", [(0, "f32", [UNKNOWN])], [Y])], "does not give its type and its rank"),
        ([onednn_op("ReLU", [(0, "s4", [2])], [Y])], "only BitCast takes or makes s4"),
        ([onednn_op("Elu", [X], [Y], alhpa=1)], "did you mean 'alpha'"),
        ([], "graph: .*at least 1"),
        (
            [onednn_op("Wildcard", [X], [Y]) | {"name": "aten::fft"}, onednn_op("ReLU", [Y], [Z])],
            r"output '2' needs op 0 \(Wildcard 'aten::fft'\)",
        ),
    ],
)
def test_a_fault_is_named(tmp_path, ops, message):
    with pytest.raises(primserve.ModelError, match=message):
        load(tmp_path, *ops)


def test_end_keeps_a_tensor_that_only_a_wildcard_reads(tmp_path):
    ops = (
        onednn_op("ReLU", [X], [Y]),
        onednn_op("Wildcard", [Y], [Z], any=1),
        onednn_op("End", [Y], []),
    )
    assert load(tmp_path, *ops).run({"0": [-1, 1]})["1"].tolist() == [0, 1]


def test_end_and_wildcard_in_a_network(tmp_path):
    ops = op("Abs", "x", "a"), op("End", "a", ""), op("Wildcard", "a x", "b c"), op("Exp", "c")
    model = load_network(tmp_path, network({"x": [1]}, *ops, outputs=[]))
    assert model.run({"x": [-2]}) == {"a": 2}
    with pytest.raises(primserve.UnsupportedError, match=r"'y' needs ops\[2\] \(Wildcard 'b'\)"):
        load_network(tmp_path, network({"x": [1]}, *ops))


def test_surplus_entries_are_ignored(tmp_path):
    q, w, x = (0, "s8", [1, 1, 2]), (1, "f32", [1, 1, 2]), (2, "f32", [1, 1, 1])
    scaled = onednn_op("Dequantize", [q], [w], qtype="per_channel", scales=[2, 5], zps=[1, 0])
    formats = {"data_format": "NCX", "weights_format": "IOX", "output_padding": [0] * 12}
    model = load(
        tmp_path, scaled, onednn_op("ConvTranspose", [x, w], [(3, "f32", [1, 1, 2])], **formats)
    )
    assert model.run({"0": [[[2, 3]]], "2": [[[10]]]})["3"].tolist() == [[[20, 40]]]
