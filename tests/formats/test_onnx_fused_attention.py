"""ONNX Runtime's attention operators, against ONNX Runtime."""

import numpy as np
import pytest

import primserve
from tests.formats.one_node import Given, assert_gives, check_node, integers, one_node
from tests.support import assert_close, normal, unfused_onnxruntime

BATCH, TOKENS, HEADS, SIZE = 3, 5, 4, 16
HIDDEN = HEADS * SIZE


def tokens(width=HIDDEN, count=TOKENS, seed=0, batch=BATCH, names="bs"):
    return Given(normal(batch, count, width, seed=seed), names)


def masks(keys):
    flags = np.ones((BATCH, keys), np.int32)
    flags[0, :2] = flags[1, -2:] = 0
    return {
        "none": None,
        "flags": Given(flags, "bk"),
        "ends": Given(np.int32([keys, 1, 3]), "b"),
        "ends and starts": Given(np.int32([keys, 2, 4, 1, 0, 2]), "m"),
        "per query": Given(integers(np.int32, BATCH, TOKENS, keys, low=0, high=1) | flags[:, None]),
    }


@pytest.mark.parametrize("mask", masks(TOKENS))
@pytest.mark.parametrize(("past", "causal"), [(0, 0), (0, 1), (2, 1)])
def test_attention(tmp_path, mask, past, causal):
    model = check_node(
        tmp_path,
        "Attention",
        tokens(24),
        normal(24, 3 * HIDDEN) / 5,
        normal(3 * HIDDEN),
        masks(past + TOKENS)[mask],
        Given(normal(2, BATCH, HEADS, past, SIZE), "_b_p") if past else None,
        outputs=2 if past else 1,
        num_heads=HEADS,
        unidirectional=causal,
        # A query with only masked keys adds 10,000 to its scores, which rounds them.
        tolerance=2e-3 if causal and mask in ("flags", "ends and starts") and not past else 2e-5,
    )
    if mask in ("none", "flags", "ends") and not past:
        assert model.batching_obstacle is None


def test_attention_with_its_options(tmp_path):
    check_node(
        tmp_path,
        "Attention",
        tokens(24),
        normal(24, 2 * HIDDEN + 8) / 5,
        normal(2 * HIDDEN + 8),
        masks(TOKENS)["flags"],
        None,
        Given(normal(1, HEADS, TOKENS, TOKENS), "__ss"),
        num_heads=HEADS,
        qkv_hidden_sizes=[HIDDEN, HIDDEN, 8],
        scale=0.4,
        mask_filter_value=-1.5,
    )


@pytest.mark.parametrize("mask", ["none", "flags", "ends", "per query"])
@pytest.mark.parametrize("form", ["self", "past", "cross", "split"])
def test_multi_head_attention(tmp_path, mask, form):
    keys, past = (7, 0) if form in ("cross", "split") else (TOKENS, 2 * (form == "past"))
    k, v = (tokens(count=keys, seed=seed, names="bn") for seed in (1, 2))
    bias = normal(3 * HIDDEN)
    if form == "split":
        k, v = (Given(normal(BATCH, HEADS, keys, SIZE, seed=seed), "b_n") for seed in (1, 2))
    earlier = [Given(normal(BATCH, HEADS, past, SIZE, seed=s), "b_p") for s in (3, 4) if past]
    check_node(
        tmp_path,
        "MultiHeadAttention",
        *(tokens(), k, v, bias, masks(past + keys)[mask]),
        Given(normal(BATCH, 1, TOKENS, past + keys), "b_sk") if mask == "flags" else None,
        *earlier,
        outputs=3 if past else 1,
        num_heads=HEADS,
        unidirectional=int(form == "past"),
    )


@pytest.mark.parametrize("packed", [2, 3])
def test_multi_head_attention_with_packed_inputs(tmp_path, packed):
    """ONNX Runtime's CPU kernel lacks these layouts, so it gets the same values apart."""
    qkv = [tokens(seed=seed) for seed in range(3)]
    path, feed = one_node(tmp_path, "MultiHeadAttention", *qkv, num_heads=HEADS)
    expected = unfused_onnxruntime(path).run(None, feed)
    parts = [each.array.reshape(BATCH, TOKENS, HEADS, SIZE) for each in qkv[-packed:]]
    inputs = *qkv[:-packed], Given(np.stack(parts, 3), "bs")
    assert_gives(*one_node(tmp_path, "MultiHeadAttention", *inputs, num_heads=HEADS), expected)


