"""Operations built on GEMM: convolution, inner product, matmul and attention."""

from collections.abc import Sequence
from typing import Any

from primserve.native.attributes import Attributes, PostOps
from primserve.native.engine import Engine
from primserve.native.library import constant, create, ffi, lib
from primserve.native.memory import MemoryDesc
from primserve.native.operations._describe import INFERENCE, ZEROS, Sizes, describe
from primserve.native.primitive import Primitive

__all__ = [
    "attention",
    "block_matmul",
    "chain",
    "convolution",
    "convolution_backward_data",
    "convolution_backward_weights",
    "deconvolution",
    "deconvolution_backward_data",
    "deconvolution_backward_weights",
    "embedding",
    "ggml_matmul",
    "inner_product",
    "inner_product_backward_data",
    "inner_product_backward_weights",
    "matmul",
    "rotary_embedding",
]


def _windowed(
    kind: str,
    direction: str,
    algorithm: str,
    tensors: Sequence[MemoryDesc | None],
    window: Sequence[Sizes],
) -> Any:
    init = getattr(lib, f"ps_dilated_{kind}_{direction}_desc_init")
    forward = [INFERENCE] if direction == "forward" else []
    return describe(kind, init, *forward, constant(algorithm), *tensors, *window, ZEROS)


def convolution(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    dst: MemoryDesc,
    bias: MemoryDesc | None = None,
    strides: Sizes,
    dilations: Sizes,
    pads_begin: Sizes,
    pads_end: Sizes,
    post_ops: PostOps = (),
    attributes: Attributes | None = None,
    algorithm: str = "convolution_auto",
) -> Primitive:
    tensors, window = (src, weights, bias, dst), (strides, dilations, pads_begin, pads_end)
    desc = _windowed("convolution", "forward", algorithm, tensors, window)
    return Primitive.best(engine, desc, post_ops, attributes=attributes)


def convolution_backward_data(
    engine: Engine,
    *,
    diff_src: MemoryDesc,
    weights: MemoryDesc,
    diff_dst: MemoryDesc,
    strides: Sizes,
    dilations: Sizes,
    pads_begin: Sizes,
    pads_end: Sizes,
    algorithm: str = "convolution_auto",
) -> Primitive:
    tensors, window = (diff_src, weights, diff_dst), (strides, dilations, pads_begin, pads_end)
    desc = _windowed("convolution", "backward_data", algorithm, tensors, window)
    return Primitive.best(engine, desc)


def convolution_backward_weights(
    engine: Engine,
    *,
    src: MemoryDesc,
    diff_weights: MemoryDesc,
    diff_dst: MemoryDesc,
    diff_bias: MemoryDesc | None = None,
    strides: Sizes,
    dilations: Sizes,
    pads_begin: Sizes,
    pads_end: Sizes,
    algorithm: str = "convolution_auto",
) -> Primitive:
    tensors, window = (
        (src, diff_weights, diff_bias, diff_dst),
        (strides, dilations, pads_begin, pads_end),
    )
    desc = _windowed("convolution", "backward_weights", algorithm, tensors, window)
    return Primitive.best(engine, desc)


def deconvolution(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    dst: MemoryDesc,
    bias: MemoryDesc | None = None,
    strides: Sizes,
    dilations: Sizes,
    pads_begin: Sizes,
    pads_end: Sizes,
    post_ops: PostOps = (),
    attributes: Attributes | None = None,
    algorithm: str = "deconvolution_direct",
) -> Primitive:
    """Weights are [groups,] outputs, inputs, kernel. Pads are cut from dst."""
    tensors, window = (src, weights, bias, dst), (strides, dilations, pads_begin, pads_end)
    desc = _windowed("deconvolution", "forward", algorithm, tensors, window)
    return Primitive.best(engine, desc, post_ops, attributes=attributes)


def deconvolution_backward_data(
    engine: Engine,
    *,
    diff_src: MemoryDesc,
    weights: MemoryDesc,
    diff_dst: MemoryDesc,
    strides: Sizes,
    dilations: Sizes,
    pads_begin: Sizes,
    pads_end: Sizes,
    algorithm: str = "deconvolution_direct",
) -> Primitive:
    tensors, window = (diff_src, weights, diff_dst), (strides, dilations, pads_begin, pads_end)
    desc = _windowed("deconvolution", "backward_data", algorithm, tensors, window)
    return Primitive.best(engine, desc)


def deconvolution_backward_weights(
    engine: Engine,
    *,
    src: MemoryDesc,
    diff_weights: MemoryDesc,
    diff_dst: MemoryDesc,
    diff_bias: MemoryDesc | None = None,
    strides: Sizes,
    dilations: Sizes,
    pads_begin: Sizes,
    pads_end: Sizes,
    algorithm: str = "deconvolution_direct",
) -> Primitive:
    tensors, window = (
        (src, diff_weights, diff_bias, diff_dst),
        (strides, dilations, pads_begin, pads_end),
    )
    desc = _windowed("deconvolution", "backward_weights", algorithm, tensors, window)
    return Primitive.best(engine, desc)


