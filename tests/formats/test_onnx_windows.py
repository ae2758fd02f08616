"""Where Resize, pooling and transposed convolution place their outputs."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import primserve
from tests.support import OnnxBuilder, check_onnx, normal, run_onnx

HALF = Fraction(1, 2)
POSITIONS = {
    "asymmetric": lambda i, old, new: Fraction(i * old, new),
    "align_corners": lambda i, old, new: Fraction(i * (old - 1), max(new - 1, 1)),
    "half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF,
    "half_pixel_symmetric": lambda i, old, new: (i + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF if new > 1 else 0,
    "tf_half_pixel_for_nn": lambda i, old, new: (i + HALF) * old / new,
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda at: math.ceil(at - HALF),
    "round_prefer_ceil": lambda at: math.floor(at + HALF),
}


@pytest.mark.parametrize("mapping", POSITIONS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_resize_to_a_size_picks_the_pixel_of_exact_arithmetic(tmp_path, mapping, rounding):
    modes = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}

    def expected(old, new):
        picked = (ROUNDINGS[rounding](POSITIONS[mapping](i, old, new)) for i in range(new))
        return [min(max(each, 0), old - 1) for each in picked]

    b = OnnxBuilder(19)
    sizes = b.Shape(b.input("like", "new"))
    free = primserve.load(b.save(tmp_path, b.Resize(b.input("x", "old"), "", "", sizes, **modes)))
    for old, new in itertools.permutations([1, 2, 3, 6, 7, 9, 14, 20, 21, 26, 28, 36, 39], 2):
        (found,) = free.run({"x": np.arange(old), "like": np.zeros(new)}).values()
        assert found.tolist() == expected(old, new), (old, new)
    for old, new in ((20, 6), (14, 2), (26, 28), (7, 49)):
        b = OnnxBuilder(19)
        path = b.save(tmp_path, b.Resize(b.input("x", 1, 1, old), "", "", [1, 1, new], **modes))
        (found,) = primserve.load(path).run({"x": [[range(old)]]}).values()
        assert found.ravel().tolist() == expected(old, new), (old, new)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_symmetric_nearest_resize_by_a_scale_that_gives_no_whole_size(tmp_path, rounding):
    """Each position is a whole number, which ONNX Runtime misses by a rounding error."""
    modes = {"coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": rounding}
    found = run_onnx(
        tmp_path, lambda b, x: b.Resize(x, "", np.float32([0.5]), **modes), 19, x=np.arange(33)
    )
    assert found.tolist() == list(range(1, 33, 2))


@pytest.mark.parametrize(
    "mapping", ["asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"]
)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_resize_by_a_scale_matches_onnxruntime(tmp_path, mapping, rounding):
    scales = 0.3, 1 / 3, 0.5, 0.6, 0.75, 1.2, 1.4, 2, 2.0000002, 3

    def resize(b):
        modes = {"coordinate_transformation_mode": mapping, "nearest_mode": rounding}
        return [
            b.Resize(np.float32([[range(old)]]), "", np.float32([1, 1, scale]), **modes)
            for old in (10, 20, 33)
            for scale in scales
        ]

    check_onnx(tmp_path, resize, 19, 0)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (3, 2), (3, 4), (1, 3)])
def test_ceil_mode_applies_under_valid_padding(tmp_path, operator, attributes, kernel, stride):
    window = {"kernel_shape": [kernel], "strides": [stride], "auto_pad": "VALID", "ceil_mode": 1}
    for length in range(3, 8):
        x = normal(1, 2, length)
        check_onnx(tmp_path, lambda b, x: getattr(b, operator)(x, **window, **attributes), 19, x=x)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("kernel", [1, 2, 3, 4])
@pytest.mark.parametrize("extra", [0, 1])
def test_same_transposed_convolution_with_a_long_stride(tmp_path, auto_pad, kernel, extra):
    window = {"strides": [3], "output_padding": [extra], "auto_pad": auto_pad}
    check_onnx(
        tmp_path,
        lambda b, x: b.ConvTranspose(x, b.weight(2, 3, kernel), b.weight(3), **window),
        x=normal(1, 2, 4),
    )


def test_resizing_an_empty_batch(tmp_path):
    def resize(b, x):
        return b.Resize(x, "", "", b.Concat(b.Shape(x, end=1), [5], axis=0))

    assert run_onnx(tmp_path, resize, x=normal(0, 3)).shape == (0, 5)
