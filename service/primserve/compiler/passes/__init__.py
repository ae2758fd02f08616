"""Rewrites that make a graph faster and leave its results as they were."""

from collections.abc import Callable
from functools import partial

from primserve.compiler.passes.arrange_quantization import arrange_quantization
from primserve.compiler.passes.fold_affine import fold_affine
from primserve.compiler.passes.fuse_attention import fuse_attention
from primserve.compiler.passes.fuse_block_weights import fuse_block_weights
from primserve.compiler.passes.fuse_int8_gemms import fuse_int8_gemms
from primserve.compiler.passes.fuse_post_ops import fuse_post_ops
from primserve.compiler.passes.fuse_requantization import fuse_requantization
from primserve.compiler.passes.gather_products import gather_products
from primserve.compiler.passes.hoist_slices import hoist_slices
from primserve.compiler.passes.merge_matmuls import merge_matmuls
from primserve.compiler.passes.merge_transposes import merge_transposes
from primserve.compiler.passes.recognise import recognise
from primserve.compiler.passes.shrink_pointwise import shrink_pointwise
from primserve.compiler.passes.simplify import simplify
from primserve.compiler.passes.sink_views import sink_views
from primserve.compiler.passes.skip_padding import skip_padding
from primserve.compiler.passes.tabulate_int8 import tabulate_int8
from primserve.graph.graph import Graph

Pass = Callable[[Graph], None]

PASSES: list[Pass] = [
    arrange_quantization,
    simplify,
    recognise,
    fuse_attention,
    simplify,  # so that layers share their mask
    sink_views,
    fold_affine,
    gather_products,
    hoist_slices,
    merge_matmuls,
    skip_padding,
    fuse_block_weights,
    fuse_int8_gemms,
    shrink_pointwise,
    merge_transposes,
    tabulate_int8,
    fuse_post_ops,
    fuse_requantization,
]


def optimise(graph: Graph, zero_padded_outputs: bool) -> None:
    chosen: dict[Pass, Pass] = {
        skip_padding: partial(skip_padding, zero_outputs=zero_padded_outputs)
    }
    for each in PASSES:
        chosen.get(each, each)(graph)
