"""The operators that select, mark or overwrite elements, on seeded inputs with many ties."""

import numpy as np
import pytest
from onnx import numpy_helper

import primserve
from tests.support import (
    OnnxBuilder,
    assert_close,
    assert_matches_onnxruntime,
    check_onnx,
    normal,
    onnx_model,
    run_onnx,
)


def few_values(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(dtype)


def check_each(folder, compute, cases, opset=17):
    """Loads one model in which every size is free, and runs it on each tuple of inputs."""
    b = OnnxBuilder(opset)
    names = [
        b.input(f"x{i}", *(f"x{i}_{axis}" for axis in range(x.ndim)), dtype=x.dtype)
        for i, x in enumerate(cases[0])
    ]
    results = compute(b, *names)
    path = b.save(folder, *([results] if isinstance(results, str) else results))
    model = primserve.load(path)
    for case in cases:
        assert_matches_onnxruntime(model, path, dict(zip(names, case, strict=True)))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, bool])
@pytest.mark.parametrize("shapes", [[()], [(0,), (9,)], [(2, 0, 3), (1, 1, 1), (3, 4, 5)]])
def test_nonzero(tmp_path, dtype, shapes):
    cases = [(np.asarray(few_values(*each) * k).astype(dtype),) for each in shapes for k in (0, 1)]
    check_each(tmp_path, lambda b, x: b.NonZero(x), cases)


def test_nan_is_not_zero_but_negative_zero_is(tmp_path):
    x = np.float32([-0.0, np.nan, 0, np.inf])
    assert run_onnx(tmp_path, lambda b, x: b.NonZero(x), x=x).tolist() == [[1, 3]]
    assert run_onnx(tmp_path, lambda b: b.NonZero(x)).tolist() == [[1, 3]]


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress_with_a_condition_of_any_length(tmp_path, axis):
    cases = [(normal(4, 5), few_values(length, dtype=bool)) for length in (0, 3, 5, 30)]
    check_each(tmp_path, lambda b, x, keep: b.Compress(x, keep, axis=axis), cases)


@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique(tmp_path, is_sorted):
    cases = [(few_values(*shape) * few_values(shape[1]),) for shape in ((1, 1), (3, 7), (9, 2))]
    check_each(tmp_path, lambda b, x: b.Unique(x, sorted=is_sorted, outputs=4), cases)
    cases = [(few_values(width, 200, dtype=np.int64) * 2**60,) for width in (1, 2, 5)]
    check_each(tmp_path, lambda b, x: b.Unique(x, axis=1, sorted=is_sorted, outputs=4), cases)


