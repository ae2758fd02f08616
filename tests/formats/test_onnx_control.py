"""Branches, loops, sequences, functions and sizes from values, against ONNX Runtime."""

import itertools
import json

import numpy as np
import onnx
import onnx.parser
import pytest

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from primserve.ledger import OverBudgetError, ledger
from tests.support import assert_close, load_network, normal, unfused_onnxruntime


def s64(values):
    return np.array(values, np.int64)


def saved(folder, text, **constants):
    header = '<ir_version: 9, opset_import: ["": 18, "local": 1]>'
    proto = onnx.parser.parse_model(f"{header} g {text}")
    numbers = {"zero": s64(0), "one": s64(1), "first": s64([0]), "second": s64([1])}
    for name, value in (numbers | constants).items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def check(folder, text, runs, **constants):
    """The file, and the network that it is saved as, agree with ONNX Runtime on each run."""
    path = saved(folder, text, **constants)
    models = primserve.load(path), primserve.load(write_network(formats.read(path), folder / "net"))
    peer = unfused_onnxruntime(path)
    for inputs in runs:
        expected = peer.run(None, inputs)
        for model in models:
            for found, wanted in zip(model.run(inputs).values(), expected, strict=True):
                pairs = (found, wanted) if isinstance(wanted, list) else ([found], [wanted])
                for ours, theirs in zip(*pairs, strict=True):
                    assert ours.dtype == theirs.dtype
                    assert_close(ours, theirs)
    return models[0]


def test_branches_give_different_sizes_and_share_their_weights(tmp_path):
    text = """(float[N,256] x, bool c) => (float[] y) {
        h = If(c) <
            then_branch = a () => (float[] p) { p = MatMul(x, w) },
            else_branch = b () => (float[] q) { d = Concat<axis=0>(x, x) q = MatMul(d, w) }>
        y = Softmax(h)
    }"""
    runs = [{"x": normal(n, 256), "c": np.array(c)} for n in (0, 1, 5) for c in (True, False)]
    model = check(tmp_path, text, runs, w=normal(256, 256) / 16)
    assert model.memory["weights"] < 1.1 * 256 * 256 * 4
    assert "matmul" in [step.primitive for step in model.profile(runs[-1])]


def test_a_branch_on_a_constant_leaves_one_stage_whose_requests_merge(tmp_path):
    text = """(float[N,3] x) => (float[N,3] y) {
        rank = Shape<start=1>(x)
        c = Equal(rank, three)
        y = If(c) <
            then_branch = a () => (float[] p) { p = Relu(x) },
            else_branch = b () => (float[] q) { q = Neg(x) }>
    }"""
    model = check(tmp_path, text, [{"x": normal(2, 3)}], three=s64([3]))
    assert model.batching_obstacle is None


_SQUEEZE_IF_ONE = """
    size = Shape<start=1, end=2>(x)
    c = Equal(size, second)
    h = If(c) <
        then_branch = a () => (float[] p) { p = Squeeze(x, second) },
        else_branch = b () => (float[] q) { q = Identity(x) }>
"""


def test_branches_may_differ_in_rank(tmp_path):
    text = f"(float[N,T,4] x) => (float[] y) {{ {_SQUEEZE_IF_ONE} y = MatMul(h, w) }}"
    model = check(tmp_path, text, [{"x": normal(2, t, 4)} for t in (1, 3)], w=normal(4, 5))
    assert model.outputs[0].shape == ("...",)


def test_a_branch_that_the_rest_cannot_take_is_refused_only_when_it_is_taken(tmp_path):
    text = f"(float[N,T,4] x) => (float[] y) {{ {_SQUEEZE_IF_ONE} y = Transpose<perm=[1,0]>(h) }}"
    model = check(tmp_path, text, [{"x": normal(2, 1, 4)}])
    assert model.outputs[0].shape == (4, "N")
    with pytest.raises(primserve.InputError, match=r"T = 3.*another case cannot run.*Transpose"):
        model.run({"x": normal(2, 3, 4)})


def test_a_branch_that_we_lack_refuses_the_model(tmp_path):
    text = """(float[2] x, bool c) => (float[2] y) {
        y = If(c) <
            then_branch = a () => (float[] p) { p = Relu(x) },
            else_branch = b () => (float[] q) { q = Relu<novelty=1>(x) }>
    }"""
    with pytest.raises(primserve.UnsupportedError, match="novelty"):
        primserve.load(saved(tmp_path, text))


