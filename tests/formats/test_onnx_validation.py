"""The importer ignores nothing that could change a result, and refuses nothing harmless."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import primserve
from primserve.formats.onnx.node import CONVERTERS
from tests.formats.onnx_cases import CASES, with_constants
from tests.support import (
    OnnxBuilder,
    assert_close,
    check_onnx,
    normal,
    onnx_model,
    run_onnx,
)

X = normal(2, 3, 4)


def with_opsets(folder, compute, *opsets):
    proto = onnx.load(path := onnx_model(folder, compute, {"x": X}))
    del proto.opset_import[:]
    proto.opset_import.extend(helper.make_opsetid(*each) for each in opsets)
    onnx.save(proto, path)
    return path


@pytest.mark.parametrize("opsets", [[("", 11), ("", 13)], [("ai.onnx", 13), ("", 11)]])
def test_the_highest_opset_entry_counts(tmp_path, opsets):
    path = with_opsets(tmp_path, lambda b, x: b.Softmax(x), *opsets, ("unused.domain", 1000))
    expected = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
    assert_close(*primserve.load(path).run({"x": X}).values(), expected)


@pytest.mark.parametrize(
    "opsets", [[("", -1)], [("", 99)], [("", 13), ("", 30)], [("", 13), ("com.microsoft", 2)]]
)
def test_an_unknown_opset_is_refused(tmp_path, opsets):
    def quantize(b, x):
        return b.QuantizeLinear(x, 0.5, domain="com.microsoft")

    with pytest.raises(primserve.UnsupportedError, match=f"expected opset .* got {opsets[-1][1]}"):
        primserve.load(with_opsets(tmp_path, quantize, *opsets))


def loadable_cases(folder):
    for case in CASES:
        proto, _ = with_constants(case)
        try:
            primserve.load(saved(folder, proto))
        except primserve.UnsupportedError:
            continue
        yield proto, proto.graph.node[0]


def saved(folder, proto):
    onnx.save(proto, folder / "model.onnx")
    return folder


# These have no default in their schema, but change nothing in any of the node tests.
HARMLESS = {"seed": 7, "activation_alpha": [1.0], "activation_beta": [1.0]}


def test_every_default_may_be_spelled_out_and_no_other_attribute_added(tmp_path):
    operators = set()
    for proto, node in loadable_cases(tmp_path):
        schema = onnx.defs.get_schema(node.op_type, proto.opset_import[0].version)
        for name in schema.attributes.keys() - {each.name for each in node.attribute}:
            if (default := schema.attributes[name].default_value).name:
                node.attribute.append(default)
            elif name in HARMLESS:
                is_float = schema.attributes[name].type.name == "FLOAT"
                value = float(HARMLESS[name]) if is_float else HARMLESS[name]
                node.attribute.append(helper.make_attribute(name, value))
        node.attribute.append(helper.make_attribute("__tool_note", "anything"))
        primserve.load(saved(tmp_path, proto))
        if node.op_type not in operators:
            operators.add(node.op_type)
            node.attribute.append(helper.make_attribute("novelty", 1))
            with pytest.raises(primserve.UnsupportedError, match="attribute 'novelty'"):
                primserve.load(saved(tmp_path, proto))
    assert len(operators) > 100


@pytest.mark.parametrize(
    ("opset", "compute"),
    [
        (7, lambda b, x: b.BatchNormalization(x, *[np.ones(3, "f")] * 4, momentum=0.9, spatial=1)),
        (7, lambda b, x: b.Dropout(x, ratio=0.3)),
        (7, lambda b, x: b.Upsample(x, scales=[1.0, 1.0, 2.0], mode="nearest")),
        (7, lambda b, x: b.Clip(b.Pad(x, pads=[0, 0, 1] * 2, value=2.0), min=-1.0, max=1.5)),
        (7, lambda b, x: b.Slice(x, starts=[1], ends=[3], axes=[2])),
        (7, lambda b, x: b.Split(x, split=[1, 2], axis=1, outputs=2)),
        (7, lambda b, x: b.TopK(x, k=2, axis=1, outputs=2)),
        (7, lambda b, x: b.Squeeze(b.Unsqueeze(b.ReduceSum(x, axes=[1]), axes=[0]), axes=[2])),
        (11, lambda b, x: b.Resize(x, np.float32([]), np.float32([]), [2, 3, 8])),
        (13, lambda b, x: b.Dropout(x, 0.3, False)),
    ],
)
def test_the_attributes_and_inputs_of_older_opsets(tmp_path, opset, compute):
    check_onnx(tmp_path, compute, opset, x=X)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda b, x: b.LeakyRelu(x, alhpa=0.3), "'alhpa' is not supported; did you mean 'alpha'"),
        (lambda b, x: b.ReduceSum(x, [0], axes=[1]), "attribute 'axes' is not supported"),
        (lambda b, x: b.Add(x, x, broadcast=1), "attribute 'broadcast' is not supported"),
        (lambda b, x: b.Add(x, x, x), "input 2 is not supported"),
        (lambda b, x: b.Add(x), "input 1 is missing"),
        (lambda b, x: b.Sum(x, "", x), "input 1 is missing"),
        (lambda b, x: b.Softmax(x, axis=1.0), "expected INT, got FLOAT"),
        (lambda b, x: b.ReduceSum(x, keepdims=2), "keepdims 2"),
        (lambda b, x: b.Gelu(x, approximate="sigmoid"), "approximate 'sigmoid'"),
        (lambda b, x: b.Resize(x, "", "", [2, 3, 4], mode="area"), "mode 'area'"),
        (lambda b, x: b.Resize(x, "", np.ones(3, "f"), [2, 3, 8]), "sizes or scales, not both"),
        (lambda b, x: b.Conv(x, b.weight(1, 3, 2), kernel_shape=[3]), r"kernel_shape \[3\]"),
        (lambda b, x: b.Split(x, [1, 1], axis=1, outputs=2), "the sum of the parts"),
        (lambda b, x: b.Split(x, num_outputs=3, outputs=2), "num_outputs"),
        (lambda b, x: b.Pad(x, [1, 1]), "the number of pads"),
        (lambda b, x: b.SpaceToDepth(x, blocksize=2), "expected 4 dimensions"),
    ],
)
def test_a_node_that_we_would_misread_is_refused(tmp_path, compute, message):
    b = OnnxBuilder(13)
    results = compute(b, b.input("x", *X.shape))
    with pytest.raises(primserve.ModelError, match=message):
        primserve.load(b.save(tmp_path, results if isinstance(results, str) else results[0]))


def test_a_bug_in_a_converter_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Relu", lambda node: node.misspelt)
    with pytest.raises(AttributeError, match="misspelt"):
        run_onnx(tmp_path, lambda b, x: b.Relu(x), x=X)


@pytest.mark.parametrize("name", [b"size2", b"Softmax0.0", b"axis", b"test"])
def test_a_name_that_is_not_utf_8(tmp_path, name):
    path = onnx_model(tmp_path, lambda b, x: b.Softmax(x, axis=1), {"x": X})
    path.write_bytes(path.read_bytes().replace(name, b"\xff" + name[1:]))
    with pytest.raises(primserve.ModelError, match="is not UTF-8"):
        primserve.load(path)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_missing_bound_of_clip_is_the_largest_finite_value(tmp_path, dtype):
    x, largest = dtype([-np.inf, -1, np.nan, np.inf]), np.finfo(dtype).max
    for compute, low, high in (
        (lambda b, x, bound: b.Clip(x), -largest, largest),
        (lambda b, x, bound: b.Clip(x, dtype(0)), 0, largest),
        (lambda b, x, bound: b.Clip(x, "", bound), -largest, 2),
    ):
        found = run_onnx(tmp_path, compute, x=x, bound=np.array(2, dtype))
        np.testing.assert_array_equal(found, x.clip(low, high), strict=True)


@pytest.mark.parametrize(
    ("like", "dtype"),
    [
        (lambda b: b.DequantizeLinear(np.int8(1), 0.5, output_dtype=TensorProto.FLOAT16), "f2"),
        (lambda b: b.DequantizeLinear(np.int8(1), np.float16(1), output_dtype=1), "f4"),
        (lambda b: b.DequantizeLinear(np.int8(1), np.float16(1)), "f2"),
        (lambda b: b.RMSNormalization(np.float32([1]), np.float16([1])), "f2"),
        (lambda b: b.Pow(np.float16(2), 2.0), "f2"),
        (lambda b: b.Pow(np.int32(2), np.float16(2)), "i4"),
    ],
)
def test_cast_like_takes_the_type_that_the_specification_gives(tmp_path, like, dtype):
    found = run_onnx(tmp_path, lambda b, x: b.CastLike(x, like(b)), 23, x=X)
    np.testing.assert_array_equal(found, X.astype(dtype), strict=True)
