"""Converters for convolutions, and the attributes that they share with pooling."""

import operator
from dataclasses import replace
from typing import Any

from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Shape
from primserve.graph.ops.convolution import Convolution, ConvTranspose
from primserve.graph.tensor import Tensor, apply


def window_of(node: Node) -> dict[str, Any]:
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


def kernel_of(node: Node) -> Shape:
    kernel = node.ranked(1, 3, 5).shape[2:]
    stated = node.attribute("kernel_shape", ()) or kernel
    node.check.that(
        dims.static(kernel) == stated, f"kernel_shape {list(stated)} is not that of {node[1]}"
    )
    return kernel


@converts("Conv")
def _convolution(node: Node) -> Tensor:
    kernel_of(node)
    op = Convolution(groups=node.attribute("group", 1), weights_format="OIX", **window_of(node))
    return apply(op, *node.inputs)


@converts("ConvTranspose")
def _transposed_convolution(node: Node) -> Tensor:
    x, kernel, window = node.ranked(0, 3, 5), kernel_of(node), window_of(node)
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
