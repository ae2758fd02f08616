"""The operators that read or write images by position, on seeded cases against ONNX Runtime."""

import numpy as np
import pytest

import primserve
from tests.support import check_onnx, normal, run_onnx


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(tmp_path, mode, padding):
    """Coordinates in eighths fall on ties and on the edges."""

    def sample(b, x, grid):
        return [
            b.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=c) for c in (0, 1)
        ]

    for image in [(4, 5), (1, 2)] + [(3, 2, 4)] * (mode != "cubic"):
        grid = np.round(normal(2, *[6] * len(image), len(image)) * 12) / 8
        check_onnx(tmp_path, sample, 20, x=normal(2, 19, *image), grid=grid)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("sizes", [(4, 7), (5, 2, 6)])
def test_affine_grid(tmp_path, corners, sizes):
    inputs = {"theta": normal(8, len(sizes), len(sizes) + 1), "x": normal(8, 1, *sizes)}

    def grid(b, theta, x):
        return b.AffineGrid(theta, b.Shape(x), align_corners=corners)

    check_onnx(tmp_path, grid, 20, **inputs)


def test_a_grid_of_special_values(tmp_path):
    grid = np.float32([[[[np.nan, 0], [np.inf, 0], [0, -3e38], [0, 0]]]])
    x = np.float32([[[[1, 2, 3]]]])
    for padding, expected in (("zeros", [np.nan, 0, 0, 2]), ("border", [np.nan, 3, 2, 2])):
        found = run_onnx(
            tmp_path,
            lambda b, *x, padding=padding: b.GridSample(*x, padding_mode=padding),
            x=x,
            grid=grid,
        )
        np.testing.assert_array_equal(found.ravel(), expected)


def regions(count):
    """Some are tiny, some reach far outside the image, and some are inside out."""
    starts = normal(count, 2) * 10 + 8
    return np.hstack([starts, starts + np.sinh(normal(count, 2, seed=1) * 1.5 + 2)])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("mapping", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("count", [0, 60])
def test_roi_align(tmp_path, mode, mapping, count):
    modes = {"mode": mode, "coordinate_transformation_mode": mapping, "spatial_scale": 0.5}

    def align(b, *inputs):
        bins = {"output_height": 2, "output_width": 3}
        return [b.RoiAlign(*inputs, sampling_ratio=ratio, **bins, **modes) for ratio in (0, 2, 5)]

    rois = regions(count)
    rois[:, 2:] = np.maximum(rois[:, 2:], rois[:, :2] + 0.1)
    rois[:1] = [-200, -300, 250, 400]
    check_onnx(tmp_path, align, x=normal(2, 19, 9, 11), rois=rois, images=np.arange(count) % 2)


def test_a_huge_region_costs_no_more_than_the_image(tmp_path):
    """It has 10^14 samples, and the 6 x 6 that lie within a pixel of the image are all 1."""
    x, rois = np.ones((1, 1, 4, 4), np.float32), np.float32([[-5e6, -5e6, 5e6, 5e6]])
    found = run_onnx(tmp_path, lambda b, x, rois: b.RoiAlign(x, rois, [0]), x=x, rois=rois)
    assert found.item() * 1e14 == pytest.approx(36)


def test_bad_regions_are_refused(tmp_path):
    inputs = {"x": normal(2, 1, 3, 3), "rois": regions(1)}
    with pytest.raises(primserve.InputError, match="image 2 of a batch of 2"):
        run_onnx(tmp_path, lambda b, *x: b.RoiAlign(*x, [2]), **inputs)
    with pytest.raises(primserve.ModelError, match="sampling_ratio"):
        run_onnx(tmp_path, lambda b, *x: b.RoiAlign(*x, [0], sampling_ratio=10**6), **inputs)


def test_max_roi_pool(tmp_path):
    rois = np.hstack([np.arange(60, dtype=np.float32)[:, None] % 2, regions(60)])
    check_onnx(
        tmp_path,
        lambda b, *x: b.MaxRoiPool(*x, pooled_shape=[2, 3], spatial_scale=0.5),
        x=normal(2, 4, 9, 11),
        rois=rois,
    )


WINDOWS = [
    {"kernel_shape": [2, 2], "strides": [2, 2]},
    {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2]},
    {"kernel_shape": [3, 3], "strides": [2, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2], "strides": [3], "dilations": [2], "ceil_mode": 1},
    {"kernel_shape": [2, 3, 2], "auto_pad": "SAME_LOWER"},
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_pooling_with_indices_and_norms(tmp_path, window):
    def pool(b, x):
        return [
            *(
                y
                for order in (0, 1)
                for y in b.MaxPool(x, storage_order=order, outputs=2, **window)
            ),
            *(b.LpPool(x, p=p, **window) for p in (1, 2, 3)),
            b.GlobalLpPool(x, p=3),
        ]

    x = np.round(normal(2, 3, *[8, 7, 5][: len(window["kernel_shape"])]))
    check_onnx(tmp_path, pool, 19, x=x)


def test_a_dilated_average_is_refused_only_where_libraries_disagree(tmp_path):
    def pool(b, x):
        return b.AveragePool(x, count_include_pad=1, **WINDOWS[3])

    for length in (6, 9):
        check_onnx(tmp_path, pool, 19, x=normal(1, 2, length))
    with pytest.raises(primserve.InputError, match="count_include_pad"):
        run_onnx(tmp_path, pool, 19, x=normal(1, 2, 8))


def test_unpooling(tmp_path):
    def unpool(b, x):
        window = {"kernel_shape": [2, 2], "strides": [2, 2]}
        return b.MaxUnpool(*b.MaxPool(x, outputs=2, **window), b.Shape(x), **window)

    check_onnx(tmp_path, unpool, x=normal(2, 3, 6, 8))


@pytest.mark.parametrize(
    ("image", "block", "window", "count"),
    [
        ([5], [2], {}, 4),
        ([6, 7], [3, 2], {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2]}, 24),
        ([3, 4, 2], [2, 2, 1], {}, 12),
    ],
)
def test_columns_to_image(tmp_path, image, block, window, count):
    x = normal(2, 3 * np.prod(block), count)
    check_onnx(tmp_path, lambda b, x: b.Col2Im(x, image, block, **window), 18, x=x)


