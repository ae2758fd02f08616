"""Converters for convolutions and pooling."""

import operator
from dataclasses import replace
from typing import Any

from primserve.errors import UnsupportedError
from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Shape
from primserve.graph.ops.convolution import Convolution, ConvTranspose
from primserve.graph.ops.indexing import Pad
from primserve.graph.ops.pooling import AvgPool, MaxPool, Pool
from primserve.graph.ops.quantization import DEQUANTIZER, INT8_TYPES, quantizer
from primserve.graph.ops.reduction import ReduceMax, ReduceMean
from primserve.graph.tensor import Tensor, apply, constant


def _window(node: Node) -> dict[str, Any]:
    pads = node.attribute("pads", ())
    auto_pad = node.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    return {
        "strides": node.attribute("strides", ()),
        "dilations": node.attribute("dilations", ()),
        "pads_begin": pads[: len(pads) // 2],
        "pads_end": pads[len(pads) // 2 :],
        "auto_pad": "None" if auto_pad in ("NOTSET", "") else auto_pad,
        "data_format": "NCX",
    }


def _kernel(node: Node) -> Shape:
    kernel = node.ranked(1, 3, 5).shape[2:]
    stated = node.attribute("kernel_shape", ()) or kernel
    node.check.that(
        dims.static(kernel) == stated, f"kernel_shape {list(stated)} is not that of {node[1]}"
    )
    return kernel


@converts("Conv")
def _convolution(node: Node) -> Tensor:
    _kernel(node)
    op = Convolution(groups=node.attribute("group", 1), weights_format="OIX", **_window(node))
    return apply(op, *node.inputs)


@converts("ConvTranspose")
def _transposed_convolution(node: Node) -> Tensor:
    x, kernel, window = node.ranked(0, 3, 5), _kernel(node), _window(node)
    extras = node.attribute("output_padding", ()) or (0,) * len(kernel)
    op = ConvTranspose(
        groups=node.attribute("group", 1), weights_format="IOX", output_padding=extras, **window
    )
    wanted = node.attribute("output_shape", ())[-len(kernel) :]
    if wanted or op.auto_pad.startswith("SAME"):
        op = replace(op, auto_pad="VALID").explicit(Checks(), x, kernel)
        sizes = wanted or tuple(map(operator.mul, x.shape[2:], op.strides))
        node.check.equal("the length of output_shape", len(sizes), len(kernel))
        excess = [*map(operator.sub, apply(op, *node.inputs).shape[2:], sizes)]
        # Only output_shape adds to a result that is too short. Under SAME, a kernel shorter than
        # the stride leaves it short, as in ONNX Runtime and OpenVINO.
        if wanted:
            pairs = zip(extras, excess, strict=True)
            extras = tuple(extra + dims.maximum(-over, 0) for extra, over in pairs)
        op = replace(op, output_padding=extras).padded_by(
            [dims.maximum(over, 0) for over in excess], window["auto_pad"]
        )
    return apply(op, *node.inputs)


def _pool(node: Node, op: Pool) -> Tensor:
    one = constant(1, "f32")
    x = node.ranked(0, 3, 5)
    x = apply(DEQUANTIZER, x, one) if x.dtype in INT8_TYPES else x
    if node.flag("ceil_mode") and op.auto_pad in ("None", "VALID"):
        # Round up by adding padding. Unlike our own `ceil`, ONNX starts no window beyond the input.
        op = op.explicit(Checks(), x, op.kernel)
        axes = zip(op.pads_end, op.strides, op.spans(op.kernel), strict=True)
        ends = tuple(dims.minimum(end + step, span) - 1 for end, step, span in axes)
        if isinstance(op, AvgPool) and not op.exclude_pad:
            if max(op.dilations) > 1:
                raise UnsupportedError(
                    "libraries disagree on ceil_mode with count_include_pad here"
                )
            # The average counts the given padding, but not the cells that rounding up adds.
            given = tuple(map(dims.minimum, op.pads_end, ends))
            for axis, pads in enumerate(zip(op.pads_begin, given, strict=True), start=2):
                x = apply(Pad(axis, *pads), x, constant(0, "f32"))
            op, ends = (
                replace(op, pads_begin=(), exclude_pad=True),
                tuple(map(operator.sub, ends, given)),
            )
        op = replace(op, pads_end=ends)
    y = apply(op, x)
    return y if node[0].dtype == "f32" else apply(quantizer(node[0].dtype), y, one)


@converts("MaxPool")
def _max_pool(node: Node) -> Tensor:
    node.ignore("storage_order")  # it applies to the indices, which we refuse
    return _pool(node, MaxPool(kernel=node.attribute("kernel_shape", ()), **_window(node)))


@converts("AveragePool")
def _average_pool(node: Node) -> Tensor:
    kernel, exclude = node.attribute("kernel_shape", ()), not node.flag("count_include_pad")
    return _pool(node, AvgPool(kernel=kernel, exclude_pad=exclude, **_window(node)))


@converts("GlobalAveragePool")
def _global_average_pool(node: Node) -> Tensor:
    return apply(ReduceMean(tuple(range(2, node[0].rank)), keep_dims=True), node[0])


@converts("GlobalMaxPool")
def _global_max_pool(node: Node) -> Tensor:
    return apply(ReduceMax(tuple(range(2, node[0].rank)), keep_dims=True), node[0])
