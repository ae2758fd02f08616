"""Formats, reorders, sums and shuffles against NumPy."""

import re

import numpy as np
import pytest

from primserve.native import Attributes, Engine, Memory, MemoryDesc, PostOp, operations
from primserve.native.library import ffi
from tests.support import assert_close, normal

ENGINE = Engine()
UNNAMED = ("format_undef", "any", "blocked", "wino_fmt", "rnn_packed", "byte_panels", "format_last")
FORMATS = [
    name[3:] for name in ffi.typeof("ps_memory_format_t").relements if name[3:] not in UNNAMED
]


def results(primitive, output, **arrays):
    """What each implementation makes of the output."""
    for each in primitive.implementations():
        copy = arrays[output].copy()
        each.execute(**{**arrays, output: copy})
        yield copy


def laid_out(x, axes, outer, blocks):
    """Pads and splits each axis, and puts the parts in the order of a format's name."""
    sizes = {axis: [int(size) for size, letter in blocks if letter == axis] for axis in axes}
    x = np.pad(x, [(0, -n % int(np.prod(sizes[a]))) for a, n in zip(axes, x.shape, strict=True)])
    split = [[n // int(np.prod(sizes[a])), *sizes[a]] for a, n in zip(axes, x.shape, strict=True)]
    parts = [(axis, level) for axis in axes for level in range(len(sizes[axis]) + 1)]
    wanted = outer + "".join(letter for _, letter in blocks)
    order = [parts.index((axis, wanted[:at].count(axis))) for at, axis in enumerate(wanted)]
    return x, x.reshape([n for each in split for n in each]).transpose(order).ravel()


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_lies_as_its_name_says(name):
    outer, blocks = re.match(r"[a-z]+", name.lower())[0], re.findall(r"(\d+)([cgio])", name)
    families = ("x", "tnc", "ncdhw", "goidhw", "ldsnc", "ldigo")
    axes = [a for a in next(f for f in families if set(outer) <= set(f)) if a in outer]
    shape = [{"o": 19, "i": 21, "c": 19, "g": 5, "w": 3}.get(axis, 2) for axis in axes]
    x = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    padded, expected = laid_out(x, axes, outer, blocks)
    if name.endswith("s8s8"):
        sums = padded.sum(tuple(range(axes.index("i"), x.ndim)), np.int32) * np.int32(-128)
        expected = np.concatenate([expected, sums.ravel().view(np.int8)])
    desc = MemoryDesc.named("s8", shape, name)
    assert desc.byte_size(ENGINE) == expected.size
    there = operations.reorder(ENGINE, src=MemoryDesc.of(x), dst=desc)
    for found in results(there, "dst", src=x, dst=np.ones_like(expected)):
        np.testing.assert_array_equal(found, expected)
    back = operations.reorder(ENGINE, src=desc, dst=MemoryDesc.of(x))
    for found in results(back, "dst", src=expected, dst=np.ones_like(x)):
        np.testing.assert_array_equal(found, x)


def test_blocks_of_four_inputs_lie_where_the_formula_says():
    x = np.arange(256, dtype="f4").reshape(16, 16, 1, 1)
    blocked = Memory(ENGINE, MemoryDesc.named("f32", x.shape, "OIhw4i16o4i"))
    operations.reorder(ENGINE, src=MemoryDesc.of(x), dst=blocked.desc).execute(src=x, dst=blocked)
    o, i = np.indices((16, 16))
    np.testing.assert_array_equal(blocked.array[i // 4 * 64 + o * 4 + i % 4], x[..., 0, 0])


def test_an_activation_leaves_padding_zero():
    desc, y = MemoryDesc.named("f32", [1, 3, 1, 2], "nChw8c"), np.ones((2, 8), "f4")
    exp = operations.eltwise(ENGINE, function=PostOp("eltwise_exp"), src=desc, dst=desc)
    for found in results(exp, "dst", src=np.zeros_like(y), dst=y):
        assert found.tolist() == [[1, 1, 1, 0, 0, 0, 0, 0]] * 2


@pytest.mark.parametrize(("mode", "rounded"), [("nearest", np.rint), ("down", np.floor)])
def test_a_reorder_scales_adds_and_rounds(mode, rounded):
    x, old = np.rint(normal(2, 3, 40) * 200) / 4, (normal(2, 3, 40) * 30).astype(np.int8)
    scales = [0.5, -1, 4]
    attributes = Attributes(scales=scales, mask=2, round_mode=mode, post_op_scales=[0.5])
    reorder = operations.reorder(
        ENGINE,
        src=MemoryDesc.of(x),
        dst=MemoryDesc.of(old),
        post_ops=[(PostOp("sum"), None)],
        attributes=attributes,
    )
    expected = rounded(x * np.reshape(scales, (3, 1)) + old / 2).clip(-128, 127)
    for found in results(reorder, "dst", src=x, dst=old):
        np.testing.assert_array_equal(found, expected)


def test_one_attribute_quantises_the_data_and_the_weights_of_an_rnn():
    x, scales = np.rint(normal(1, 1, 3, 4, 2) * 32) / 32, np.arange(8.0) * 9
    attributes = Attributes(rnn_data=(60, 128), rnn_weights_scales=scales)
    for dtype, value in (np.uint8, x * 60 + 128), (np.int8, x * scales.reshape(4, 2)):
        y, limits = np.zeros(x.shape, dtype), np.iinfo(dtype)
        reorder = operations.reorder(
            ENGINE, src=MemoryDesc.of(x), dst=MemoryDesc.of(y), attributes=attributes
        )
        for found in results(reorder, "dst", src=x, dst=y):
            np.testing.assert_array_equal(found, np.rint(value).clip(limits.min, limits.max))


@pytest.mark.parametrize(("dtype", "start"), [("f4", 0), ("i4", 2**28 + 1)])
def test_a_sum_scales_its_inputs(dtype, start):
    a, b = (np.arange(24) + start).astype(dtype).reshape(2, 3, 4)
    inputs = {"input:0": a, "input:1": np.asfortranarray(b)}
    descs = {name: MemoryDesc.of(array) for name, array in inputs.items()}
    total = operations.scaled_sum(ENGINE, dst=MemoryDesc.of(a), scales=[3, -2], **descs)
    for found in results(total, "dst", dst=a, **inputs):
        np.testing.assert_array_equal(found, 3 * a - 2 * b)


def test_a_shuffle_and_its_inverse():
    x = normal(2, 6, 5)
    y, desc = x[:, [0, 2, 4, 1, 3, 5]].copy(), MemoryDesc.of(x)
    forward = operations.shuffle(ENGINE, src=desc, dst=desc, axis=1, group_size=2)
    backward = operations.shuffle_backward(
        ENGINE, diff_dst=desc, diff_src=desc, axis=1, group_size=2
    )
    for found in results(forward, "dst", src=x, dst=x):
        np.testing.assert_array_equal(found, y)
    for found in results(backward, "diff_src", diff_dst=y, diff_src=y):
        np.testing.assert_array_equal(found, x)


DATA, FLAT = ([2, 12, 3, 3], "nChw8c"), ([2, 5], "nc")
WINDOW = {"strides": [1, 1], "dilations": [0, 0], "pads_begin": [1, 1], "pads_end": [1, 1]}
GROUPED, CHANNELS = ([2, 6, 6, 3, 3], "gOIhw8i8o"), ([12], "x")
STEPS, GATES = ([3, 2, 4], "tnc"), ([1, 1, 4, 4, 4], "ldgoi")
NAMED_LAYOUTS = {
    "convolution": {"src": DATA, "weights": GROUPED, "dst": DATA, **WINDOW},
    "deconvolution_backward_data": {
        "diff_src": DATA,
        "weights": GROUPED,
        "diff_dst": DATA,
        **WINDOW,
    },
    "inner_product": {"src": DATA, "weights": ([5, 12, 3, 3], "oIhw8i"), "dst": FLAT},
    "inner_product_backward_weights": {
        "src": DATA,
        "diff_weights": ([5, 12, 3, 3], "oihw"),
        "diff_dst": FLAT,
    },
    "softmax": {"algorithm": "softmax_accurate", "src": DATA, "dst": DATA, "axis": 1},
    "batch_normalization_backward": {
        **dict.fromkeys(["src", "diff_dst", "diff_src"], DATA),
        **dict.fromkeys(["mean", "variance"], CHANNELS),
        "epsilon": 1e-3,
    },
    "rnn_backward": {
        **dict.fromkeys(["src_layer", "dst_layer", "diff_src_layer", "diff_dst_layer"], STEPS),
        **dict.fromkeys(
            ["weights_layer", "weights_iter", "diff_weights_layer", "diff_weights_iter"], GATES
        ),
        "cell": "vanilla_lstm",
        "direction": "unidirectional_left2right",
    },
}


@pytest.mark.parametrize("name", NAMED_LAYOUTS)
def test_named_layouts_reach_a_fast_implementation(name):
    given = NAMED_LAYOUTS[name]
    descs = {k: MemoryDesc.named("f32", *v) for k, v in given.items() if isinstance(v, tuple)}
    fast, *_, reference = getattr(operations, name)(ENGINE, **{**given, **descs}).implementations()
    assert fast.implementation == f"reordered:{ENGINE.isa}"
    roles = [*descs, "workspace"] if name == "rnn_backward" else descs
    sizes = {role: fast.argument(role).byte_size(ENGINE) // 4 for role in roles}
    found = {role: np.abs(normal(size)) / 4 for role, size in sizes.items()}
    expected = {role: array.copy() for role, array in found.items()}
    fast.execute(**found)
    reference.execute(**expected)
    for role in roles:
        assert_close(found[role], expected[role], 1e-5)
