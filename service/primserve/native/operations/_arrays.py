"""Arithmetic and indexing on whole arrays."""

from primserve.native.attributes import Attributes, PostOps
from primserve.native.engine import Engine
from primserve.native.library import constant, lib
from primserve.native.memory import MemoryDesc
from primserve.native.operations._describe import describe
from primserve.native.primitive import Primitive

__all__ = [
    "binary",
    "dynamic_quantization",
    "fft",
    "gather",
    "nonzero",
    "prefix_product",
    "prefix_sum",
    "random",
    "reduction",
    "scatter",
    "top_k",
]


def binary(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    src_1: MemoryDesc,
    dst: MemoryDesc,
    src_2: MemoryDesc | None = None,
    post_ops: PostOps = (),
    attributes: Attributes | None = None,
) -> Primitive:
    if algorithm == "binary_select":
        desc = describe("binary", lib.ps_select_desc_init, src, src_1, src_2, dst)
    else:
        desc = describe("binary", lib.ps_binary_desc_init, constant(algorithm), src, src_1, dst)
    return Primitive.best(engine, desc, post_ops, attributes=attributes)


def reduction(engine: Engine, *, algorithm: str, src: MemoryDesc, dst: MemoryDesc) -> Primitive:
    init = lib.ps_reduction_desc_init
    return Primitive.best(
        engine, describe("reduction", init, constant(algorithm), src, dst, 0.0, 0.0)
    )


def prefix_sum(engine: Engine, *, src: MemoryDesc, dst: MemoryDesc, axis: int) -> Primitive:
    return Primitive.best(engine, describe("prefix_sum", lib.ps_prefix_sum_desc_init, src, axis))


def prefix_product(engine: Engine, *, src: MemoryDesc, dst: MemoryDesc, axis: int) -> Primitive:
    init = lib.ps_prefix_product_desc_init
    return Primitive.best(engine, describe("prefix_sum", init, src, axis))


def fft(engine: Engine, *, src: MemoryDesc, dst: MemoryDesc, inverse: bool = False) -> Primitive:
    return Primitive.best(engine, describe("fft", lib.ps_fft_desc_init, src, inverse))


def nonzero(engine: Engine, *, src: MemoryDesc, dst: MemoryDesc, dst_1: MemoryDesc) -> Primitive:
    """`dst_1` receives the count."""
    return Primitive.best(engine, describe("nonzero", lib.ps_nonzero_desc_init, src, dst, dst_1))


def gather(
    engine: Engine, *, src: MemoryDesc, src_1: MemoryDesc, dst: MemoryDesc, axis: int
) -> Primitive:
    return Primitive.best(
        engine, describe("gather", lib.ps_gather_desc_init, src, src_1, dst, axis)
    )


def top_k(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    dst: MemoryDesc,
    dst_1: MemoryDesc,
    axis: int,
) -> Primitive:
    """`dst_1` receives the indices."""
    init = lib.ps_top_k_desc_init
    return Primitive.best(
        engine, describe("top_k", init, constant(algorithm), src, dst, dst_1, axis)
    )


def scatter(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    src_1: MemoryDesc,
    src_2: MemoryDesc,
    dst: MemoryDesc,
) -> Primitive:
    """`src_1` holds the indices, and `src_2` the updates."""
    init = lib.ps_scatter_desc_init
    return Primitive.best(engine, describe("scatter", init, constant(algorithm), src, src_1, src_2))


def random(engine: Engine, *, src: MemoryDesc, dst: MemoryDesc) -> Primitive:
    """`src` is the generator's state, one u64, which each execution advances in place."""
    return Primitive.best(engine, describe("random", lib.ps_random_desc_init, dst))


def dynamic_quantization(
    engine: Engine, *, src: MemoryDesc, dst: MemoryDesc, dst_1: MemoryDesc, dst_2: MemoryDesc
) -> Primitive:
    """`dst_1` receives the scales, and `dst_2`, which is u8 in their layout, the zero points."""
    init = lib.ps_dynamic_quantization_desc_init
    return Primitive.best(engine, describe("dynamic_quantization", init, src, dst, dst_1))
