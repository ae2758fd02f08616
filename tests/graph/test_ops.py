"""Network JSON ops against NumPy, in the forms that ONNX models do not reach."""

import numpy as np
import pytest

from tests.support import assert_close, load_network, network, normal, op


def run(folder, name, *arrays, outputs="y", **attrs):
    """Runs one op twice: on inputs with a free first axis, and on constants after the first."""
    named = {f"x{index}": array for index, array in enumerate(arrays)}
    ops = [op(name, " ".join(named), outputs, **attrs)]
    shapes = {key: list(array.shape) for key, array in named.items()}
    results = load_network(folder, network(shapes, *ops, outputs=outputs.split())).run(named)
    x = named.pop("x0")
    free = {"x0": ["n", *x.shape[1:]]}
    again = load_network(folder, network(free, *ops, outputs=outputs.split(), **named)).run(
        {"x0": x}
    )
    for key, result in results.items():
        assert_close(again[key], result)
    return results["y"] if outputs == "y" else results.values()


@pytest.mark.parametrize(
    ("auto_pad", "pads"),
    [("same_upper", (0, 1)), ("SAME_LOWER", (1, 0)), ("VALID", (0, 0)), ("None", (2, 0))],
)
def test_convolution_is_channels_last_by_default(tmp_path, auto_pad, pads):
    x, w = normal(2, 8, 5), normal(3, 5, 4)
    y = run(tmp_path, "Convolution", x, w, strides=[2], pads_begin=[2], auto_pad=auto_pad)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), pads, (0, 0)]), 3, 1)
    assert_close(y, np.einsum("nwik,kio->nwo", windows[:, ::2], w))


def test_pooling_rounds_up(tmp_path):
    x = np.arange(5, dtype=np.float32).reshape(1, 5, 1)
    window = {"kernel": [2], "strides": [2], "rounding_type": "ceil"}
    assert run(tmp_path, "MaxPool", x, **window).ravel().tolist() == [1, 3, 4]
    assert run(tmp_path, "AvgPool", x, exclude_pad=True, **window).ravel().tolist() == [0.5, 2.5, 4]


@pytest.mark.parametrize(
    ("a", "b"),
    [((4,), (4,)), ((3, 4), (4,)), ((4,), (2, 4, 5)), ((2, 1, 3, 4), (6, 4, 5)), ((3, 0), (0, 2))],
)
def test_matmul_follows_numpy(tmp_path, a, b):
    x, w = normal(*a), normal(*b, seed=1)
    bias = normal(*(x @ w).shape[-2:], seed=2)
    assert_close(run(tmp_path, "MatMul", x, w, np.asarray(bias)), x @ w + bias)


def test_matmul_flags_swap_the_last_axes(tmp_path):
    a, b = normal(2, 4, 3), normal(5, 4)
    assert_close(run(tmp_path, "MatMul", a, b, transpose_a=True, transpose_b=True), a.mT @ b.T)


def test_layer_norm_gives_its_statistics(tmp_path):
    x, gamma, beta = normal(2, 3, 4), normal(12), normal(12, seed=1)
    y, mean, variance = run(
        tmp_path, "LayerNorm", x, gamma, beta, outputs="y m v", begin_norm_axis=1
    )
    rows = x.reshape(2, 12)
    expected = (rows - rows.mean(1)[:, None]) / np.sqrt(rows.var(1) + 1e-5)[:, None] * gamma + beta
    assert_close(y, expected.reshape(x.shape))
    assert_close(mean, rows.mean(1))
    assert_close(variance, rows.var(1))


X, V = normal(2, 3, 4), normal(4)