def inner_product(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    dst: MemoryDesc,
    bias: MemoryDesc | None = None,
    post_ops: PostOps = (),
    attributes: Attributes | None = None,
) -> Primitive:
    init = lib.ps_inner_product_forward_desc_init
    desc = describe("inner_product", init, INFERENCE, src, weights, bias, dst)
    return Primitive.best(engine, desc, post_ops, attributes=attributes)


def inner_product_backward_data(
    engine: Engine,
    *,
    diff_src: MemoryDesc,
    weights: MemoryDesc,
    diff_dst: MemoryDesc,
) -> Primitive:
    init = lib.ps_inner_product_backward_data_desc_init
    desc = describe("inner_product", init, diff_src, weights, diff_dst)
    return Primitive.best(engine, desc)


def inner_product_backward_weights(
    engine: Engine,
    *,
    src: MemoryDesc,
    diff_weights: MemoryDesc,
    diff_dst: MemoryDesc,
    diff_bias: MemoryDesc | None = None,
) -> Primitive:
    init = lib.ps_inner_product_backward_weights_desc_init
    desc = describe("inner_product", init, src, diff_weights, diff_bias, diff_dst)
    return Primitive.best(engine, desc)


def matmul(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    dst: MemoryDesc,
    bias: MemoryDesc | None = None,
    post_ops: PostOps = (),
    live_rows: MemoryDesc | None = None,
    attributes: Attributes | None = None,
) -> Primitive:
    desc = describe("matmul", lib.ps_matmul_desc_init, src, weights, bias, dst)
    return Primitive.best(engine, desc, post_ops, live_rows, attributes)


def block_matmul(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    dst: MemoryDesc,
    bias: MemoryDesc | None = None,
    bits: int,
    block_size: int,
    has_offsets: bool = False,
    int8_src: bool = False,
    post_ops: PostOps = (),
    live_rows: MemoryDesc | None = None,
) -> Primitive:
    """The weights are the s32 words that `ps_weight_blocks_t` describes."""
    blocks = ffi.new("ps_weight_blocks_t *", (bits, block_size, has_offsets, int8_src))
    init = lib.ps_block_matmul_desc_init
    desc = describe("block_matmul", init, src, weights, bias, dst, blocks)
    return Primitive.best(engine, desc, post_ops, live_rows)


def _ggml_type(name: str) -> int:
    return constant(f"ggml_{name.lower()}")


def ggml_matmul(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    dst: MemoryDesc,
    bias: MemoryDesc | None = None,
    ggml_type: str,
    gated: bool = False,
    post_ops: PostOps = (),
    live_rows: MemoryDesc | None = None,
) -> Primitive:
    """The weights are the s32 words that `ps_ggml_type_t` describes, for a type such as "Q4_K"."""
    init = lib.ps_ggml_matmul_desc_init
    desc = describe("block_matmul", init, src, weights, bias, dst, _ggml_type(ggml_type), gated)
    return Primitive.best(engine, desc, post_ops, live_rows)


def embedding(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    dst: MemoryDesc,
    ggml_type: str = "none",
) -> Primitive:
    """The columns of a matmul's weights that `src` names, in f32."""
    init = lib.ps_embedding_desc_init
    return Primitive.best(
        engine, describe("embedding", init, src, weights, dst, _ggml_type(ggml_type))
    )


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
    lengths: MemoryDesc | None = None,
    bias: MemoryDesc | None = None,
    past_lengths: MemoryDesc | None = None,
    page_tables: MemoryDesc | None = None,
    kv_cache: MemoryDesc | None = None,
    scale: float,
    softmax: str,
    mask_threshold: float | None = None,
    window: tuple[int, int] = (-1, -1),
) -> Primitive:
    """`bias` is by relative position. `window` counts the keys before and after a query's own."""
    tensors = (queries, keys, values, mask, live_keys, dst)
    desc = describe("attention", lib.ps_attention_desc_init, constant(softmax), *tensors, scale)
    if mask_threshold is not None:
        desc.mask_threshold = mask_threshold
    desc.window_left, desc.window_right = window
    optional = {
        "lengths_desc": lengths,
        "relative_bias_desc": bias,
        "past_lengths_desc": past_lengths,
        "page_tables_desc": page_tables,
        "kv_cache_desc": kv_cache,
    }
    for field, tensor in optional.items():
        if tensor is not None:
            setattr(desc, field, tensor.pointer[0])
    return Primitive.best(engine, desc, live_rows=live_rows)


def rotary_embedding(
    engine: Engine,
    *,
    src: MemoryDesc,
    src_1: MemoryDesc,
    src_2: MemoryDesc,
    dst: MemoryDesc,
    interleaved: bool,
) -> Primitive:
    """`src_1` holds the cosines, and `src_2` the sines in the same layout."""
    init = lib.ps_rotary_embedding_desc_init
    return Primitive.best(engine, describe("rotary_embedding", init, src, src_1, dst, interleaved))


def chain(engine: Engine, *, stages: Sequence[Primitive]) -> Primitive:
    function, descs = lib.ps_chain_primitive_desc_create, [stage.desc for stage in stages]
    return Primitive(create("primitive_desc", function, len(descs), descs))
