"""How a folder says that its images are resized, cropped and normalised."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, FiniteFloat, TypeAdapter

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.checkpoint.settings import Settings, read_settings
from primserve.formats.checkpoint.task import read_config
from primserve.formats.network_schema import validate
from primserve.graph.graph import blame

_BILINEAR, _BICUBIC = 2, 3

_Pixels = Annotated[int, Field(gt=0, le=2**14)]
_Size = _Pixels | tuple[_Pixels, _Pixels] | dict[str, _Pixels | None]
_PerChannel = FiniteFloat | tuple[FiniteFloat] | tuple[FiniteFloat, FiniteFloat, FiniteFloat]


class _File(Settings):
    """The defaults are those of ViT's image processor."""

    do_resize: bool = True
    size: _Size = 224
    # Whether a bare number for `size` is both sides, or the shorter one.
    default_to_square: bool = True
    resample: Annotated[int, Field(ge=0, le=5)] = _BILINEAR
    do_center_crop: bool = False
    crop_size: _Size = 224
    crop_pct: Annotated[float, Field(ge=0.1, le=10)] = 0.875
    do_rescale: bool = True
    rescale_factor: FiniteFloat = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool = True
    image_mean: _PerChannel = 0.5
    image_std: _PerChannel = 0.5
    include_top: bool = True
    do_flip_channel_order: bool = True
    do_pad: bool = False


_FILE = TypeAdapter(_File)

_CROPPING = {"default_to_square": False, "do_center_crop": True}
_CLIP = _CROPPING | {
    "resample": _BICUBIC,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# Each class of image processor that we follow, with what its defaults change.
_CLASSES: dict[str, dict[str, Any]] = {
    "vit": {},
    "beit": {"resample": _BICUBIC},
    "bit": _CLIP,
    "clip": _CLIP,
    "convnext": {"resample": _BICUBIC, "size": 384, "default_to_square": False},
    "deit": {"resample": _BICUBIC, "size": 256, "do_center_crop": True},
    "efficientnet": {"resample": _BICUBIC, "size": 346, "crop_size": 289},
    "mobilenetv1": _CROPPING | {"size": 256},
    "mobilenetv2": _CROPPING | {"size": 256},
    "mobilevit": _CROPPING | {"resample": _BICUBIC, "crop_size": 256},
    "siglip": {"resample": _BICUBIC, "size": (224, 224), "default_to_square": False},
}
# The class for a model whose settings name none, where that is not the model's own.
_CLASS_OF_MODEL = {
    **dict.fromkeys(("resnet", "regnet", "convnextv2", "cvt"), "convnext"),
    **dict.fromkeys(("swin", "swinv2", "vitmae", "vitmsn"), "vit"),
    "dinov2": "bit",
}
_CLASS_SUFFIXES = ("Fast", "Pil", "ImageProcessor", "FeatureExtractor")

# From this size on, ConvNeXt's processor squashes an image and does not crop it.
_CONVNEXT_SQUASHES_FROM = 384


class ImageSettings(NamedTuple):
    """Sizes are (height, width), and a bare number is the shorter side."""

    resize: int | tuple[int, int] | None
    resample: int
    crops: list[tuple[int, int]]
    # A value becomes (value * scale - mean) / std.
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool


def _size(size: _Size, is_square: bool, name: str) -> int | tuple[int, int]:
    if not isinstance(size, dict):
        return (size, size) if isinstance(size, int) and is_square else size
    match {key: value for key, value in size.items() if value is not None}:
        case {"height": height, "width": width, **rest} if not rest:
            return height, width
        case {"shortest_edge": shorter, **rest} if not rest:
            return shorter
    raise UnsupportedError(f"{name}: expected height and width, or shortest_edge, got {size}")


def _per_channel(values: _PerChannel) -> tuple[float, ...]:
    return (values * 3)[:3] if isinstance(values, tuple) else (values,) * 3


def _family(settings: dict[str, Any], folder: Path) -> str:
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    short = str(name or read_config(folder).model_type)
    for suffix in _CLASS_SUFFIXES:
        short = short.removesuffix(suffix)
    family = short.lower().replace("_", "")
    if (family := _CLASS_OF_MODEL.get(family, family)) not in _CLASSES:
        raise UnsupportedError(f"the image processor {name or short!r} is not supported")
    return family


def _interpret(family: str, file: _File) -> ImageSettings:
    if file.do_pad:
        raise UnsupportedError("the setting 'do_pad' is not supported")
    resize = _size(file.size, file.default_to_square, "size") if file.do_resize else None
    crops = []
    if family == "convnext" and resize:
        if not isinstance(resize, int):
            raise ModelError(f"size: expected shortest_edge, got {file.size}")
        crops = [(resize, resize)] if resize < _CONVNEXT_SQUASHES_FROM else []
        resize = int(resize / file.crop_pct) if crops else (resize, resize)
    if file.do_center_crop:
        if isinstance(crop := _size(file.crop_size, True, "crop_size"), int):
            raise ModelError(f"crop_size: expected height and width, got {file.crop_size}")
        crops.append(crop)
    normalizes = file.do_normalize and family != "mobilevit"
    mean = _per_channel(file.image_mean if normalizes else 0)
    std = _per_channel(file.image_std if normalizes else 1)
    if family == "efficientnet":
        mean = tuple(each + (file.rescale_offset and file.do_rescale) for each in mean)
        again = _per_channel(file.image_std if file.include_top else 1)
        std = tuple(a * b for a, b in zip(std, again, strict=True))
    if 0 in std:
        raise ModelError(f"image_std: expected no zero, got {file.image_std}")
    scale = file.rescale_factor if file.do_rescale else 1
    is_bgr = family == "mobilevit" and file.do_flip_channel_order
    return ImageSettings(resize, file.resample, crops, scale, mean, std, is_bgr)


def read_image_settings(folder: Path) -> ImageSettings:
    name = "processor_config.json"
    settings = read_settings(folder, name, dict[str, Any], missing={}).get("image_processor")
    if not isinstance(settings, dict):
        settings = read_settings(folder, name := "preprocessor_config.json", dict[str, Any])
    with blame(name):
        family = _family(settings, folder)
        given = {key: value for key, value in settings.items() if value is not None}
        return _interpret(family, validate(_FILE, _CLASSES[family] | given))