@pytest.mark.parametrize(
    ("name", "arrays", "attrs", "expected"),
    [
        ("BiasAdd", (X, V), {}, X + V),
        ("BiasAdd", (X, V[:3]), {"data_format": "NCX"}, X + V[:3, None]),
        (
            "BatchNormInference",
            (X, V, -V, V, V * V),
            {"epsilon": 1},
            (X - V) / np.hypot(V, 1) * V - V,
        ),
        ("SquaredDifference", (X, V), {}, (X - V) ** 2),
        ("SoftPlus", (X,), {"beta": 2}, np.logaddexp(0, 2 * X) / 2),
        ("SoftMax", (X,), {}, np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        ("Sqrt", (np.float32([4, -1]),), {}, np.float32([2, np.nan])),
        ("ReduceSum", (X,), {}, X),
        ("ReduceL1", (X,), {"axes": [0, -1]}, abs(X).sum((0, 2))),
        ("StaticTranspose", (X,), {"order": []}, X.T),
        ("StaticReshape", (X,), {"shape": [0, -1], "special_zero": True}, X.reshape(2, 12)),
        ("Slice", (X,), {"axis": 2, "start": -3, "step": 2}, X[..., -3::2]),
        ("TypeCast", (np.float32([0.5, 1.5, 999]),), {"dtype": "int8"}, np.int8([0, 2, 127])),
    ],
)
def test_op(tmp_path, name, arrays, attrs, expected):
    assert_close(run(tmp_path, name, *arrays, **attrs), expected)


@pytest.mark.parametrize(("n", "m"), [(3, 3), (1, 4), (4, 1), (0, 1)])
def test_two_free_dimensions_broadcast(tmp_path, n, m):
    ops = op("Add", "a b", "sum"), op("Multiply", "sum a")
    a, b = normal(n, 5), normal(m, 5, seed=1)
    model = load_network(tmp_path, network({"a": ["n", 5], "b": ["m", 5]}, *ops))
    assert_close(model.run({"a": a, "b": b})["y"], (a + b) * a)


@pytest.mark.parametrize(("n", "m"), [(3, 3), (1, 4), (1, 1), (1, 0), (0, 0)])
def test_a_free_dimension_is_repeated_where_it_is_1(tmp_path, n, m):
    ops = op("Broadcast", "a", "rows", shape=["m", 5]), op("MatMul", "rows w")
    a, w = normal(n, 5), normal(5, 2)
    description = network({"a": ["n", 5], "b": ["m"]}, *ops, outputs=["rows", "y"], w=w)
    rows, y = load_network(tmp_path, description).run({"a": a, "b": normal(m)}).values()
    assert_close(rows, np.broadcast_to(a, (m, 5)), 0)
    assert_close(y, rows @ w)


@pytest.mark.parametrize("seed", range(40))
def test_chains_of_views_follow_numpy(tmp_path, seed):
    """Transposes, slices and reshapes only change strides, which primitives must honour."""
    random, ops = np.random.default_rng(seed), []
    x = y = normal(4, 6, 2, 3)
    for step in range(6):
        axis = int(random.integers(y.ndim))
        order, shape = random.permutation(y.ndim).tolist(), random.permutation(y.shape).tolist()
        merged = [*y.shape[:axis], -1, 1, *y.shape[axis + 2 :]]
        start = int(random.integers(y.shape[axis]))
        name, count, attrs, y = [
            ("StaticTranspose", 1, {"order": order}, y.transpose(order)),
            ("StaticReshape", 1, {"shape": shape, "special_zero": False}, y.reshape(shape)),
            ("StaticReshape", 1, {"shape": merged, "special_zero": False}, y.reshape(merged)),
            ("Slice", 1, {"axis": axis, "start": start}, y.take(range(start, y.shape[axis]), axis)),
            ("Slice", 1, {"axis": axis, "step": 2}, y.take(range(0, y.shape[axis], 2), axis)),
            ("Broadcast", 1, {"shape": [2, *y.shape]}, np.stack([y, y])),
            ("Concat", 2, {"axis": axis}, np.concatenate([y, y], axis)),
            ("Add", 2, {}, y + y),
            ("Abs", 1, {}, abs(y)),
            ("ReduceMax", 1, {"axes": [axis], "keep_dims": True}, y.max(axis, keepdims=True)),
        ][random.integers(10)]
        ops.append(op(name, f"t{step} " * count, f"t{step + 1}", **attrs))
    model = load_network(tmp_path, network({"t0": ["n", 6, 2, 3]}, *ops, outputs=["t6"]))
    assert_close(model.run({"t0": x})["t6"], y, 0)
    assert not [s for s in model.profile({"t0": x}, 1) if s.implementation.startswith("ref")]


@pytest.mark.parametrize(
    ("auto_pad", "kept"),
    [("SAME_UPPER", slice(0, -1)), ("SAME_LOWER", slice(1, None)), ("VALID", slice(None))],
)
def test_transposed_convolution_scatters_its_weights(tmp_path, auto_pad, kept):
    x, w = normal(2, 4, 5), normal(3, 6, 5)
    expected = np.zeros((2, 9, 6))
    for i in range(4):
        expected[:, 2 * i : 2 * i + 3] += np.einsum("ni,koi->nko", x[:, i], w)
    y = run(tmp_path, "ConvTranspose", x, w, strides=[2], auto_pad=auto_pad)
    assert_close(y, expected[:, kept])