def test_a_branch_s_constraints_hold_only_within_it(tmp_path):
    text = """(float[N] x, bool c) => (float[] y) {
        y = If(c) <
            then_branch = a () => (float[] p) { p = Add(x, w) },
            else_branch = b () => (float[] q) { q = Concat<axis=0>(x, w) }>
    }"""
    runs = [{"x": normal(3), "c": np.array(True)}, {"x": normal(5), "c": np.array(False)}]
    model = check(tmp_path, text, runs, w=normal(3))
    with pytest.raises(primserve.InputError, match="broadcasting"):
        model.run({"x": normal(5), "c": True})


def test_the_first_step_of_a_decoder_is_told_by_its_empty_cache(tmp_path):
    text = """(float[P,2] past) => (float[] y) {
        length = Shape<end=1>(past)
        last = Sub(length, second)
        c = Equal(last, none)
        y = If(c) <
            then_branch = a () => (float[] p) { p = Identity(w) },
            else_branch = b () => (float[] q) { q = Gather(past, last) }>
    }"""
    runs = [{"past": normal(p, 2)} for p in (0, 1, 3)]
    check(tmp_path, text, runs, none=s64([-1]), w=normal(1, 2))


def test_squeeze_without_axes_follows_each_run_s_sizes(tmp_path):
    text = "(float[N,C,1] x) => (float[] y) { s = Squeeze(x) y = Tanh(s) }"
    check(tmp_path, text, [{"x": normal(n, c, 1)} for n in (1, 2) for c in (1, 3)])


def test_an_input_of_unknown_rank_takes_any(tmp_path):
    text = "(float[] x) => (float[] y, int64[] s) { h = MatMul(x, w) y = Relu(h) s = Shape(x) }"
    runs = [{"x": normal(*shape, 4)} for shape in ((), (2,), (2, 3), (1, 2, 3))]
    check(tmp_path, text, runs, w=normal(4, 5))


@pytest.mark.parametrize("count", [0, 1, 3, 20])
@pytest.mark.parametrize("declared", ["", ", int64 count"])
def test_a_loop_grows_a_state_and_stacks_values(tmp_path, count, declared):
    text = f"""(float[N,4] x{declared}) => (float[] grown, float[] h, float[] sums) {{
        grown, h, sums = Loop(count, , x, x) <
            body = b (int64 i, bool c, float[] all, float[] state)
                => (bool d, float[] more, float[] next, float[] sum) {{
                d = Identity(c)
                product = MatMul(state, w)
                next = Tanh(product)
                more = Concat<axis=0>(all, next)
                sum = ReduceSum<keepdims=0>(more)
            }}>
    }}"""
    counted = {"count": s64(count)}
    runs = [{"x": normal(n, 4)} | (counted if declared else {}) for n in (1, 3)]
    check(tmp_path, text, runs, w=normal(4, 4) / 2, **({} if declared else counted))


def test_nested_loops_end_on_their_conditions(tmp_path):
    text = """(int64 limit) => (int64 total, int64[] steps) {
        total, steps = Loop(, yes, zero) <
            body = b (int64 i, bool c, int64 sum) => (bool d, int64 next, int64 step) {
                next = Loop(i, , sum) <
                    body = inner (int64 j, bool e, int64 s) => (bool f, int64 t) {
                        f = Identity(e)
                        t = Add(s, j)
                    }>
                d = Less(next, limit)
                step = Identity(next)
            }>
    }"""
    check(tmp_path, text, [{"limit": s64(n)} for n in (0, 1, 100)], yes=np.array(True))


def test_scan_goes_along_any_axis_in_either_direction(tmp_path):
    text = """(float[N,T,3] x, float[N,3] h) => (float[] last, float[] y) {
        last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[-1], scan_output_directions=[1],
            body = b (float[] state, float[] row) => (float[] next, float[] out) {
                sum = Add(state, row)
                next = Tanh(sum)
                out = Neg(sum)
            }>(h, x)
    }"""
    check(tmp_path, text, [{"x": normal(2, t, 3), "h": normal(2, 3)} for t in (1, 12)])


def test_a_loop_fills_a_sequence(tmp_path):
    text = """(float[N,2] x, int64 count) => (float[] y, seq(float[]) items, int64 length) {
        empty = SequenceEmpty()
        all = Loop(count, , empty) <
            body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
                d = Identity(c)
                end = Reshape(i, second)
                part = Slice(x, first, end)
                t = SequenceInsert(s, part)
            }>
        last = SequenceAt(all, back)
        front = SequenceInsert(all, last, zero)
        items = SequenceErase(front, one)
        y = ConcatFromSequence<axis=0>(items)
        length = SequenceLength(all)
    }"""
    runs = [{"x": normal(5, 2), "count": s64(n)} for n in (1, 4, 9)]
    check(tmp_path, text, runs, back=s64(-1))


