"""The library's forward operations. Each returns its best primitive.

Tensor parameters are named after their roles, and dilations count as in the C API: 0 is dense.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from primserve.native.engine import Engine
from primserve.native.library import PrimitiveError, check, constant, create, ffi, lib
from primserve.native.memory import MemoryDesc
from primserve.native.primitive import PostOp, PostOps, Primitive

Extents = Sequence[int]

_INFERENCE: int = lib.ps_forward_inference
_ZEROS: int = lib.ps_padding_zero


@cache
def _desc_type(kind: str) -> Any:
    return ffi.typeof(f"ps_{kind}_desc_t *")


def _describe(kind: str, function: Any, *arguments: Any) -> Any:
    desc = ffi.new(_desc_type(kind))
    pointers = [
        ffi.NULL if each is None else each.pointer if isinstance(each, MemoryDesc) else each
        for each in arguments
    ]
    try:
        check(function(desc, *pointers))
    except OverflowError as error:
        raise PrimitiveError(f"a {kind} parameter is too large", "invalid_arguments") from error
    return desc


def _flags(**tensors: MemoryDesc | None) -> int:
    return sum(constant(f"use_{name}") for name, desc in tensors.items() if desc is not None)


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
    desc = _describe(
        "convolution", init, _INFERENCE, lib.ps_convolution_auto, *tensors, *window, _ZEROS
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
        engine, _describe("inner_product", init, _INFERENCE, src, weights, bias, dst)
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
    desc = _describe("matmul", lib.ps_matmul_desc_init, src, weights, bias, dst)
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
    desc = _describe("attention", lib.ps_attention_desc_init, constant(softmax), *tensors, scale)
    return Primitive.best(engine, desc, live_rows=live_rows)


def lrn(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    dst: MemoryDesc,
    size: int,
    alpha: float,
    beta: float,
    k: float,
) -> Primitive:
    init = lib.ps_lrn_forward_desc_init
    desc = _describe("lrn", init, _INFERENCE, constant(algorithm), src, size, alpha, beta, k)
    return Primitive.best(engine, desc)


def pooling(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    dst: MemoryDesc,
    kernel: Extents,
    strides: Extents,
    dilations: Extents,
    pads_begin: Extents,
    pads_end: Extents,
) -> Primitive:
    init = lib.ps_dilated_pooling_forward_desc_init
    window = (strides, kernel, dilations, pads_begin, pads_end)
    desc = _describe("pooling", init, _INFERENCE, constant(algorithm), src, dst, *window, _ZEROS)
    return Primitive.best(engine, desc)


def eltwise(engine: Engine, *, function: PostOp, src: MemoryDesc, dst: MemoryDesc) -> Primitive:
    """`dst` has the layout of `src`, as in softmax and the normalisations."""
    init, algorithm = lib.ps_eltwise_forward_desc_init, constant(function.algorithm)
    desc = _describe("eltwise", init, _INFERENCE, algorithm, src, function.alpha, function.beta)
    return Primitive.best(engine, desc)


def binary(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    src_1: MemoryDesc,
    dst: MemoryDesc,
    src_2: MemoryDesc | None = None,
    post_ops: PostOps = (),
) -> Primitive:
    if algorithm == "binary_select":
        desc = _describe("binary", lib.ps_select_desc_init, src, src_1, src_2, dst)
    else:
        desc = _describe("binary", lib.ps_binary_desc_init, constant(algorithm), src, src_1, dst)
    return Primitive.best(engine, desc, post_ops)


def softmax(
    engine: Engine, *, algorithm: str, src: MemoryDesc, dst: MemoryDesc, axis: int
) -> Primitive:
    init = lib.ps_softmax_forward_desc_init_v2
    return Primitive.best(
        engine, _describe("softmax", init, _INFERENCE, constant(algorithm), src, axis)
    )


def batch_normalization(
    engine: Engine,
    *,
    src: MemoryDesc,
    dst: MemoryDesc,
    mean: MemoryDesc | None = None,
    variance: MemoryDesc | None = None,
    scale: MemoryDesc | None = None,
    shift: MemoryDesc | None = None,
    epsilon: float,
) -> Primitive:
    init = lib.ps_batch_normalization_forward_desc_init
    flags = _flags(global_stats=mean, scale=scale, shift=shift)
    return Primitive.best(
        engine, _describe("batch_normalization", init, _INFERENCE, src, epsilon, flags)
    )


def layer_normalization(
    engine: Engine,
    *,
    src: MemoryDesc,
    dst: MemoryDesc,
    scale: MemoryDesc | None = None,
    shift: MemoryDesc | None = None,
    epsilon: float,
) -> Primitive:
    init, flags = lib.ps_layer_normalization_forward_desc_init, _flags(scale=scale, shift=shift)
    desc = _describe("layer_normalization", init, _INFERENCE, src, None, epsilon, flags)
    return Primitive.best(engine, desc)


def reduction(engine: Engine, *, algorithm: str, src: MemoryDesc, dst: MemoryDesc) -> Primitive:
    init = lib.ps_reduction_desc_init
    return Primitive.best(
        engine, _describe("reduction", init, constant(algorithm), src, dst, 0.0, 0.0)
    )


def prefix_sum(engine: Engine, *, src: MemoryDesc, dst: MemoryDesc, axis: int) -> Primitive:
    return Primitive.best(engine, _describe("prefix_sum", lib.ps_prefix_sum_desc_init, src, axis))


def gather(
    engine: Engine, *, src: MemoryDesc, src_1: MemoryDesc, dst: MemoryDesc, axis: int
) -> Primitive:
    return Primitive.best(
        engine, _describe("gather", lib.ps_gather_desc_init, src, src_1, dst, axis)
    )


def reorder(engine: Engine, *, src: MemoryDesc, dst: MemoryDesc) -> Primitive:
    function = lib.ps_reorder_primitive_desc_create
    return Primitive(create("primitive_desc", function, src.on(engine), dst.on(engine)))


def concat(engine: Engine, *, dst: MemoryDesc, axis: int, **inputs: MemoryDesc) -> Primitive:
    """The inputs are `input:0`, `input:1` and so on."""
    sources = [inputs[f"input:{index}"].on(engine) for index in range(len(inputs))]
    function = lib.ps_concat_primitive_desc_create
    return Primitive(create("primitive_desc", function, dst.pointer, len(sources), axis, sources))


def chain(engine: Engine, *, stages: Sequence[Primitive]) -> Primitive:
    function, descs = lib.ps_chain_primitive_desc_create, [stage.desc for stage in stages]
    return Primitive(create("primitive_desc", function, len(descs), descs))
