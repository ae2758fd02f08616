"""Hand-built models of the domain ai.onnx.ml."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from tests.support import OnnxBuilder, assert_close, unfused_onnxruntime

DOMAINS = {"CDist": "com.microsoft", "Tokenizer": "com.microsoft"} | {
    schema.name: schema.domain
    for schema in onnx.defs.get_all_schemas()
    if schema.domain == "ai.onnx.ml"
}

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")


def strings(values):
    return np.array(values, object)


def save_model(folder, compute, inputs, version=3):
    """Saves `compute(builder, *input names)`. All inputs have one free first axis."""
    b = OnnxBuilder()
    for name, array in inputs.items():
        b.input(name, "rows", *array.shape[1:], dtype=array.dtype)
    results = compute(b, *inputs)
    for node in b.nodes:
        node.domain = DOMAINS.get(node.op_type, "")
    names = [results] if isinstance(results, str) else results
    outputs = [*map(helper.make_empty_tensor_value_info, names)]
    graph = helper.make_graph(b.nodes, "test", b.inputs, outputs, b.initializers)
    versions = {"": 21, "ai.onnx.ml": version, "com.microsoft": 1}
    opsets = [helper.make_opsetid(*each) for each in versions.items()]
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    return folder / "model.onnx"


def one_node(operator, outputs=1, **attributes):
    """An array among the attributes becomes a tensor."""
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            attributes[name] = numpy_helper.from_array(value)
    return lambda b, *inputs: getattr(b, operator)(*inputs, outputs=outputs, **attributes)


def run(folder, compute, version=3, **inputs):
    return [*primserve.load(save_model(folder, compute, inputs, version)).run(inputs).values()]


def check_file(path, inputs, tolerance=1e-5, merges=True):
    """The file, and the network that it saves as, give what ONNX Runtime does."""
    session = unfused_onnxruntime(path)
    expected = session.run(None, inputs)
    for each in (path, write_network(formats.read(path), path.parent / "saved")):
        model = primserve.load(each)
        assert not merges or model.batching_obstacle is None
        for (name, found), wanted in zip(model.run(inputs).items(), expected, strict=True):
            if isinstance(wanted, list):  # a ZipMap
                rows = [{str(key): value for key, value in row.items()} for row in wanted]
                wanted = np.float32([[row[key] for key in model.labels[name]] for row in rows])
            assert found.dtype == wanted.dtype
            assert_close(found, wanted, tolerance)


def check(folder, compute, version=3, tolerance=1e-5, merges=True, **inputs):
    check_file(save_model(folder, compute, inputs, version), inputs, tolerance, merges)


def random_trees(random, count, features, thresholds, modes=MODES[:1], most_branches=12):
    """The `nodes_` attributes of unbalanced trees, and the tree and id of each leaf."""
    rows, leaves = [], []
    for tree in range(count):
        open_ids, size = [0], 1
        for _ in range(random.integers(most_branches + 1)):
            own = open_ids.pop(random.integers(len(open_ids)))
            test = random.integers(features), str(random.choice(modes)), random.choice(thresholds)
            rows.append(
                (tree, own, *test, *random.permutation([size, size + 1]), random.integers(2))
            )
            open_ids, size = [*open_ids, size, size + 1], size + 2
        rows += [(tree, own, 0, "LEAF", thresholds[0], 0, 0, 0) for own in open_ids]
        leaves += [(tree, own) for own in open_ids]
    names = "treeids nodeids featureids modes values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    columns = (np.array(each).tolist() for each in zip(*sorted(rows), strict=True))
    return dict(zip(names, columns, strict=True)), leaves


def leaf_weights(prefix, leaves, targets, weight):
    """`targets(tree)` lists the targets to which the leaves of a tree give a `weight()`."""
    rows = [(tree, own, each, float(weight())) for tree, own in leaves for each in targets(tree)]
    names = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights"))
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def save_string_models(folder):
    """`echo` returns its strings. `colours` knows red, green and blue, in any case."""
    save_model(folder / "echo", one_node("Identity"), {"x": strings(["a"])})

    def classify(b, x):
        lower = b.StringNormalizer(x, case_change_action="LOWER")
        codes = b.OneHotEncoder(lower, cats_strings=["red", "green", "blue"], zeros=0)
        labels = {"classlabels_strings": ["warm", "kühl"]}
        weights = {"coefficients": [1.0, 0, 0, 0, 0.5, 2], "intercepts": [0.0, 0]}
        _, scores = b.LinearClassifier(codes, outputs=2, **weights, **labels)
        b.ZipMap(scores, **labels)
        b.nodes[-2].output[0], b.nodes[-1].output[0] = "label", "scores"
        return "label", "scores"

    save_model(folder / "colours", classify, {"x": strings(["a"])})
    return folder