def test_a_sequence_of_known_length_costs_no_stage(tmp_path):
    text = """(float[N,3,2] x) => (float[] y) {
        parts = SplitToSequence<axis=1, keepdims=0>(x)
        a = SequenceAt(parts, one)
        more = SequenceInsert(parts, a)
        y = ConcatFromSequence<axis=1, new_axis=1>(more)
    }"""
    assert check(tmp_path, text, [{"x": normal(4, 3, 2)}]).batching_obstacle is None


@pytest.mark.parametrize("rows", [3, "N"])
def test_unbind_drops_its_axis(tmp_path, rows):
    text = f"""(float[{rows},2] x) => (seq(float[]) y) {{
        y = SplitToSequence<keepdims=0>(x, one)
    }}"""
    check(tmp_path, text, [{"x": normal(3, 2)}])


def test_the_mean_of_an_empty_bag_is_zero(tmp_path):
    text = """(float[N,20] x, int64[1] end) => (float[] y) {
        bag = Slice(x, first, end)
        y = ReduceMean(bag, first)
    }"""
    check(tmp_path, text, [{"x": normal(3, 20), "end": s64([end])} for end in (0, 2)])


def test_functions_nest_and_take_attributes(tmp_path):
    text = """(float[N] x) => (float[N] y) { y = local.Outer<slope=0.25>(x) }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Outer <slope> (x) => (y) { h = local.Inner<a: float = @slope>(x) y = local.Inner(h, x) }
    <domain: "local", opset_import: ["": 18]>
    Inner <a> (x, low) => (y) { h = LeakyRelu<alpha: float = @a>(x) y = Clip(h, ) }"""
    x = normal(9)
    y = primserve.load(saved(tmp_path, text)).run({"x": x})["y"]
    assert_close(y, np.where(x < 0, x * 0.25 * 0.01, x))


_BOUNDS = (-(2**63), -7, -2, 0, 1, 3, 9, 2**62)


@pytest.mark.parametrize(
    ("node", "lists"),
    [
        ("Reshape(x, a)", [[[2, 3, 4], [0, -1, 2], [-1, 1, 0], [24, 1, 1], [0, 0, 0]]]),
        ("Expand(x, a)", [[[1, 1, 1, 1], [5, 2, 1, 4], [0, 1, 3, 1]]]),
        ("Tile(x, a)", [[[1, 2, 3], [0, 1, 1]]]),
        ("ConstantOfShape(a)", [[[2, 0], [3, 1]]]),
        ("Pad(x, a)", [[[0, 1, 2, 1, 0, 0], [0, -1, 0, 0, 2, -3]]]),
        ('Pad<mode="reflect">(x, a, , b)', [[[1, 2], [0, 0]], [[-1], [1]]]),
        ("TopK(x, a)", [[[1], [4]]]),
        ("ReduceMax<keepdims=0>(x, a)", [[[0, -1], [2, 1]]]),
        ("Unsqueeze(x, a)", [[[0, -1], [3, 1]]]),
        ("CumSum(x, a)", [[0, -1, 1]]),
        ("Slice(x, a, b, second)", [[[each] for each in _BOUNDS]] * 2),
        ("Slice(x, a, b, c, d)", [[[-9], [1], [9]], [[-9], [0], [3]], [[0], [-1]], [[-2], [3]]]),
        ("Range(a, b, c)", [[-3, 4], [-5, 4, 9], [-2, 1, 3]]),
    ],
)
def test_sizes_and_axes_come_from_values(tmp_path, node, lists):
    names, ranks = "abcd"[: len(lists)], [np.shape(each[0]) for each in lists]
    declared = ", ".join(f"int64{list(r) or ''} {n}" for n, r in zip(names, ranks, strict=True))
    results = "h, i" if "TopK" in node else "h"
    text = f"""(float[N,3,4] x, {declared}) => (float[] y, int64[] shape) {{
        {results} = {node}
        y = Cast<to=1>(h)
        shape = Shape(h)
    }}"""
    runs = [
        {"x": normal(2, 3, 4), **dict(zip(names, map(s64, values), strict=True))}
        for values in itertools.product(*lists)
    ]
    check(tmp_path, text, runs)


def test_a_mask_is_as_long_as_the_longest_row(tmp_path):
    text = """(float[N] durations) => (float[] y) {
        longest = ReduceMax<keepdims=0>(durations)
        at = Range(start, longest, step)
        column = Unsqueeze(durations, second)
        mask = Less(at, column)
        y = Cast<to=1>(mask)
    }"""
    runs = [{"durations": np.float32(each)} for each in ([2, 4.5], [1], [-3])]
    model = check(tmp_path, text, runs, start=np.float32(0.5), step=np.float32(1))
    assert model.batching_obstacle


