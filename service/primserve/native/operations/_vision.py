"""Operations that read images at given points and regions, or choose among boxes."""

from primserve.native.engine import Engine
from primserve.native.library import constant, lib
from primserve.native.memory import MemoryDesc
from primserve.native.operations._describe import describe
from primserve.native.primitive import Primitive

__all__ = ["grid_sample", "non_max_suppression", "roi_pooling"]


def grid_sample(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    src_1: MemoryDesc,
    dst: MemoryDesc,
    padding: str = "padding_zero",
    align_corners: bool = False,
) -> Primitive:
    """`src_1` holds the grid."""
    arguments = (constant(algorithm), src, src_1, dst, constant(padding), align_corners)
    return Primitive.best(engine, describe("grid_sample", lib.ps_grid_sample_desc_init, *arguments))


def roi_pooling(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    src_1: MemoryDesc,
    src_2: MemoryDesc,
    dst: MemoryDesc,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    half_pixel: bool = True,
) -> Primitive:
    """`src_1` holds the regions, and `src_2` the image of each."""
    init, tensors = lib.ps_roi_pooling_desc_init, (src, src_1, src_2, dst)
    sampling = (spatial_scale, sampling_ratio, half_pixel)
    return Primitive.best(
        engine, describe("roi_pooling", init, constant(algorithm), *tensors, *sampling)
    )


def non_max_suppression(
    engine: Engine,
    *,
    src: MemoryDesc,
    src_1: MemoryDesc,
    src_2: MemoryDesc,
    dst: MemoryDesc,
    centered: bool = False,
) -> Primitive:
    """`src` holds the boxes, `src_1` the scores, and `src_2` the two thresholds."""
    init = lib.ps_non_max_suppression_desc_init
    return Primitive.best(
        engine, describe("non_max_suppression", init, src, src_1, src_2, dst, centered)
    )