@pytest.mark.parametrize("values", [[], [3, np.nan, -0.0, np.nan, 0, -np.inf, 3]])
def test_unique_of_special_values(tmp_path, values):
    inputs = {"x": np.float32(values)}
    path = onnx_model(tmp_path, lambda b, x: b.Unique(x, outputs=4), inputs)
    expected = np.unique(inputs["x"], True, True, True)
    for found, wanted in zip(primserve.load(path).run(inputs).values(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize("has_score_threshold", [False, True])
def test_non_max_suppression(tmp_path, centered, has_score_threshold):
    random, cases = np.random.default_rng(centered), []
    for batch, classes, count, most in [
        *((1, 1, 300, 2**63 - 1), (2, 3, 50, 7), (2, 2, 0, 5), (0, 2, 4, 5)),
        *((1, 2, 9, 0), (1, 2, 9, -3), (3, 1, 1, 1), (1, 4, 120, 40)),
    ]:
        boxes = random.integers(-1, 12, (batch, count, 4)).astype(np.float32)
        scores = random.choice(np.float32([-np.inf, -1, 0, 0.5, 1, 2]), (batch, classes, count))
        if has_score_threshold:
            scores[..., ::7] = np.nan
        limits = np.float32([[random.choice([0, 0.25, 0.5, 1])], [0.5]])
        cases.append((boxes, scores, np.array([most]), *limits[: 1 + has_score_threshold]))
    check_each(tmp_path, lambda b, *x: b.NonMaxSuppression(*x, center_point_box=centered), cases)


def test_an_iou_threshold_beyond_1_is_refused(tmp_path):
    with pytest.raises(primserve.InputError, match="IoU threshold"):
        run_onnx(
            tmp_path,
            lambda b, x, scores: b.NonMaxSuppression(x, scores, [5], np.float32([1.5])),
            x=normal(1, 3, 4),
            scores=normal(1, 1, 3),
        )


@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_one_hot_leaves_indices_out_of_range_cold(tmp_path, axis):
    cases = [(np.arange(-6, 6).reshape(3, 4), np.array(depth)) for depth in (1, 4)]
    cases.append((np.zeros((0, 2), np.int64), np.array(3)))
    check_each(tmp_path, lambda b, x, n: b.OneHot(x, n, np.float32([2, 5]), axis=axis), cases)


def test_a_depth_that_explodes_is_refused(tmp_path):
    with pytest.raises(primserve.Error, match="too large"):
        run_onnx(tmp_path, lambda b, x: b.OneHot(x, 2**40, [0, 1]), x=np.arange(3))


@pytest.mark.parametrize(("opset", "axis"), [(11, 1), (13, 1), (13, -1)])
def test_hardmax_marks_the_first_of_equals(tmp_path, opset, axis):
    cases = [(few_values(*shape),) for shape in ((2, 3, 4), (0, 2, 2), (1, 1, 9))]
    check_each(tmp_path, lambda b, x: b.Hardmax(x, axis=axis), cases, opset)


@pytest.mark.parametrize("attributes", [{}, {"k": 2, "dtype": 7}, {"k": -1}, {"k": 9}])
def test_eye_like(tmp_path, attributes):
    cases = [(normal(*shape),) for shape in ((3, 5), (4, 1), (0, 2))]
    check_each(tmp_path, lambda b, x: b.EyeLike(x, **attributes), cases)


@pytest.mark.parametrize("time", [0, 1])
def test_reverse_sequence(tmp_path, time):
    def reverse(b, x, lengths):
        return b.ReverseSequence(x, lengths, time_axis=time, batch_axis=1 - time)

    x = normal(4, 3, 2).swapaxes(0, time)
    check_each(tmp_path, reverse, [(x, np.array([4, 1, 3]))])
    with pytest.raises(primserve.InputError, match="outside"):
        run_onnx(tmp_path, reverse, x=x, lengths=np.array([4, 5, 3]))


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter(tmp_path, mode):
    def write(starts):
        inputs = {"cache": cache, "update": update, "starts": np.array(starts)}
        return run_onnx(tmp_path, lambda b, *x: b.TensorScatter(*x, mode=mode), 24, **inputs)

    cache, update = normal(2, 3, 6, 5), normal(2, 3, 4, 5)
    starts, expected = [0, 2 if mode == "linear" else 11], cache.copy()
    for row, start in enumerate(starts):
        expected[row][:, (start + np.arange(4)) % 6] = update[row]
    assert_close(write(starts), expected, 0)
    for start in (-1, 3) if mode == "linear" else ():
        with pytest.raises(primserve.InputError, match="outside"):
            write([0, start])


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatters_that_combine(tmp_path, reduction):
    def scatter(b, x, at, updates):
        rows = b.Gather(at, [0], axis=1)
        return [
            b.ScatterElements(x, at, updates, reduction=reduction),
            b.ScatterND(x, rows, updates, reduction=reduction),
        ]

    at = few_values(9, 20, dtype=np.int64)
    check_onnx(tmp_path, scatter, 18, x=normal(3, 20), at=at, updates=normal(9, 20))


@pytest.mark.parametrize("shape", [["batch", "n", "n"], ["batch", 4, 4]])
def test_determinant(tmp_path, shape):
    b = OnnxBuilder()
    model = primserve.load(b.save(tmp_path, b.Det(b.input("x", *shape))))
    for size in (0, 1, 4, 30) if shape[1] == "n" else [4]:
        # Small integers give zero pivots and singular matrices.
        x = np.concatenate([few_values(20, size, size), normal(3, size, size) / 3])
        (found,) = model.run({"x": x}).values()
        np.testing.assert_allclose(found, np.linalg.det(x.astype(float)), 1e-4, 1e-6)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_reductions_that_older_opsets_define_by_no_function(tmp_path, keepdims):
    def reduced(b, x):
        options = {"axes": [1], "keepdims": keepdims}
        return [
            b.ReduceSumSquare(x, **options),
            b.ReduceLogSum(b.Abs(x), **options),
            b.ReduceLogSumExp(x, **options),
        ]

    check_onnx(tmp_path, reduced, 13, x=normal(2, 9, 3) * 1000)


def test_log_sum_exp_of_infinities(tmp_path):
    x = np.float32([[-np.inf, -np.inf], [np.inf, 0], [-np.inf, 2], [1e30, 1e30]])
    found = run_onnx(tmp_path, lambda b, x: b.ReduceLogSumExp(x, axes=[1], keepdims=0), x=x)
    np.testing.assert_allclose(found, np.logaddexp(*x.T), 1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_indices_repeated_along_rows(tmp_path, axis):
    def moved(b, x, at, updates):
        every, some = (b.Expand(at, [1, 1, width]) for width in (6, 4))
        return [
            b.GatherElements(x, every, axis=axis),
            b.GatherElements(x, some, axis=axis),
            b.ScatterElements(x, every, updates, axis=axis, reduction="add"),
        ]

    b, inputs = OnnxBuilder(), {"x": normal(3, 5, 6), "updates": normal(2, 4, 6)}
    inputs["at"] = few_values(2, 4, 1, dtype=np.int64)
    for name, array in inputs.items():
        b.input(name, *array.shape, dtype=array.dtype)
    path = b.save(tmp_path, *moved(b, "x", "at", "updates"))
    assert_matches_onnxruntime(primserve.load(path), path, inputs)


def test_an_empty_constant_with_free_sizes(tmp_path):
    """Mask R-CNN starts its list of masks so."""
    check_onnx(
        tmp_path, lambda b, x: b.ConstantOfShape(b.Concat([0], b.Shape(x), axis=0)), x=normal(2, 3)
    )


def test_parts_of_length_one_keep_that_length(tmp_path):
    def repeated(b, counts):
        ones = b.ConstantOfShape(b.Shape(counts), value=numpy_helper.from_array(np.array([1])))
        return b.Expand(1.0, b.SequenceAt(b.SplitToSequence(counts, ones), 1))

    check_onnx(tmp_path, repeated, counts=np.array([2, 5, 3]))
