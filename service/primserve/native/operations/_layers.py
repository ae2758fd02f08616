"""Activations, poolings, normalisations and resampling, forward and backward.

Except in pooling and resampling, `dst` has the layout of `src`, and `diff_src` that of `diff_dst`.
"""

from primserve.native.attributes import Attributes, PostOp
from primserve.native.engine import Engine
from primserve.native.library import PrimitiveError, constant, lib
from primserve.native.memory import MemoryDesc
from primserve.native.operations._describe import INFERENCE, ZEROS, Sizes, describe
from primserve.native.primitive import Primitive

__all__ = [
    "batch_normalization",
    "batch_normalization_backward",
    "eltwise",
    "eltwise_backward",
    "layer_normalization",
    "layer_normalization_backward",
    "lrn",
    "lrn_backward",
    "pooling",
    "pooling_backward",
    "prelu",
    "prelu_backward",
    "resampling",
    "resampling_backward",
    "softmax",
    "softmax_backward",
]

_FROM_DST = "_use_dst_for_bwd"


def _forward(training: bool) -> int:
    return constant("forward_training") if training else INFERENCE


def _backward(*weight_gradients: MemoryDesc | None) -> int:
    return constant("backward" if any(weight_gradients) else "backward_data")


def _flags(**tensors: MemoryDesc | None) -> int:
    return sum(constant(f"use_{name}") for name, desc in tensors.items() if desc is not None)


def eltwise(engine: Engine, *, function: PostOp, src: MemoryDesc, dst: MemoryDesc) -> Primitive:
    init, algorithm = lib.ps_eltwise_forward_desc_init, constant(function.algorithm)
    desc = describe("eltwise", init, INFERENCE, algorithm, src, function.alpha, function.beta)
    return Primitive.best(engine, desc)


def eltwise_backward(
    engine: Engine,
    *,
    function: PostOp,
    src: MemoryDesc | None = None,
    dst: MemoryDesc | None = None,
    diff_dst: MemoryDesc,
    diff_src: MemoryDesc,
) -> Primitive:
    """Takes `src`, or `dst` if the algorithm has a `_use_dst_for_bwd` form."""
    if (src is None) == (dst is None):
        raise PrimitiveError("eltwise_backward takes either src or dst", "invalid_arguments")
    name = function.algorithm.removesuffix(_FROM_DST) + (_FROM_DST if dst else "")
    if not hasattr(lib, f"ps_{name}"):
        raise PrimitiveError(f"there is no algorithm {name}", "invalid_arguments")
    init, parameters = lib.ps_eltwise_backward_desc_init, (function.alpha, function.beta)
    desc = describe("eltwise", init, constant(name), diff_dst, src or dst, *parameters)
    return Primitive.best(engine, desc)


def softmax(
    engine: Engine, *, algorithm: str, src: MemoryDesc, dst: MemoryDesc, axis: int
) -> Primitive:
    init = lib.ps_softmax_forward_desc_init_v2
    return Primitive.best(
        engine, describe("softmax", init, INFERENCE, constant(algorithm), src, axis)
    )


def softmax_backward(
    engine: Engine,
    *,
    algorithm: str,
    dst: MemoryDesc,
    diff_dst: MemoryDesc,
    diff_src: MemoryDesc,
    axis: int,
) -> Primitive:
    init = lib.ps_softmax_backward_desc_init_v2
    desc = describe("softmax", init, constant(algorithm), diff_dst, dst, axis)
    return Primitive.best(engine, desc)


def pooling(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    dst: MemoryDesc,
    kernel: Sizes,
    strides: Sizes,
    dilations: Sizes,
    pads_begin: Sizes,
    pads_end: Sizes,
    workspace: MemoryDesc | None = None,
    attributes: Attributes | None = None,
) -> Primitive:
    """With a `workspace`, max pooling records each maximum's row-major position in its window.

    The workspace has the shape of `dst` with channels last, in u8 up to 255 taps and else in s32.
    """
    init, kind = lib.ps_dilated_pooling_forward_desc_init, _forward(workspace is not None)
    window = (strides, kernel, dilations, pads_begin, pads_end)
    desc = describe("pooling", init, kind, constant(algorithm), src, dst, *window, ZEROS)
    return Primitive.best(engine, desc, attributes=attributes)


def pooling_backward(
    engine: Engine,
    *,
    algorithm: str,
    diff_dst: MemoryDesc,
    diff_src: MemoryDesc,
    kernel: Sizes,
    strides: Sizes,
    dilations: Sizes,
    pads_begin: Sizes,
    pads_end: Sizes,
    workspace: MemoryDesc | None = None,
) -> Primitive:
    """Max pooling reads the `workspace` that `pooling` wrote."""
    init = lib.ps_dilated_pooling_backward_desc_init
    window = (strides, kernel, dilations, pads_begin, pads_end)
    desc = describe("pooling", init, constant(algorithm), diff_src, diff_dst, *window, ZEROS)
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


