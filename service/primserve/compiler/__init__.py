"""From a graph to a program: passes, lowering and memory planning."""

from primserve.compiler.batching import batching_obstacle
from primserve.compiler.passes import optimise
from primserve.compiler.passes.narrow_weights import narrow_weights
from primserve.compiler.program import Program
from primserve.graph.graph import Graph
from primserve.native import Engine

__all__ = ["Program", "batching_obstacle", "compile_graph"]


def compile_graph(graph: Graph, engine: Engine, skip_padding: bool, bf16: bool) -> Program:
    """Does all the work that does not depend on the input shapes. Modifies the graph in place."""
    graph.constraints = graph.all_constraints()  # since passes remove ops
    optimise(graph, skip_padding)
    if bf16:
        narrow_weights(graph)
    return Program(graph, engine)
