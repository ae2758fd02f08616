"""Operations that come down to matrix products."""

from collections.abc import Sequence

from primserve.native.engine import Engine
from primserve.native.library import constant, create, lib
from primserve.native.memory import MemoryDesc
from primserve.native.operations._describe import INFERENCE, ZEROS, Extents, describe
from primserve.native.primitive import PostOps, Primitive

__all__ = ["attention", "chain", "convolution", "inner_product", "matmul"]


def convolution(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    dst: MemoryDesc,
    bias: MemoryDesc | None = None,
    strides: Extents,
    dilations: Extents,
    pads_begin: Extents,
    pads_end: Extents,
    post_ops: PostOps = (),
) -> Primitive:
    init = lib.ps_dilated_convolution_forward_desc_init
    tensors, window = (src, weights, bias, dst), (strides, dilations, pads_begin, pads_end)
    desc = describe(
        "convolution", init, INFERENCE, lib.ps_convolution_auto, *tensors, *window, ZEROS
    )
    return Primitive.best(engine, desc, post_ops)


def inner_product(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    dst: MemoryDesc,
    bias: MemoryDesc | None = None,
) -> Primitive:
    init = lib.ps_inner_product_forward_desc_init
    return Primitive.best(
        engine, describe("inner_product", init, INFERENCE, src, weights, bias, dst)
    )


def matmul(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    dst: MemoryDesc,
    bias: MemoryDesc | None = None,
    post_ops: PostOps = (),
    live_rows: MemoryDesc | None = None,
) -> Primitive:
    desc = describe("matmul", lib.ps_matmul_desc_init, src, weights, bias, dst)
    return Primitive.best(engine, desc, post_ops, live_rows)


def attention(
    engine: Engine,
    *,
    queries: MemoryDesc,
    keys: MemoryDesc,
    values: MemoryDesc,
    dst: MemoryDesc,
    mask: MemoryDesc | None = None,
    live_keys: MemoryDesc | None = None,
    live_rows: MemoryDesc | None = None,
    scale: float,
    softmax: str,
) -> Primitive:
    tensors = (queries, keys, values, mask, live_keys, dst)
    desc = describe("attention", lib.ps_attention_desc_init, constant(softmax), *tensors, scale)
    return Primitive.best(engine, desc, live_rows=live_rows)


def chain(engine: Engine, *, stages: Sequence[Primitive]) -> Primitive:
    function, descs = lib.ps_chain_primitive_desc_create, [stage.desc for stage in stages]
    return Primitive(create("primitive_desc", function, len(descs), descs))
