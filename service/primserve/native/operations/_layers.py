"""Activations, poolings and normalisations."""

from primserve.native.engine import Engine
from primserve.native.library import constant, lib
from primserve.native.memory import MemoryDesc
from primserve.native.operations._describe import INFERENCE, ZEROS, Extents, describe
from primserve.native.primitive import PostOp, Primitive

__all__ = ["batch_normalization", "eltwise", "layer_normalization", "lrn", "pooling", "softmax"]


def _flags(**tensors: MemoryDesc | None) -> int:
    return sum(constant(f"use_{name}") for name, desc in tensors.items() if desc is not None)


def eltwise(engine: Engine, *, function: PostOp, src: MemoryDesc, dst: MemoryDesc) -> Primitive:
    """`dst` has the layout of `src`, as in softmax and the normalisations."""
    init, algorithm = lib.ps_eltwise_forward_desc_init, constant(function.algorithm)
    desc = describe("eltwise", init, INFERENCE, algorithm, src, function.alpha, function.beta)
    return Primitive.best(engine, desc)


def softmax(
    engine: Engine, *, algorithm: str, src: MemoryDesc, dst: MemoryDesc, axis: int
) -> Primitive:
    init = lib.ps_softmax_forward_desc_init_v2
    return Primitive.best(
        engine, describe("softmax", init, INFERENCE, constant(algorithm), src, axis)
    )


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
    desc = describe("pooling", init, INFERENCE, constant(algorithm), src, dst, *window, ZEROS)
    return Primitive.best(engine, desc)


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
    desc = describe("lrn", init, INFERENCE, constant(algorithm), src, size, alpha, beta, k)
    return Primitive.best(engine, desc)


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
        engine, describe("batch_normalization", init, INFERENCE, src, epsilon, flags)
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
    desc = describe("layer_normalization", init, INFERENCE, src, None, epsilon, flags)
    return Primitive.best(engine, desc)
