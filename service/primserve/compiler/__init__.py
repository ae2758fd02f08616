"""From a graph to a program: passes, lowering and memory planning."""

from functools import partial
from typing import NamedTuple

from primserve.compiler.batching import batching_obstacle
from primserve.compiler.constants import store_constants
from primserve.compiler.passes import optimise
from primserve.compiler.passes.narrow_weights import narrow_weights
from primserve.compiler.program import Program
from primserve.compiler.stages import Schedule, schedule
from primserve.graph.graph import Graph
from primserve.native import Engine

__all__ = ["Compiled", "Program", "batching_obstacle", "compile_graph"]


class Compiled(NamedTuple):
    schedule: Schedule
    weight_bytes: int


def compile_graph(graph: Graph, engine: Engine, skip_padding: bool, bf16: bool) -> Compiled:
    """Does all the work that does not depend on the input shapes. Modifies the graph in place."""

    def compile_body(body: Graph, outer_sizes: set[str]) -> Schedule:
        body.constraints = body.all_constraints()  # since passes remove ops
        optimise(body, skip_padding and body is graph)
        if bf16:
            narrow_weights(body)
        body.constraints = body.all_constraints()
        return schedule(body, partial(Program, engine=engine), compile_body, outer_sizes)

    compiled = compile_body(graph, set())
    programs = compiled.programs()
    block, starts, size = store_constants([each.constant_buffers for each in programs], engine)
    for program in programs:
        program.bind(block, starts)
    return Compiled(compiled, size)