@pytest.mark.parametrize(
    ("shape", "message"),
    [([-1, -1], "sizes to infer|elements"), ([5, -1], "elements"), ([-2, 3], "at least -1")],
)
def test_a_shape_that_does_not_fit_is_refused(tmp_path, shape, message):
    text = "(float[6] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }"
    with pytest.raises(primserve.InputError, match=message):
        primserve.load(saved(tmp_path, text)).run({"x": normal(6), "shape": shape})


@pytest.mark.parametrize("size", [2**20, 2**31, 2**62])
def test_a_size_that_explodes_is_refused(tmp_path, size):
    text = "(int64[3] shape) => (float[] y) { y = ConstantOfShape(shape) }"
    with pytest.raises(primserve.InputError, match=r"too much memory|too large"):
        primserve.load(saved(tmp_path, text)).run({"shape": [size] * 3})


_DOUBLING = """(float[N] x, int64 count) => (float[] y) {
    y = Loop(count, , x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
        d = Identity(c)
        t = Concat<axis=0>(s, s)
    }>
}"""


def test_each_stage_is_charged(tmp_path):
    model = primserve.load(saved(tmp_path, _DOUBLING))
    ledger.budget = ledger.used + 2**24
    assert model.run({"x": [1], "count": 10})["y"].shape == (1024,)
    with pytest.raises(OverBudgetError):
        model.run({"x": [1], "count": 28})


def test_a_loop_without_end_is_refused_or_can_be_stopped(tmp_path, monkeypatch):
    with pytest.raises(primserve.InputError, match="at most 250000 iterations"):
        primserve.load(saved(tmp_path, _DOUBLING)).run({"x": [], "count": 2**63 - 1})
    text = """(float x) => (float y) {
        y = Loop(, yes, x) <body = b (int64 i, bool c, float s) => (bool d, float t) {
            t = Abs(s)
            d = Equal(t, t)
        }>
    }"""
    model, calls = primserve.load(saved(tmp_path, text, yes=np.array(True))), itertools.count()

    def stop():
        if next(calls) == 5:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        model.run({"x": 1}, checkpoint=stop)
    monkeypatch.setattr("primserve.runtime.executor.MOST_ITERATIONS", 100)
    with pytest.raises(primserve.InputError, match="at most 100 iterations"):
        model.run({"x": 1})


def _function(name, body):
    return f'<domain: "local", opset_import: ["": 18, "local": 1]> {name} (x) => (y) {{ {body} }}'


def test_functions_that_never_end_or_explode_are_refused(tmp_path):
    main = "(float[2] x) => (float[2] y) { y = local.F0(x) }"
    with pytest.raises(primserve.UnsupportedError, match="nest more than 48 deep"):
        primserve.load(saved(tmp_path, main + _function("F0", "y = local.F0(x)")))
    twice = (_function(f"F{i}", f"h = local.F{i + 1}(x) y = local.F{i + 1}(h)") for i in range(40))
    text = " ".join([main, *twice, _function("F40", "y = Identity(x)")])
    with pytest.raises(primserve.UnsupportedError, match="expands to more than"):
        primserve.load(saved(tmp_path, text))


def test_outputs_are_the_caller_s_own(tmp_path):
    text = """(float[2] x, bool c) => (float[2] y, float[2] z) {
        y = If(c) <
            then_branch = a () => (float[] p) { p = Identity(x) },
            else_branch = b () => (float[] q) { q = Identity(w) }>
        z = Identity(y)
    }"""
    model, x = primserve.load(saved(tmp_path, text, w=np.float32([3, 4]))), np.float32([1, 2])
    for c, expected in [(True, [1, 2]), (False, [3, 4])] * 2:
        y, z = model.run({"x": x, "c": c}).values()
        y[...] = 0
        assert z.tolist() == expected


def test_a_saved_size_needs_one_maker_that_comes_first(tmp_path):
    text = "(int64[1] n) => (float[] y) { y = ConstantOfShape(n) }"
    network = json.loads(write_network(formats.read(saved(tmp_path, text)), tmp_path).read_text())
    (reader,) = [each for each in network["ops"] if each["op"] == "ReadSizes"]
    again = {**reader, "inputs": reader["outputs"], "outputs": ["again"]}
    twice = {**network, "ops": [*network["ops"], again]}
    with pytest.raises(primserve.ModelError, match="defined twice"):
        load_network(tmp_path, twice)
    own = {"op": "Extents", "outputs": ["own"], "attrs": {"values": ["size1_0"], "shape": [1]}}
    reader["inputs"] = ["own"]
    with pytest.raises(primserve.ModelError, match="needs a size that it makes"):
        load_network(tmp_path, {**network, "ops": [*network["ops"], own]})
