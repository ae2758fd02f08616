"""Images in Python. test_beside_transformers.py holds each processor's class to the library's."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import primserve
from primserve import InputError, ModelError
from primserve.tasks.images import ImagePreparer
from tests.checkpoints import WIDTH, edit_json, write_checkpoint, write_json
from tests.support import assert_close
from tests.tasks.support import noise, saved

PHOTO = noise(50, 40)


def preparer(folder, kind="ViTImageProcessor", **settings):
    write_json(folder / "preprocessor_config.json", {"image_processor_type": kind} | settings)
    return ImagePreparer(folder)


def pixels(preparer, image):
    return preparer.example(image, "it").values.transpose(1, 2, 0)


@pytest.fixture
def as_is(tmp_path):
    return preparer(tmp_path, do_resize=False, do_rescale=False, do_normalize=False)


def png_header(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT")


@pytest.mark.parametrize("architecture", ["ViT", "ResNet"])
def test_an_image_is_classified_from_its_bytes_its_path_or_itself(tmp_path, architecture):
    labels = ["ant", "bee", "cat"]
    folder = write_checkpoint(tmp_path, f"{architecture}ForImageClassification", labels=labels)
    model, others = primserve.load(folder), [noise(33, 70, seed) for seed in range(3)]
    PHOTO.save(path := tmp_path / "photo.png")
    images = [PHOTO, *others, PHOTO, PHOTO]
    values = np.float32([each.resize((32, 32), Image.Resampling.BILINEAR) for each in images])
    expected = model.run({"pixel_values": values.transpose(0, 3, 1, 2) / 127.5 - 1})["scores"]
    found = model.classify([path.read_bytes(), *others, path, PHOTO])
    for row, result in zip(expected, found, strict=True):
        assert [each["label"] for each in result] == [labels[i] for i in np.argsort(-row)]
        assert_close(np.float32([each["score"] for each in result]), np.sort(row)[::-1])
    assert model.classify(path, top_k=1)[0]["label"] == found[0][0]["label"]
    with pytest.raises(InputError, match=r"takes images, .* but got a text"):
        model.classify("photo.png")


def test_a_model_without_a_head_embeds_images(tmp_path):
    model = primserve.load(write_checkpoint(tmp_path, "ViTModel"))
    image = noise(32, 32)
    expected = model.run({"pixel_values": np.float32([image]).transpose(0, 3, 1, 2) / 127.5 - 1})
    assert model.task.dimensions == WIDTH
    assert_close(model.embed([image]), expected["image_embedding"])


def test_shrinking_averages_all_the_pixels(tmp_path):
    """Sampling four neighbours would leave the noise's deviation near 37."""
    small = pixels(
        preparer(tmp_path, size=8, do_rescale=False, do_normalize=False), noise(400, 400)
    )
    assert np.abs(small - 127.5).max() < 8


def test_the_long_side_and_the_crops_offset_are_rounded_down(tmp_path):
    settings = {"size": {"shortest_edge": 14}, "do_center_crop": True, "crop_size": 10}
    found = pixels(preparer(tmp_path, **settings, image_mean=[0, 1, 2], image_std=4), PHOTO)
    resized = np.float32(PHOTO.resize((17, 14), Image.Resampling.BILINEAR))
    assert_close(found, np.float32((resized[2:12, 3:13] / 255 - [0, 1, 2]) / 4))


def test_the_processors_own_file_wins(tmp_path):
    own = {"image_processor_type": "ViTImageProcessorFast", "size": [6, 9]}
    write_json(tmp_path / "processor_config.json", {"image_processor": own})
    assert pixels(preparer(tmp_path, size=20), PHOTO).shape == (6, 9, 3)


def test_a_photo_is_turned_as_its_exif_says_and_the_callers_own_is_left_alone(as_is, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    PHOTO.save(path := tmp_path / "photo.png", exif=exif)
    with Image.open(path) as opened:
        for source in (path, opened):
            assert np.array_equal(pixels(as_is, source), np.rot90(PHOTO, -1))
        assert opened.size == PHOTO.size


def test_damaged_exif_does_not_lose_a_sound_image(as_is):
    assert np.array_equal(pixels(as_is, saved(PHOTO, exif=b"Exif\0\0rubbish")), PHOTO)


def test_every_everyday_mode_and_format_gives_its_colours(as_is):
    colours, grey = np.asarray(PHOTO), np.asarray(PHOTO)[..., 0]
    greys, palette = np.dstack([grey] * 3), PHOTO.quantize(16)
    looked_up = np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]
    for data, expected in [
        (saved(PHOTO, "BMP"), colours),
        (saved(PHOTO, "WEBP", lossless=True), colours),
        (saved(Image.fromarray(np.dstack([colours, grey]))), colours),
        (saved(Image.fromarray(grey)), greys),
        (saved(Image.fromarray(np.dstack([grey, ~grey]))), greys),
        (saved(Image.fromarray(grey > 99)), (greys > 99) * 255),
        (saved(Image.fromarray(grey.astype(np.uint16) * 257)), greys),
        (saved(palette, transparency=bytes(range(16))), looked_up),
        (saved(palette, "GIF", save_all=True, append_images=[noise(50, 40, 1)]), looked_up),
    ]:
        assert np.array_equal(pixels(as_is, data), expected)
    cyan = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")
    assert np.abs(pixels(as_is, cyan) - [0, 255, 255]).max() <= 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is not a JPEG, PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not a JPEG, PNG"),
        (saved(PHOTO)[:3000], "cannot read it: .*truncated"),
        (saved(PHOTO, "JPEG")[:900], "cannot read it: .*truncated"),
        (png_header(12_000, 12_000), "than the limit of 134217728"),
        (png_header(2**20, 2**20), "than the limit of 134217728"),
        (png_header(1, 60_000), "once resized, has 224 x 13440000 pixels"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        preparer(tmp_path, "CLIPImageProcessor").example(data, "it")


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_damaged_image_gives_pixels_or_an_input_error(tmp_path, form):
    prepare, random, refused = preparer(tmp_path, size=8), np.random.default_rng(0), 0
    for _ in range(60):
        data = np.frombuffer(saved(noise(9, 7), form), np.uint8).copy()
        data[random.integers(0, len(data), 3)] = random.integers(0, 8, 3)
        try:
            assert pixels(prepare, data.tobytes()).shape == (8, 8, 3)
        except InputError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "'DonutImageProcessor' is not supported"),
        ({"size": {"shortest_edge": 32, "longest_edge": 64}}, "longest_edge"),
        ({"do_pad": True}, "do_pad"),
        ({"resample": "best"}, "resample"),
        ({"image_std": [1, 0, 1]}, "image_std"),
    ],
)
def test_a_setting_that_we_cannot_follow_is_refused_by_name(tmp_path, settings, message):
    folder = write_checkpoint(tmp_path, "ViTForImageClassification")
    edit_json(folder / "preprocessor_config.json", **settings)
    with pytest.raises(ModelError, match=f"preprocessor_config.json: .*{message}"):
        primserve.load(folder)