def angles(pairs):
    turns = normal(40, pairs) * 3
    return np.cos(turns), np.sin(turns)


def group_query(count, lengths, room, *more, packed=False, pairs=0):
    """The inputs for `count` new tokens, which bring the sequences to `lengths`."""
    batch, widths = len(lengths), (HIDDEN, 2 * SIZE, 2 * SIZE)
    qkv = [tokens(width, count, seed, batch) for seed, width in enumerate(widths)]
    if packed:
        qkv = [tokens(sum(widths), count, batch=batch), None, None]
    past = [
        None if room is None else Given(normal(batch, 2, room, SIZE, seed=seed), "b_p")
        for seed in (3, 4)
    ]
    sizes = Given(np.int32(lengths) - 1, "b"), np.int32(max(lengths))
    return *qkv, *past, *sizes, *(angles(pairs) if pairs else (None, None)), *more


STEPS = {
    "prompt": (5, [5, 5], 0),
    "prompt without a past": (5, [5, 5], None),
    "step": (1, [7, 3, 5], 6),
    "step in a larger buffer": (1, [7, 3], 10),
    "second prompt": (3, [8], 5),
}
OPTIONS = {
    "plain": ({}, {}),
    "rotary": ({"pairs": 8, "packed": True}, {"do_rotary": 1}),
    "interleaved": ({"pairs": 8}, {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.1}),
    "window": ({}, {"local_window_size": 2}),
    "softcap": ({}, {"softcap": 1.5, "smooth_softmax": 1}),
    "both ways": ({}, {"causal": 0}),
}
GROUPS = {"num_heads": HEADS, "kv_num_heads": 2, "outputs": 3}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("option", OPTIONS)
def test_group_query_attention(tmp_path, step, option):
    form, attributes = OPTIONS[option]
    inputs = group_query(*STEPS[step], **form)
    model = check_node(tmp_path, "GroupQueryAttention", *inputs, **GROUPS, **attributes)
    assert model.batching_obstacle is None


@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention_with_its_total_length_as_an_input(tmp_path, step):
    *inputs, total, cos, sin = group_query(*STEPS[step], pairs=8)
    inputs = *inputs, Given(total), cos, sin
    check_node(tmp_path, "GroupQueryAttention", *inputs, **GROUPS, do_rotary=1)


def test_group_query_attention_refuses_pasts_of_different_lengths(tmp_path):
    inputs = [*group_query(1, [7], 6)]
    inputs[4] = Given(normal(1, 2, 5, SIZE), "b_q")
    path, feed = one_node(tmp_path, "GroupQueryAttention", *inputs, **GROUPS)
    with pytest.raises(primserve.InputError, match="past_value"):
        primserve.load(path).run(feed)


def test_grouped_heads_are_not_copied_for_each_query_head(tmp_path):
    path, feed = one_node(tmp_path, "GroupQueryAttention", *group_query(1, [7], 6), **GROUPS)
    (step,) = (s for s in primserve.load(path).profile(feed, 1) if s.primitive == "attention")
    assert [step.shapes[role][1] for role in ("queries", "keys", "values")] == [HEADS, 2, 2]


@pytest.mark.parametrize("capacity", [3, 6])
@pytest.mark.parametrize(("count", "lengths"), [(2, [2]), (9, [9, 9]), (1, [7, 2, 12]), (5, [13])])
def test_group_query_attention_with_a_windowed_cache(tmp_path, capacity, count, lengths):
    inputs = group_query(count, lengths, capacity, pairs=8)
    options = {"do_rotary": 1, "local_window_size": 3, "sliding_window_cache": 1}
    path, feed = one_node(tmp_path, "GroupQueryAttention", *inputs, **GROUPS, **options)
    y, *present = primserve.load(path).run(feed).values()
    expected, *wanted = unfused_onnxruntime(path).run(None, feed)
    assert_close(y, expected)
    for row, held in enumerate(lengths):
        # A full cache drops all but the window's earlier tokens. Later entries may be anything.
        while held > capacity:
            held -= capacity - 2
        for found, each in zip(present, wanted, strict=True):
            assert_close(found[row, :, :held], each[row, :, :held])


