"""Converters for convolutions, pooling, matrix products and normalisations."""

from dataclasses import replace
from typing import Any

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.ops.binary import Add, Divide, Equal, Multiply, Select
from primserve.graph.ops.deconvolution import ConvTranspose
from primserve.graph.ops.eltwise import Pow, Sqrt
from primserve.graph.ops.layout import along_channels, reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.normalization import (
    LRN,
    BatchNormInference,
    LayerNorm,
    LogSoftmax,
    SoftMax,
)
from primserve.graph.ops.reduction import ReduceL1, ReduceL2, ReduceMax, ReduceMean
from primserve.graph.ops.window import AvgPool, Convolution, MaxPool, Pool
from primserve.graph.tensor import Tensor, apply, apply_all, constant


def _window(node: Node) -> dict[str, Any]:
    pads, auto_pad = node.attribute("pads", ()), node.attribute("auto_pad", "NOTSET")
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"unknown auto_pad {auto_pad!r}")
    return {
        "strides": node.attribute("strides", ()),
        "dilations": node.attribute("dilations", ()),
        "pads_begin": pads[: len(pads) // 2],
        "pads_end": pads[len(pads) // 2 :],
        "auto_pad": "None" if auto_pad in ("NOTSET", "") else auto_pad,
        "data_format": "NCX",
    }


@converts("Conv")
def _convolution(node: Node) -> Tensor:
    op = Convolution(groups=node.attribute("group", 1), weights_format="OIX", **_window(node))
    return apply(op, *node.inputs)


@converts("ConvTranspose")
def _transposed_convolution(node: Node) -> Tensor:
    window = _window(node)
    if node.attribute("output_shape", ()) or window["auto_pad"].startswith("SAME"):
        raise UnsupportedError("output_shape and automatic padding are not supported")
    groups, extra = node.attribute("group", 1), node.attribute("output_padding", ())
    return apply(
        ConvTranspose(groups=groups, weights_format="IOX", output_padding=extra, **window),
        *node.inputs,
    )


def _pool(node: Node, op: Pool) -> Tensor:
    x = node[0]
    if not node.attribute("ceil_mode", 0) or op.auto_pad != "None":
        return apply(op, x)
    # Rounds up by padding, but unlike our own `ceil` starts no window beyond the input.
    op = op.written_out(Checks(), x, op.kernel)
    axes = zip(op.pads_end, op.strides, op.spans(op.kernel), strict=True)
    rounded = replace(
        op, pads_end=tuple(dims.minimum(end + step, span) - 1 for end, step, span in axes)
    )
    if isinstance(op, AvgPool) and not op.exclude_pad:
        # Cells that rounding adds never count, though those of the padding do.
        if not any((*op.pads_begin, *op.pads_end)) and max(op.dilations) == 1:
            return apply(replace(rounded, exclude_pad=True), x)  # type: ignore[call-arg]
        if apply(rounded, x).shape != apply(op, x).shape:
            raise UnsupportedError("ceil_mode with count_include_pad is not supported here")
    return apply(rounded, x)


@converts("MaxPool")
def _max_pool(node: Node) -> Tensor:
    return _pool(node, MaxPool(kernel=node.attribute("kernel_shape", ()), **_window(node)))


@converts("AveragePool")
def _average_pool(node: Node) -> Tensor:
    kernel, exclude = node.attribute("kernel_shape", ()), not node.attribute("count_include_pad", 0)
    return _pool(node, AvgPool(kernel=kernel, exclude_pad=exclude, **_window(node)))


@converts("GlobalAveragePool")
def _global_average_pool(node: Node) -> Tensor:
    return apply(ReduceMean(tuple(range(2, node[0].rank)), keep_dims=True), node[0])


@converts("GlobalMaxPool")
def _global_max_pool(node: Node) -> Tensor:
    return apply(ReduceMax(tuple(range(2, node[0].rank)), keep_dims=True), node[0])


@converts("MatMul")
def _matmul(node: Node) -> Tensor:
    return apply(MatMul(), node[0], node[1])


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else apply(Multiply(), x, constant(factor, "f32"))


@converts("Gemm")
def _gemm(node: Node) -> Tensor:
    op = MatMul(bool(node.attribute("transA", 0)), bool(node.attribute("transB", 0)))
    y = _times(apply(op, node[0], node[1]), node.attribute("alpha", 1.0))
    addend, beta = node.optional(2), node.attribute("beta", 1.0)
    return apply(Add(), y, _times(addend, beta)) if addend and beta else y


def _softmax(node: Node, op: type[SoftMax | LogSoftmax]) -> Tensor:
    x = node[0]
    if node.opset >= 13:
        return apply(op(node.attribute("axis", -1)), x)
    # Older opsets work on all axes from this one on, taken together.
    axis = Checks().axis(node.attribute("axis", 1), x.rank)
    rows = reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    return reshape(apply(op(axis), rows), x.shape)


converts("Softmax")(lambda node: _softmax(node, SoftMax))
converts("LogSoftmax")(lambda node: _softmax(node, LogSoftmax))


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Tensor:
    if node.attribute("training_mode", 0) or not node.attribute("spatial", 1):
        raise UnsupportedError("only inference with statistics per channel is supported")
    return apply(BatchNormInference(node.attribute("epsilon", 1e-5), "NCX"), *node.inputs)


def _standardise(node: Node, axis: int) -> LayerNorm:
    return LayerNorm(
        axis, use_affine=False, keep_stats=False, epsilon=node.attribute("epsilon", 1e-5)
    )


@converts("LayerNormalization")
def _layer_norm(node: Node) -> list[Tensor]:
    x, op = node[0], _standardise(node, node.attribute("axis", -1))
    y, *statistics = apply_all(replace(op, keep_stats=node.output_count > 1), x)
    y = apply(Multiply(), y, node[1])
    y = apply(Add(), y, node[2]) if node.optional(2) else y
    if not statistics:
        return [y]
    mean, variance = (reshape(s, s.shape + (1,) * (x.rank - s.rank)) for s in statistics)
    return [y, mean, apply(Pow(-0.5), apply(Add(), variance, constant(op.epsilon, "f32")))]


@converts("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> Tensor:
    x = node[0]
    groups = node.attribute("num_groups", None) or x.shape[1]
    y = apply(
        _standardise(node, 2), reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    )
    # Before opset 21, the parameters are per group.
    y = y if node[1].shape == (groups,) != x.shape[1:2] else reshape(y, x.shape)
    scale, shift = (along_channels(Checks(), node[index], y, "NCX") for index in (1, 2))
    return reshape(apply(Add(), apply(Multiply(), y, scale), shift), x.shape)


@converts("RMSNormalization")
def _rms_norm(node: Node) -> Tensor:
    x = node[0]
    axes = tuple(range(Checks().axis(node.attribute("axis", -1), x.rank), x.rank))
    power = apply(ReduceMean(axes, keep_dims=True), apply(Pow(2.0), x))
    root = apply(Sqrt(), apply(Add(), power, constant(node.attribute("epsilon", 1e-5), "f32")))
    return apply(Multiply(), apply(Divide(), x, root), node[1])


@converts("LpNormalization")
def _lp_norm(node: Node) -> Tensor:
    reduce = {1: ReduceL1, 2: ReduceL2}[node.attribute("p", 2)]
    norm, zero = (
        apply(reduce((node.attribute("axis", -1),), keep_dims=True), node[0]),
        constant(0, "f32"),
    )
    return apply(Select(), apply(Equal(), norm, zero), zero, apply(Divide(), node[0], norm))


@converts("LRN")
def _lrn(node: Node) -> Tensor:
    alpha, beta = node.attribute("alpha", 1e-4), node.attribute("beta", 0.75)
    return apply(
        LRN(node.attribute("size", 0), alpha, beta, node.attribute("bias", 1.0), "NCX"), node[0]
    )


@converts("Dropout")
def _dropout(node: Node) -> Tensor:
    if (training := node.optional(2)) and training.scalar != 0:
        raise UnsupportedError("training mode is not supported")
    return node[0]