@pytest.mark.parametrize(("groups", "sets"), [(1, 1), (2, 3)])
def test_deformable_convolution(tmp_path, groups, sets):
    window = {"strides": [2, 1], "pads": [1, 0, 1, 0], "dilations": [1, 2]}

    def convolve(b, x, offsets, mask):
        inputs = x, b.weight(4, 6 // groups, 3, 2), offsets, b.weight(4), mask
        return [
            b.DeformConv(*inputs[:n], group=groups, offset_group=sets, **window) for n in (3, 5)
        ]

    offsets, mask = normal(2, sets * 12, 4, 7) * 2, normal(2, sets * 6, 4, 7)
    check_onnx(tmp_path, convolve, 19, x=normal(2, 6, 8, 9), offsets=offsets, mask=mask)


def test_batch_normalisation_in_training_mode(tmp_path):
    def normalise(b, x):
        statistics = b.weight(3), b.weight(3) ** 2
        options = {"training_mode": 1, "momentum": 0.8, "outputs": 3}
        return b.BatchNormalization(x, b.weight(3), b.weight(3), *statistics, **options)

    def by_outputs(b, x):
        return b.BatchNormalization(x, *(b.weight(3) ** 2 for _ in range(4)), outputs=5)[:3]

    check_onnx(tmp_path, normalise, x=normal(2, 3, 4, 5))
    check_onnx(tmp_path, by_outputs, 13, x=normal(2, 3, 4, 5))
    with pytest.raises(primserve.ModelError, match="only training"):
        run_onnx(tmp_path, by_outputs, 15, x=normal(2, 3, 4, 5))


MAPPINGS = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
FILTERS = [{"mode": "nearest"}] + [
    {"mode": mode, "antialias": antialias} for mode in ("linear", "cubic") for antialias in (0, 1)
]


@pytest.mark.parametrize("method", FILTERS, ids=str)
@pytest.mark.parametrize("mapping", MAPPINGS)
def test_resizing_free_sizes_by_any_scale(tmp_path, method, mapping):
    """In f32, 10 times 0.7 is 7, though 0.7 is a little less."""

    def resize(b, x, scales):
        options = method | {"coordinate_transformation_mode": mapping}
        return [b.Resize(x, "", each, **options) for each in (scales, np.float32([1, 1, 0.7, 1.3]))]

    check_onnx(tmp_path, resize, 19, x=normal(2, 3, 10, 17), scales=np.float32([1, 1, 2.2, 0.3]))


@pytest.mark.parametrize("length", [300, 899, 900, 30_000])
def test_shrinking_a_signal_300_times(tmp_path, length):
    scales = np.float32([1, 1, 1 / 300])
    check_onnx(
        tmp_path, lambda b, x: b.Resize(x, "", scales, mode="linear"), x=normal(1, 9, length)
    )


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_resizing_to_sizes_that_the_run_gives(tmp_path, policy):
    def resize(b, x, sizes):
        sizes = b.Reshape(sizes, [2])
        options = {"axes": [2, 3], "keep_aspect_ratio_policy": policy}
        return [b.Resize(x, "", "", sizes, **options, **each) for each in FILTERS]

    check_onnx(tmp_path, resize, 19, x=normal(1, 3, 11, 300), sizes=np.array([5, 47]))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_crop_and_resize(tmp_path, mode):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}

    def crop(b, x, roi):
        return [b.Resize(x, roi, "", [2, 3, h, 6], mode=mode, **options) for h in (1, 4)]

    roi = np.float32([0, 0, 0.15, -0.2, 1, 1, 1.3, 0.9])
    check_onnx(tmp_path, crop, 19, x=normal(2, 3, 7, 9), roi=roi)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_resizing_integers(tmp_path, dtype):
    x = np.random.default_rng(0).integers(-128, 128, (2, 3, 5, 6)).astype(dtype)
    scales = np.float32([1, 1, 2, 4])
    check_onnx(tmp_path, lambda b, x: b.Resize(x, "", scales, mode="linear"), x=x)
    flat = np.full_like(x, 101)
    found = run_onnx(
        tmp_path, lambda b, x: b.Resize(x, "", "", [2, 3, 7, 11], mode="linear"), x=flat
    )
    assert (found == 101).all()


