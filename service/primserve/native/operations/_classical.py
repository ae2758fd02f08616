"""Classical machine learning."""

from primserve.native.engine import Engine
from primserve.native.library import constant, lib
from primserve.native.memory import MemoryDesc
from primserve.native.operations._describe import describe
from primserve.native.primitive import Primitive

__all__ = ["pairwise_coupling", "search_sorted", "tree_ensemble"]


def tree_ensemble(
    engine: Engine,
    *,
    algorithm: str,
    src: MemoryDesc,
    src_1: MemoryDesc,
    src_2: MemoryDesc,
    dst: MemoryDesc,
    trees: int,
) -> Primitive:
    """`src_1` holds the nodes, and `src_2` the values of the leaves."""
    init, tensors = lib.ps_tree_ensemble_desc_init, (src, src_1, src_2, dst)
    return Primitive.best(
        engine, describe("tree_ensemble", init, constant(algorithm), *tensors, trees)
    )


def search_sorted(
    engine: Engine, *, algorithm: str, src: MemoryDesc, src_1: MemoryDesc, dst: MemoryDesc
) -> Primitive:
    """`src_1` is the table."""
    init = lib.ps_search_sorted_desc_init
    return Primitive.best(
        engine, describe("search_sorted", init, constant(algorithm), src, src_1, dst)
    )


def pairwise_coupling(engine: Engine, *, src: MemoryDesc, dst: MemoryDesc) -> Primitive:
    init = lib.ps_pairwise_coupling_desc_init
    return Primitive.best(engine, describe("pairwise_coupling", init, src, dst))
