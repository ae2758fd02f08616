"""Converters for the operators that put the values of windows back into an image."""

from primserve.formats.onnx.casts import wrapping
from primserve.formats.onnx.maths import within
from primserve.formats.onnx.node import Node, converts
from primserve.formats.onnx.patches import tap_cells
from primserve.formats.onnx.windows import window_of
from primserve.graph import dims
from primserve.graph.op import TensorType
from primserve.graph.ops.indexing import Scatter, Slice
from primserve.graph.ops.layout import Broadcast, reshape, transpose
from primserve.graph.ops.window import Window
from primserve.graph.tensor import Tensor, apply, constant


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Tensor:
    x, kernel = node.ranked(0, 3), node.attribute("kernel_shape", ())
    node.check.same_shape(node[1], x)
    window = Window(**window_of(node)).explicit(node.check, x, kernel)
    axes = zip(x.shape[2:], window.strides, kernel, window.pads_begin, window.pads_end, strict=True)
    sizes = [(size - 1) * step + span - begin - end for size, step, span, begin, end in axes]
    shape = [*map(node.size, node.ints(2) or (*x.shape[:2], *sizes))]
    node.check.equal("the length of output_shape", len(shape), x.rank)
    zeros = apply(Broadcast((dims.product(shape),)), constant(0, x.dtype))
    cells = within(reshape(node[1], [x.size]), zeros.size)
    return reshape(apply(Scatter(), zeros, cells, reshape(x, [x.size])), shape)


@converts("Col2Im")
def _columns_to_image(node: Node) -> Tensor:
    x = node.ranked(0, 3, 3)
    image, kernel = (
        tuple(map(node.size, node.required_ints(index, name)))
        for index, name in ((1, "image_shape"), (2, "block_shape"))
    )
    node.check.that(image, "image_shape is empty")
    taps, size = dims.product(kernel), dims.product(image)
    like = TensorType(x.dtype, (1, 1, *image))
    window = Window(**window_of(node)).explicit(node.check, like, kernel)
    blocks = window.output_sizes(node.check, like, kernel)
    node.check.equal(f"the number of blocks in {x}", x.shape[2], dims.product(blocks))
    cells, planes = tap_cells(window, kernel, blocks, image), (x.shape[0], x.shape[1] // taps)
    # With the planes last, each addition is of a whole row.
    rows = transpose(reshape(x, (*planes, cells.size)), [2, 0, 1])

    def summed(rows: Tensor) -> Tensor:
        zeros = apply(Broadcast((size + 1, *planes)), constant(0, rows.dtype))
        return apply(Scatter("add"), zeros, reshape(cells, [cells.size]), rows)

    y = apply(Slice(0, 0, size), wrapping(summed, rows))
    return reshape(transpose(y, [1, 2, 0]), (*planes, *image))