def test_group_query_attention_with_norms(tmp_path):
    """ONNX Runtime's CPU kernel lacks them, so it gets queries and keys that are normalised."""
    q, k, *rest = group_query(1, [7, 3], 6, pairs=8)
    gammas, epsilons = (normal(SIZE, seed=1), normal(SIZE, seed=2)), (0.5, 0.1)
    normalised = []
    for x, gamma, epsilon in zip((q, k), gammas, epsilons, strict=True):
        split = x.array.reshape(2, 1, -1, SIZE)
        y = split / np.sqrt((split**2).mean(-1, keepdims=True) + np.float32(epsilon)) * gamma
        normalised.append(x._replace(array=y.reshape(x.array.shape)))
    options = GROUPS | {"do_rotary": 1}
    path, feed = one_node(tmp_path, "GroupQueryAttention", *normalised, *rest, **options)
    expected = unfused_onnxruntime(path).run(None, feed)
    options |= {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.1}
    inputs = q, k, *rest, *[None] * 5, *gammas
    assert_gives(*one_node(tmp_path, "GroupQueryAttention", *inputs, **options), expected)


@pytest.mark.parametrize("step", ["prompt", "step", "second prompt"])
def test_group_query_attention_with_positions_a_bias_and_sinks(tmp_path, step):
    count, lengths, room = STEPS[step]
    positions = Given(integers(np.int64, len(lengths), count, low=0, high=30), "bs")
    bias = Given(normal(len(lengths), 1, count, max(lengths)), "b_s")
    inputs = group_query(count, lengths, room, positions, bias, normal(HEADS), pairs=8)
    check_node(tmp_path, "GroupQueryAttention", *inputs, **GROUPS, do_rotary=1)


@pytest.mark.parametrize("window", [-1, 2])
def test_group_query_attention_of_a_padded_prompt(tmp_path, window):
    inputs = group_query(6, [6, 2], 0, pairs=8)
    options = GROUPS | {"do_rotary": 1, "local_window_size": window}
    path, feed = one_node(tmp_path, "GroupQueryAttention", *inputs, **options)
    y, *present = primserve.load(path).run(feed).values()
    expected, *wanted = unfused_onnxruntime(path).run(None, feed)
    real = np.arange(6) < np.array([[6], [2]])
    assert_close(y[real], expected[real])
    assert np.isfinite(y).all()
    for pair in zip(present, wanted, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("last", [-1, 7, 2**31 - 1])
def test_group_query_attention_refuses_a_length_out_of_range(tmp_path, last):
    path, feed = one_node(tmp_path, "GroupQueryAttention", *group_query(1, [7], 6), **GROUPS)
    with pytest.raises(primserve.InputError, match="outside"):
        primserve.load(path).run(feed | {"x5": np.int32([last])})


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("pairs", "offset"), [(8, False), (3, True)])
def test_rotary_embedding(tmp_path, interleaved, split, pairs, offset):
    x = Given(normal(BATCH, HEADS, TOKENS, SIZE), "b_s") if split else tokens()
    positions = Given(integers(np.int64, BATCH, TOKENS, low=0, high=39), "bs")
    part = {"rotary_embedding_dim": 2 * pairs, "num_heads": HEADS} if 2 * pairs < SIZE else {}
    inputs = x, Given(np.int64([7])) if offset else positions, *angles(pairs)
    model = check_node(tmp_path, "RotaryEmbedding", *inputs, interleaved=interleaved, **part)
    assert offset or model.batching_obstacle is None


@pytest.mark.parametrize(
    ("more", "attributes", "name"),
    [
        ([None] * 3 + [np.float32([1])], {}, "k_scale"),
        ([None] * 7 + [np.int32([1])], {}, "query_seqlens"),
        ([], {"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ([], {"qk_output": 1}, "qk_output"),
        ([], {"from_the_future": 1}, "from_the_future"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, more, attributes, name):
    inputs = group_query(1, [7], 6, *more)
    path, _ = one_node(tmp_path, "GroupQueryAttention", *inputs, **GROUPS, **attributes)
    with pytest.raises(primserve.UnsupportedError, match=name):
        primserve.load(path)
