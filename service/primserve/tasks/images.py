"""Decodes an image with Pillow, and prepares its pixels as the model's folder says."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from primserve.errors import Error, InputError
from primserve.ledger import Charge, ledger
from primserve.native import Array
from primserve.tasks.batches import Example
from primserve.tasks.image_settings import read_image_settings
from primserve.tasks.requests import WrongTaskError

# Pillow knows dozens more, whose decoders are little used, and one of which starts a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")

# More than a phone's camera gives, at 108 million.
_MOST_PIXELS = 2**27
# Pillow keeps four bytes a pixel. Decoding, turning and converting may each hold a copy, and some
# decoders hold another.
_PIXEL_BYTES, _DECODED_COPIES = 4, 4

# In a batch's budget an image counts for its patches of 16 by 16, as in a vision transformer.
_PIXELS_PER_TOKEN = 256


def _check_size(width: int, height: int, what: str) -> None:
    if width * height > _MOST_PIXELS:
        raise InputError(
            f"{what} has {width} x {height} pixels, more than the limit of {_MOST_PIXELS}"
        )


@contextmanager
def _decoding(what: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InputError(f"{what} is not a JPEG, PNG, WebP, GIF or BMP image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{what} has more pixels than the limit of {_MOST_PIXELS}") from None
    except Error:
        raise
    except Exception as error:  # a decoder may raise anything on a damaged file
        raise InputError(f"cannot read {what}: {error or type(error).__name__}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    """Transparency is dropped, as in transformers' pipelines."""
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError(f"its mode {image.mode!r} has no fixed range; convert it to RGB")
    elif image.mode == "P":  # directly to RGB, one with transparency draws a warning
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Works in place."""
    # With damaged EXIF the pixels are still sound, and viewers show them as they lie.
    with suppress(SyntaxError, UserWarning):
        ImageOps.exif_transpose(image, in_place=True)
    return image


class ImagePreparer:
    def __init__(self, folder: Path) -> None:
        self._settings = settings = read_image_settings(folder)
        # What each of a channel's 256 values becomes.
        scaled = (np.arange(256) * settings.scale).astype(np.float32)
        mean, std = (np.array(each, np.float32)[:, None] for each in (settings.mean, settings.std))
        self._table = (scaled - mean) / std

    def example(self, source: object, what: str) -> Example:
        """From a file's bytes, its path, or a Pillow image. An animation gives its first frame."""
        with ExitStack() as stack, _decoding(what):
            if isinstance(source, Image.Image):
                image = source
            elif isinstance(source, bytes | bytearray | memoryview | os.PathLike):
                file = source if isinstance(source, os.PathLike) else io.BytesIO(source)
                image = stack.enter_context(Image.open(file, formats=_FORMATS))
            else:
                raise WrongTaskError(
                    f"{what}: the model takes images, as bytes, path objects or Pillow images, "
                    f"but got {'a text' if isinstance(source, str) else type(source).__name__}"
                )
            # So far only the header has been read.
            _check_size(*image.size, what)
            resized = self._resized_size(*image.size)
            _check_size(*resized, f"{what}, once resized,")
            held = _DECODED_COPIES * image.width * image.height + 2 * resized[0] * resized[1]
            with Charge(_PIXEL_BYTES * held):
                image.load()
                image = self._fit(_to_rgb(_upright(image.copy() if image is source else image)))
                count = image.width * image.height
                pixels = ledger.array(count * self._table[:, 0].nbytes, self._normalize, image)
        return Example(pixels, count // _PIXELS_PER_TOKEN + 1)

    def _resized_size(self, width: int, height: int) -> tuple[int, int]:
        match self._settings.resize:
            case int(shorter) if width <= height:
                return shorter, int(shorter * height / width)
            case int(shorter):
                return int(shorter * width / height), shorter
            case (new_height, new_width):
                return new_width, new_height
        return width, height

    def _fit(self, image: Image.Image) -> Image.Image:
        if self._settings.resize:
            image = image.resize(self._resized_size(*image.size), self._settings.resample)
        for height, width in self._settings.crops:
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return image

    def _normalize(self, image: Image.Image) -> Array:
        planes = [
            table.take(np.asarray(plane))
            for table, plane in zip(self._table, image.split(), strict=True)
        ]
        return np.stack(planes[::-1] if self._settings.is_bgr else planes)
