"""Rewrites that make a graph faster and leave its results as they were."""

from collections.abc import Callable

from primserve.compiler.passes.fold_affine import fold_affine
from primserve.compiler.passes.fuse_post_ops import fuse_post_ops
from primserve.compiler.passes.recognise import recognise
from primserve.compiler.passes.simplify import simplify
from primserve.graph.graph import Graph

PASSES: list[Callable[[Graph], None]] = [simplify, recognise, fold_affine, fuse_post_ops]


def optimise(graph: Graph) -> None:
    for run_pass in PASSES:
        run_pass(graph)
