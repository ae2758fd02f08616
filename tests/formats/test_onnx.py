from functools import partial

import numpy as np
import pytest

import primserve
from primserve import formats
from primserve.formats.saving import write_network
from tests.architectures import TRANSFORMER_STYLES, convolutional, images, tokens, transformer
from tests.support import OnnxBuilder, assert_close, assert_matches_onnxruntime, normal

MODELS = {"convolutional": (convolutional, [images(1), images(3, 21, 40)])} | {
    f"{style}-{classify}": (
        partial(transformer, style=style, classify=classify),
        [tokens(1, 1), tokens(5, 13), tokens(6, 40)],
    )
    for style in TRANSFORMER_STYLES
    for classify in (False, True)
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_onnxruntime_and_survives_saving(tmp_path, name):
    build, samples = MODELS[name]
    path = build(tmp_path)
    model = primserve.load(path)
    saved = primserve.load(write_network(formats.read(path), tmp_path / "saved"))
    assert (saved.inputs, saved.outputs) == (model.inputs, model.outputs)
    for inputs in samples:
        assert_matches_onnxruntime(model, path, inputs)
        for output, array in saved.run(inputs).items():
            assert_close(array, model.run(inputs)[output], 0)
        assert not [s for s in model.profile(inputs, 1) if s.implementation.startswith("ref")]


def test_softmax_before_opset_13_takes_all_later_axes(tmp_path):
    b = OnnxBuilder(11)
    path = b.save(tmp_path, b.Softmax(b.input("x", "n", 3, 4)))
    assert_matches_onnxruntime(primserve.load(path), path, {"x": normal(2, 3, 4)})


@pytest.mark.parametrize("start", [0, 2, -1, -4, 9, -(2**62)])
@pytest.mark.parametrize("end", [0, 3, -2, 2**62, -(2**62), 2**63 - 1])
@pytest.mark.parametrize("step", [1, 2, -1])
def test_a_slice_of_a_free_axis_clamps_as_onnxruntime_does(tmp_path, start, end, step):
    b = OnnxBuilder()
    path = b.save(tmp_path, b.Slice(b.input("x", "n", 2), [start], [end], [0], [step]))
    model = primserve.load(path)
    for length in (1, 3, 6):
        assert_matches_onnxruntime(model, path, {"x": normal(length, 2)})


@pytest.mark.parametrize(
    ("index", "refused"),
    [
        (lambda b, n: b.Sub(3, n), []),
        (lambda b, n: b.Neg(b.Mod(b.Neg(n), 4)), []),
        (lambda b, n: b.Neg(n), [0]),
        (lambda b, n: b.Sub(n, 3), [0, 1, 2]),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("use", ["Identity", "Shape"])
@pytest.mark.parametrize("saves", range(3))
def test_a_bound_that_changes_its_sign_is_right_or_refused(
    tmp_path, index, refused, step, use, saves
):
    b = OnnxBuilder()
    x, bound = b.input("x", 7), index(b, b.Shape(b.input("like", "n")))
    slices = b.Slice(x, [1], bound, [0], [step]), b.Slice(x, bound, [5], [0], [step])
    path = saved = b.save(tmp_path, *map(getattr(b, use), slices))
    for count in range(saves):
        saved = write_network(formats.read(saved), tmp_path / str(count))
    model = primserve.load(saved)
    for length in range(12):
        inputs = {"x": normal(7), "like": normal(length)}
        if length in refused:
            with pytest.raises(primserve.InputError, match=f"with n = {length}"):
                model.run(inputs)
        else:
            assert_matches_onnxruntime(model, path, inputs, 0)


def test_a_node_that_no_output_needs_refuses_nothing(tmp_path):
    b = OnnxBuilder()
    x = b.input("x", "n")
    b.Slice(b.Abs(x), b.Sub(b.Shape(x), 3), [5], [0])
    path = b.save(tmp_path, b.Neg(x))
    assert_matches_onnxruntime(primserve.load(path), path, {"x": normal(2)}, 0)


def test_all_unsupported_operators_are_listed_at_once(tmp_path):
    b = OnnxBuilder()
    x = b.Mystery(b.Novel(b.Novel(b.input("x", 2, 2))), domain="com.example")
    with pytest.raises(primserve.UnsupportedError, match=r"Novel \(2\), com.example.Mystery \(1\)"):
        primserve.load(b.save(tmp_path, x))


def test_external_data_in_a_hub_cache(tmp_path):
    """There, the model and its data are both links into a folder of blobs."""
    b, blobs, snapshot = OnnxBuilder(), tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    x, w = normal(2, 80), normal(80, 70)
    b.save(blobs, b.MatMul(b.input("x", 2, 80), w), save_as_external_data=True, location="data")
    for name, blob in (("model.onnx", "1f"), ("data", "2e")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    assert_close(*primserve.load(snapshot).run({"x": x}).values(), x @ w)
    (blobs / "2e").write_bytes(bytes(100))
    with pytest.raises(primserve.ModelError, match="data is cut off"):
        primserve.load(snapshot)
    (blobs / "1f").write_bytes((blobs / "1f").read_bytes().replace(b"data", b"../x"))
    with pytest.raises(primserve.ModelError, match="outside the model's folder"):
        primserve.load(snapshot)


def test_a_cut_off_file(tmp_path):
    path = convolutional(tmp_path)
    whole = path.read_bytes()
    for length in (0, 1, 50, len(whole) // 2, len(whole) - 6, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(primserve.ModelError, match="cut off"):
            primserve.load(path)


@pytest.mark.parametrize(
    ("build", "inputs"), [(convolutional, images(1)), (transformer, tokens(2, 5))]
)
def test_damaged_files_give_only_our_errors(tmp_path, build, inputs):
    path = build(tmp_path)
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    structure = whole.index(b"test")  # the nodes lie before the graph's name
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[random.choice([random.integers(structure), -random.integers(150)])] = random.choice(
            [0, 1, 2, 3, 127, 255]
        )
        path.write_bytes(damaged)
        try:
            primserve.load(path).run(inputs)
        except primserve.Error:
            refused += 1
    assert refused > 75


@pytest.mark.parametrize("seed", range(24))
def test_transposed_convolution(tmp_path, seed):
    random, rank, groups = np.random.default_rng(seed), seed % 3 + 1, seed % 2 + 1
    kernel, strides, dilations = random.integers(1, [[5], [4], [3]], (3, rank)).tolist()
    window = {
        "strides": strides,
        "dilations": dilations,
        "pads": random.integers(0, 2, 2 * rank).tolist(),
    }
    b = OnnxBuilder()
    x, weights = b.input("x", "n", 4, *"hwd"[:rank]), b.weight(4, 3, *kernel)
    extra = random.integers(strides).tolist()
    y = b.ConvTranspose(
        x, weights, b.weight(3 * groups), group=groups, output_padding=extra, **window
    )
    path = b.save(tmp_path, y)
    assert_matches_onnxruntime(primserve.load(path), path, {"x": normal(2, 4, *[3, 5, 4][:rank])})


@pytest.mark.parametrize(
    "layer",
    [
        lambda b, x: b.Conv(
            b.Pad(x, [0, 0, 0, 2, 0, 0, 1, -1]), b.weight(3, 4, 3, 3), strides=[2, 1]
        ),
        lambda b, x: b.Conv(b.Pad(x, [0, 1, 1, 0, 0, 0, 1, 0], 2.0), b.weight(3, 5, 3, 3)),
        lambda b, x: b.Pad(x, [0, 0, 2, 1, 0, 0, 1, 3], mode="reflect"),
        lambda b, x: b.Resize(x, "", np.float32([1, 1, 2, 3])),
        lambda b, x: b.Resize(x, "", np.float32([1, 1, 1, 1.5]), mode="linear"),
        lambda b, x: b.GatherElements(x, b.ArgMax(x, axis=2), axis=2),
        lambda b, x: b.CumSum(b.Trilu(x), -2, reverse=1, exclusive=1),
        lambda b, x: b.Slice(x, [0], b.Min(b.Shape(x, start=2, end=3), [5]), [2]),
        lambda b, x: b.Tile(x, [2, 1, 1, 2]),
    ],
)
def test_operators_on_free_sizes_and_channels_last(tmp_path, layer):
    b = OnnxBuilder()
    path = b.save(tmp_path, layer(b, b.Conv(b.input("x", "n", 2, "h", 6), b.weight(4, 2, 1, 1))))
    for height in (3, 8):
        assert_matches_onnxruntime(primserve.load(path), path, {"x": normal(2, 2, height, 6)})


def test_an_index_outside_one_axis_does_not_reach_into_the_next(tmp_path):
    b = OnnxBuilder()
    path = b.save(tmp_path, b.GatherND(normal(3, 4), b.input("at", 2, dtype=np.int64)))
    with pytest.raises(primserve.InputError, match="index 5 is outside a table of 4"):
        primserve.load(path).run({"at": [0, 5]})


@pytest.mark.parametrize(("row_step", "column_step"), [("w", 1), (1, "h"), (1, 1), ("w", 0)])
def test_gathers_that_count_in_any_order(tmp_path, row_step, column_step):
    b = OnnxBuilder()
    x = b.input("x", "h", "w")
    sizes = {"h": b.Gather(b.Shape(x), 0), "w": b.Gather(b.Shape(x), 1)}
    rows = b.Mul(b.Unsqueeze(b.Range(0, sizes["h"], 1), [1]), sizes.get(row_step, row_step))
    columns = b.Mul(b.Range(0, sizes["w"], 1), sizes.get(column_step, column_step))
    path = b.save(tmp_path, b.Gather(b.Reshape(x, [-1]), b.Add(rows, columns)))
    assert_matches_onnxruntime(primserve.load(path), path, {"x": normal(3, 4)}, 0)