def test_a_nan_stays_in_its_own_image_whatever_the_scales(tmp_path):
    x, scales = np.float32([[[1, 3]], [[np.nan, np.inf]]]), np.float32([1, 1, 2])
    found = run_onnx(tmp_path, lambda b, x, s: b.Resize(x, "", s, mode="linear"), x=x, s=scales)
    assert found[0].tolist() == [[1, 1.5, 2.5, 3]]
    found = run_onnx(tmp_path, lambda b, x: b.Resize(x, "", "", [2, 1, 4], mode="linear"), x=x)
    assert found[0].tolist() == [[1, 1.5, 2.5, 3]]
    found = run_onnx(
        tmp_path,
        lambda b, x: b.Resize(x, "", "", [1, 1, 2], mode="linear"),
        x=x[[0, 0]] * np.float32([[[1]], [[3]]]),
    )
    assert found.tolist() == [[[2, 6]]]


@pytest.mark.parametrize("scale", [0, -1, np.nan, 1e12, np.inf])
def test_a_bad_scale_in_a_run_is_refused(tmp_path, scale):
    with pytest.raises(primserve.InputError):
        run_onnx(tmp_path, lambda b, x, s: b.Resize(x, "", s), x=normal(5), s=np.float32([scale]))


MILLION = 10**6


@pytest.mark.parametrize(
    "compute",
    [
        lambda b, x: b.RoiAlign(x, regions(1), [0], output_height=MILLION, output_width=MILLION),
        lambda b, x: b.MaxPool(x, kernel_shape=[MILLION] * 2, pads=[MILLION - 1] * 4, outputs=2)[1],
        lambda b, x: b.MaxUnpool(x, b.Cast(x, to=7), kernel_shape=[MILLION] * 2),
        lambda b, x: b.Col2Im(
            b.Reshape(x, [1, 4, 1]), [MILLION] * 2, [1, 1], strides=[MILLION] * 2
        ),
        lambda b, x: b.Resize(x, "", np.float32([1, 1, 1e8, 1e8]), mode="cubic"),
        lambda b, x: b.MelWeightMatrix(MILLION, MILLION, 8000, 0.0, 4000.0),
    ],
)
def test_a_size_that_explodes_is_refused(tmp_path, compute):
    with pytest.raises(primserve.Error, match=r"too large|too much memory"):
        run_onnx(tmp_path, compute, 19, x=normal(1, 1, 2, 2))