def lrn_backward(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    diff_dst: MemoryDesc,
    diff_src: MemoryDesc,
    size: int,
    alpha: float,
    beta: float,
    k: float,
) -> Primitive:
    init = lib.ps_lrn_backward_desc_init
    desc = describe("lrn", init, constant(algorithm), diff_dst, src, size, alpha, beta, k)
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
    workspace: MemoryDesc | None = None,
    epsilon: float,
    training: bool = False,
    relu: bool = False,
) -> Primitive:
    """`mean` and `variance` are outputs in training, and otherwise optional inputs.

    Training with `relu` also writes a `workspace`: u8, in the shape and order of `src`.
    """
    init = lib.ps_batch_normalization_forward_desc_init
    flags = _flags(global_stats=None if training else mean, scale=scale, shift=shift)
    flags += relu * constant("fuse_bn_relu")
    desc = describe("batch_normalization", init, _forward(training), src, epsilon, flags)
    return Primitive.best(engine, desc)


def batch_normalization_backward(
    engine: Engine,
    *,
    src: MemoryDesc,
    mean: MemoryDesc,
    variance: MemoryDesc,
    diff_dst: MemoryDesc,
    diff_src: MemoryDesc,
    scale: MemoryDesc | None = None,
    diff_scale: MemoryDesc | None = None,
    diff_shift: MemoryDesc | None = None,
    workspace: MemoryDesc | None = None,
    epsilon: float,
    global_stats: bool = False,
) -> Primitive:
    """A `workspace` undoes a fused ReLU. With `global_stats` the statistics count as constants.

    If there is a `scale`, `diff_shift` comes only together with `diff_scale`.
    """
    init, kind = lib.ps_batch_normalization_backward_desc_init, _backward(diff_scale, diff_shift)
    flags = _flags(
        global_stats=mean if global_stats else None, scale=scale or diff_scale, shift=diff_shift
    )
    flags += (workspace is not None) * constant("fuse_bn_relu")
    desc = describe("batch_normalization", init, kind, diff_dst, src, epsilon, flags)
    return Primitive.best(engine, desc)


def layer_normalization(
    engine: Engine,
    *,
    src: MemoryDesc,
    dst: MemoryDesc,
    scale: MemoryDesc | None = None,
    shift: MemoryDesc | None = None,
    mean: MemoryDesc | None = None,
    variance: MemoryDesc | None = None,
    epsilon: float,
    rms: bool = False,
) -> Primitive:
    """`mean` and `variance` are outputs, which come together and share a layout.

    With `rms`, the mean is taken as 0.
    """
    init, flags = lib.ps_layer_normalization_forward_desc_init, _flags(scale=scale, shift=shift)
    flags |= lib.ps_rms_norm if rms else 0
    kind = _forward(mean is not None)
    return Primitive.best(
        engine, describe("layer_normalization", init, kind, src, mean, epsilon, flags)
    )


def layer_normalization_backward(
    engine: Engine,
    *,
    src: MemoryDesc,
    mean: MemoryDesc,
    variance: MemoryDesc,
    diff_dst: MemoryDesc,
    diff_src: MemoryDesc,
    scale: MemoryDesc | None = None,
    diff_scale: MemoryDesc | None = None,
    diff_shift: MemoryDesc | None = None,
    epsilon: float,
) -> Primitive:
    """If there is a `scale`, `diff_shift` comes only together with `diff_scale`."""
    init, kind = lib.ps_layer_normalization_backward_desc_init, _backward(diff_scale, diff_shift)
    flags = _flags(scale=scale or diff_scale, shift=diff_shift)
    desc = describe("layer_normalization", init, kind, diff_dst, src, mean, epsilon, flags)
    return Primitive.best(engine, desc)


def prelu(engine: Engine, *, src: MemoryDesc, weights: MemoryDesc, dst: MemoryDesc) -> Primitive:
    """`weights` have the rank of `src`, and broadcast to it."""
    init = lib.ps_prelu_forward_desc_init
    return Primitive.best(engine, describe("prelu", init, INFERENCE, src, weights))


def prelu_backward(
    engine: Engine,
    *,
    src: MemoryDesc,
    weights: MemoryDesc,
    diff_dst: MemoryDesc,
    diff_src: MemoryDesc,
    diff_weights: MemoryDesc,
) -> Primitive:
    init = lib.ps_prelu_backward_desc_init
    return Primitive.best(engine, describe("prelu", init, src, weights, diff_dst, diff_weights))


def resampling(engine: Engine, *, algorithm: str, src: MemoryDesc, dst: MemoryDesc) -> Primitive:
    init = lib.ps_resampling_forward_desc_init
    desc = describe("resampling", init, INFERENCE, constant(algorithm), None, src, dst)
    return Primitive.best(engine, desc)


def resampling_backward(
    engine: Engine, *, algorithm: str, diff_dst: MemoryDesc, diff_src: MemoryDesc
) -> Primitive:
    init = lib.ps_resampling_backward_desc_init
    desc = describe("resampling", init, constant(algorithm), None, diff_src, diff_dst)
    return Primitive.best(engine, desc)
