"""The passes that remove loose elementwise ops and copies, and the cases that they must leave."""

from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto

import primserve
from tests.support import (
    OnnxBuilder,
    assert_close,
    assert_matches_onnxruntime,
    normal,
    unfused_onnxruntime,
)

IMAGE = normal(2, 8, 6, 10)
SPECIAL = np.float32([np.nan, np.inf, -np.inf, -1e4, -3, -0.0, 3, 1e4, *normal(24) * 3])


@pytest.fixture
def steps(tmp_path):
    """Holds a model to ONNX Runtime, and returns its steps. Only the batch is free by default."""

    def check(compute, x=IMAGE, free=(0,), opset=17):
        b = OnnxBuilder(opset)
        shape = [f"size{axis}" if axis in free else size for axis, size in enumerate(x.shape)]
        results = compute(b, b.input("x", *shape, dtype=x.dtype))
        path = b.save(tmp_path, *([results] if isinstance(results, str) else results))
        model = primserve.load(path)
        assert_matches_onnxruntime(model, path, {"x": x})
        found = model.profile({"x": x}, 1)
        assert not [step for step in found if step.implementation.startswith("ref")]
        return found

    return check


def kinds(found):
    return Counter(step.primitive for step in found)


def conv(b, x, inputs=8, outputs=8, kernel=1, group=1, **attributes):
    weights = b.weight(outputs, inputs // group, kernel, kernel)
    attributes.setdefault("pads", [kernel // 2] * 4)
    return b.Conv(x, weights, b.weight(outputs), group=group, **attributes)


def channels(b, count=8):
    return 1 + b.weight(count, 1, 1) / 4


def relu6(b, x):
    return b.Clip(x, 0.0, 6.0)


def gelu(b, x, argument):
    return b.Mul(b.Mul(b.Add(1.0, b.Tanh(argument)), 0.5), x)


@pytest.mark.parametrize(
    "activation",
    [
        lambda b, x: b.Div(b.Mul(x, relu6(b, b.Add(x, 3.0))), 6.0),
        lambda b, x: b.Mul(x, b.Div(relu6(b, b.Add(x, 3.0)), 6.0)),
        lambda b, x: b.Mul(b.Mul(x, 1 / 6), relu6(b, b.Add(3.0, x))),
        lambda b, x: b.Mul(b.HardSigmoid(x, alpha=1 / 6), x),
        lambda b, x: b.Mul(relu6(b, b.Add(x, 3.0)), 1 / 6),
        lambda b, x: b.Mul(x, b.Tanh(b.Softplus(x))),
        lambda b, x: b.Mul(x, b.Sigmoid(b.Mul(x, 1.702))),
        lambda b, x: gelu(
            b, x, b.Mul(b.Add(x, b.Mul(b.Mul(b.Mul(0.044715, x), x), x)), 0.7978845608)
        ),
        lambda b, x: gelu(
            b, x, b.Mul(b.Mul(x, 0.7978845608), b.Add(1.0, b.Mul(b.Mul(0.044715, x), x)))
        ),
    ],
)
def test_an_activation_that_is_spelled_out_is_one_op(steps, activation):
    for x in (SPECIAL, SPECIAL[8:]):
        assert kinds(steps(activation, x)) == {"eltwise": 1}


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda b, x: b.Div(b.Mul(x, relu6(b, b.Add(x, 2.0))), 6.0),
        lambda b, x: b.Div(b.Mul(x, relu6(b, b.Add(x, 3.0))), 5.0),
        lambda b, x: b.Div(b.Mul(b.Abs(x), relu6(b, b.Add(x, 3.0))), 6.0),
        lambda b, x: b.Mul(b.HardSigmoid(x), x),
        lambda b, x: b.Mul(b.Mul(b.HardSigmoid(x, alpha=1 / 6), 2.0), x),
        lambda b, x: b.Mul(x, b.Sigmoid(b.Mul(x, x))),
        lambda b, x: gelu(b, x, b.Mul(b.Add(x, b.Mul(b.Mul(0.044715, x), x)), 0.7978845608)),
        lambda b, x: gelu(b, x, b.Mul(x, b.Add(1.0, b.Mul(b.Mul(0.044715, x), x)))),
    ],
)
def test_other_formulas_keep_their_values(steps, lookalike):
    steps(lookalike, SPECIAL[8:])


def test_a_chain_on_slices_is_one_pass_that_may_overwrite_its_operand(steps):
    def gated(b, x):
        values, gate = b.Split(x, axis=1, outputs=2)
        return b.Mul(values, b.Sigmoid(gate))

    def excited(b, x):
        y = conv(b, x)
        return conv(b, b.Relu(b.Add(b.Mul(y, b.GlobalAveragePool(y)), y)))

    assert kinds(steps(gated)) == {"binary": 1}
    assert kinds(steps(excited, free=(0, 2, 3)))["binary"] == 1


def test_an_operand_that_is_read_in_another_order_is_not_overwritten(steps):
    def symmetric(b, x):
        y = b.Exp(x)
        return b.Softmax(b.Add(y, b.Transpose(y)))

    steps(symmetric, normal(50, 50), free=())


def test_a_chain_broadcasts_free_sizes(tmp_path):
    b = OnnxBuilder()
    x, y = b.input("x", "rows", 5), b.input("y", "others", 5)
    model = primserve.load(b.save(tmp_path, b.Add(b.Mul(b.Exp(x), 2.0), y)))
    for rows, others in ((1, 4), (4, 1), (3, 3)):
        inputs = {"x": normal(rows, 5), "y": normal(others, 5, seed=1)}
        assert_close(*model.run(inputs).values(), np.exp(inputs["x"]) * 2 + inputs["y"])
        assert len(model.profile(inputs, 1)) == 1


@pytest.mark.parametrize("group", [1, 2])
def test_affines_fold_into_a_transposed_convolution(steps, group):
    def compute(b, x):
        y = b.ConvTranspose(x, b.weight(8, 6 // group, 2, 2), strides=[2, 2], group=group)
        return b.Div(b.Sub(b.Mul(y, channels(b, 6)), channels(b, 6)), channels(b, 6))

    assert not any(step.post_ops or step.primitive == "binary" for step in steps(compute))


@pytest.mark.parametrize(
    ("before", "kernel", "group", "folds"),
    [
        (lambda b, x: b.Add(b.Mul(x, channels(b)), channels(b)), 1, 1, True),
        (lambda b, x: b.Sub(b.Div(x, channels(b)), 0.5), 1, 4, True),
        (lambda b, x: b.Mul(channels(b), x), 3, 8, True),
        (lambda b, x: b.Add(b.Mul(x, channels(b)), channels(b)), 3, 1, False),  # padded
        (lambda b, x: b.Add(b.Mul(x, 2.0), 1000.0), 1, 1, False),
        (lambda b, x: b.Sub(x, 1.0), 1, 1, False),
        (lambda b, x: b.Div(channels(b), b.Exp(x)), 1, 1, False),
        (lambda b, x: b.Mul(x, b.weight(10)), 1, 1, False),
    ],
)
def test_affines_fold_forward(steps, before, kernel, group, folds):
    found = steps(lambda b, x: conv(b, before(b, x), kernel=kernel, group=group))
    assert ("binary" not in kinds(found)) == folds


@pytest.mark.parametrize(
    ("compute", "fuses"),
    [
        (lambda b, y, x: b.Add(b.Transpose(y, perm=[0, 3, 1, 2]), x), True),
        (lambda b, y, x: b.Relu(b.Mul(b.Reshape(y, [0, -1, 8]), b.weight(8))), True),
        (lambda b, y, x: b.Sub(b.Reshape(y, [0, -1, 4]), b.weight(4)), False),
        (lambda b, y, x: [z := b.Transpose(y), b.Relu(z)], False),
    ],
)
def test_post_ops_reach_through_views(steps, compute, fuses):
    def model(b, x):
        return compute(b, b.MatMul(b.Transpose(x, perm=[0, 2, 3, 1]), b.weight(8, 8)), x)

    assert kinds(steps(model)).keys().isdisjoint({"binary", "eltwise"}) == fuses


def dense_block(b, x, nested):
    parts = [conv(b, x)]
    for count in (1, 2, 3):
        joined = b.Concat(*parts, axis=1)
        grown = conv(b, b.Relu(b.Mul(joined, channels(b, 8 * count))), 8 * count, kernel=3)
        parts = [joined, grown] if nested else [*parts, grown]
    return b.Concat(*parts, axis=1), 32


def split_block(b, x):
    first, second = b.Split(conv(b, x, 8, 16), axis=1, outputs=2)
    return b.Concat(first, second, b.Add(second, conv(b, second, kernel=3)), axis=1), 24


def skip_connection(b, x):
    skip = conv(b, x)
    small = b.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2])
    resized = b.Resize(small, "", np.float32([1, 1, 2, 2]), mode="linear")
    transposed = b.ConvTranspose(small, b.weight(8, 5, 2, 2), strides=[2, 2])
    return b.Concat(skip, resized, transposed, axis=1), 21


@pytest.mark.parametrize("free", [(0,), (0, 2, 3)])
@pytest.mark.parametrize(
    "block",
    [
        lambda b, x: dense_block(b, x, nested=False),
        lambda b, x: dense_block(b, x, nested=True),
        split_block,
        skip_connection,
    ],
)
def test_the_parts_of_a_join_are_made_in_place(steps, block, free):
    found = steps(lambda b, x: conv(b, *block(b, x), kernel=3), free=free)
    assert not [step for step in found if step.op == "Concat"]


@pytest.mark.parametrize(
    "join",
    [
        lambda b, y, z: b.Concat(y, y, z, y, axis=1),
        lambda b, y, z: b.Concat(*b.Split(y, axis=1, outputs=2)[::-1], z, axis=1),
        lambda b, y, z: [b.Concat(y, z, axis=1), b.Concat(z, y, axis=1)],
        lambda b, y, z: [b.Concat(y, z, axis=1), b.Softmax(y, axis=1), z],
        lambda b, y, z: [b.Concat(y, z, axis=1), b.Flatten(b.Transpose(y, perm=[0, 2, 3, 1]))],
        lambda b, y, z: [b.Concat(y, z, axis=1), b.Add(b.Slice(y, [1, 3], [5, 7], [2, 1]), 1.0)],
        lambda b, y, z: b.Concat(*(b.Slice(e, [0], [3], [2]) for e in (y, z)), axis=1),
        lambda b, y, z: b.Concat(*(b.Slice(e, [0], [9], [3], [2]) for e in (y, z)), axis=1),
        lambda b, y, z: b.Concat(y, z, axis=2),
    ],
)
def test_joins_of_shared_and_partial_tensors(steps, join):
    steps(lambda b, x: join(b, conv(b, x), conv(b, x, kernel=3)))


def upsampled(b, x, mode="linear", scale=2):
    return b.Resize(conv(b, x, 8, 48), "", np.float32([1, 1, scale, scale]), mode=mode)


def pooled(b, x, **attributes):
    return b.AveragePool(conv(b, x, 8, 48), kernel_shape=[2, 2], strides=[2, 2], **attributes)


def neck(b, x):
    small = b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    parts = upsampled(b, small), conv(b, x, 8, 7), upsampled(b, small, "nearest"), x
    return b.Relu(conv(b, b.Concat(*parts, axis=1), 111, 5))


@pytest.mark.parametrize(
    ("compute", "primitive", "channels"),
    [
        (lambda b, x: conv(b, upsampled(b, x), 48, 5), "resampling", 5),
        (neck, "resampling", 5),
        (lambda b, x: conv(b, upsampled(b, x), 48, 5, kernel=3), "resampling", 48),
        (lambda b, x: conv(b, upsampled(b, x), 48, 5, pads=[1] * 4), "resampling", 48),
        (lambda b, x: conv(b, upsampled(b, x), 48, 5, strides=[2, 2]), "resampling", 48),
        (lambda b, x: conv(b, upsampled(b, x), 48, 6, group=2), "resampling", 48),
        (pooled, "pooling", 8),
        (lambda b, x: pooled(b, x, pads=[1] * 4, count_include_pad=1), "pooling", 48),
    ],
)
def test_a_pointwise_convolution_runs_on_the_smaller_image(steps, compute, primitive, channels):
    steps(compute, free=(0, 2, 3))
    assert {s.shapes["dst"][1] for s in steps(compute) if s.primitive == primitive} == {channels}


def test_a_channel_shuffle_is_one_copy(steps):
    def compute(b, x):
        halves = b.Reshape(conv(b, x, 8, 20), [-1, 2, 10, 6, 10])
        shuffled = b.Reshape(b.Transpose(halves, perm=[0, 2, 1, 3, 4]), [-1, 20, 6, 10])
        return b.GlobalAveragePool(conv(b, shuffled, 20))

    assert kinds(steps(compute))["reorder"] == 2  # with that of the input


@pytest.mark.parametrize("seed", range(25))
def test_random_reshapes_and_transposes(steps, seed):
    random = np.random.default_rng(seed)

    def shape():
        primes = random.permutation([2, 2, 2, 2, 3, 3, 5, 1])
        return [int(each.prod()) for each in np.split(primes, np.sort(random.choice(8, 3)))]

    def compute(b, x):
        for _ in range(3):
            sizes = shape()
            sizes[0] = -1 if seed % 2 else 2 * sizes[0]
            x = b.Transpose(b.Reshape(x, sizes), perm=random.permutation(4).tolist())
        return b.Relu(x)

    steps(compute, normal(2, *shape()))


@pytest.mark.parametrize(
    ("classes", "weight", "gathers"),
    [(np.arange(6), 1, True), (np.arange(6), np.inf, False), (np.arange(1, 7), 1, False)],
)
def test_a_one_hot_product_is_a_lookup(steps, classes, weight, gathers):
    def compute(b, x):
        hot = b.Equal(b.Unsqueeze(x, [-1]), classes.astype(np.int32))
        weights = b.weight(6, 4) * np.float32([1, 1, 1, weight])
        return b.Add(b.MatMul(b.Cast(hot, to=TensorProto.FLOAT), weights), b.weight(4))

    x = np.int32([[0, 5, 6, -1, -6], [2**31 - 1, -(2**31), 3, 3, 1]])
    assert ("matmul" not in kinds(steps(compute, x))) == gathers


@pytest.mark.parametrize(
    ("entries", "positions", "columns"), [(5, (6, 9), 5), (12, (6, 9), 9), (5, (1, 9), 9)]
)
def test_queries_meet_each_relative_position_once(steps, entries, positions, columns):
    indices = np.random.default_rng(0).integers(-entries, entries, positions)

    def compute(b, x):
        table = b.Add(b.weight(entries, 10), b.ReduceMean(x, axes=[0, 1], keepdims=0))
        return b.MatMul(x, b.Transpose(b.Gather(table, indices), perm=[0, 2, 1]))

    found = steps(compute, normal(6, 3, 10), free=(1,))
    assert [step.shapes["dst"][-1] for step in found if step.primitive == "matmul"] == [columns]


def test_an_instance_norm_leaves_the_channels_last(steps):
    def compute(b, x):
        y = b.InstanceNormalization(conv(b, x, 8, 20), b.weight(20), b.weight(20))
        return b.GlobalAveragePool(conv(b, b.Relu(y), 20))

    assert kinds(steps(compute, normal(2, 8, 19, 17), free=(0, 2, 3)))["reorder"] == 1


def test_what_depends_on_no_input_is_computed_at_load(steps):
    def compute(b, x):
        table = b.LayerNormalization(b.weight(10, 7), b.weight(7))
        return b.MatMul(x, b.Softmax(b.MatMul(table, b.weight(7, 3))))

    assert kinds(steps(compute)) == {"matmul": 1}


def test_a_large_or_random_result_is_not_computed_at_load(tmp_path):
    b = OnnxBuilder()
    outer = b.Exp(b.Add(b.weight(600, 1), b.weight(1, 600)))
    noise = b.Exp(b.RandomUniformLike(b.weight(3)))
    model = primserve.load(b.save(tmp_path, b.Mul(outer, b.input("x", 1)), b.Add(noise, "x")))
    assert model.memory["weights"] < 600 * 600
    first, second = ([*model.run({"x": normal(1)}).values()][1] for _ in range(2))
    assert (first != second).all()


def test_a_constant_that_cannot_be_computed_fails_only_the_run(tmp_path):
    b = OnnxBuilder()
    outside = b.Add(b.ArgMax(b.weight(2, 4), axis=1), np.int64(5))
    path = b.save(tmp_path, b.Add(b.Gather(b.weight(3), outside), b.input("x", 1)))
    model = primserve.load(path)
    with pytest.raises(primserve.InputError, match="outside a table of 3"):
        model.run({"x": normal(1)})
    with pytest.raises(Exception, match="out of data bounds"):
        unfused_onnxruntime(path).run(None, {"x": normal(1)})


def test_repeated_indices_are_checked_once(steps):
    def compute(b, x):
        indices = b.Expand(b.ArgMax(b.ReduceMax(x, axes=[0, 1]), axis=3), [2, 8, 6, 3])
        return b.GatherElements(x, indices, axis=3)

    sizes = [np.prod(step.shapes["dst"]) for step in steps(compute, free=()) if step.op == "Gather"]
    assert sizes == [6, 2 * 8 * 6 * 3]


def test_a_join_of_free_parts_that_add_up_to_a_fixed_size(steps):
    def compute(b, x):
        kept = b.Exp(b.Slice(x, [0], [4], [1]))
        missing = b.Sub([4], b.Shape(kept, start=1))
        return b.Softmax(b.Pad(kept, b.Concat([0, 0, 0], missing, axis=0)))

    steps(compute, normal(5, 3), free=(0, 1))


@pytest.mark.parametrize("seed", range(20))
def test_random_networks_of_joins_splits_and_gates(steps, seed):
    random = np.random.default_rng(seed)

    def layers(b, x, count, other, wide):
        """Each way to go on from x, as a function that gives a tensor and its channels."""
        outputs, start = int(random.choice([1, 3, 8, 48])), int(random.integers(count))
        halved = {"kernel_shape": [2, 2], "strides": [2, 2]}
        doubled = "", np.float32([1, 1, 2, 2])
        return [
            lambda: (conv(b, x, count, outputs), outputs),
            lambda: (conv(b, x, count, outputs, 3), outputs),
            lambda: (conv(b, x, count, count, 3, count), count),
            lambda: (b.Concat(x, other, axis=1), count + wide),
            lambda: (b.Concat(other, x, axis=1), count + wide),
            lambda: (b.Concat(x, other, x, axis=1), 2 * count + wide),
            lambda: (b.Slice(x, [start], [count], [1]), count - start),
            lambda: (b.Slice(x, [0], [start + 1], [1]), start + 1),
            lambda: (b.Add(conv(b, other, wide, count), x), count),
            lambda: (b.Add(b.Mul(x, b.Sigmoid(b.GlobalAveragePool(x))), x), count),
            lambda: (b.Add(b.Mul(x, channels(b, count)), 0.5), count),
            lambda: (b.Tanh(x), count),
            lambda: (b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), count),
            lambda: (b.Resize(b.AveragePool(x, **halved), *doubled, mode="linear"), count),
            lambda: (b.Transpose(x, perm=[0, 1, 3, 2]), count),
        ]

    def compute(b, x):
        made = [(conv(b, x), 8)]
        for _ in range(16):
            recent, any_one = made[-3:], made[random.integers(len(made))]
            made.append(random.choice(layers(b, *recent[random.integers(len(recent))], *any_one))())
        return [conv(b, *made[-1]), made[-2][0]]

    steps(compute, normal(2, 8, 6, 6), free=(0,) if seed % 2 else (0, 2, 3))
