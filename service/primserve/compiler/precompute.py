"""Runs the part of a graph that depends on no input once, while the model loads.

NumPy folds the simple ops as they are built. This covers the others, such as the projections of a
table of positions, with the primitives that would have run for each request.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress

from primserve.errors import InputError
from primserve.graph import dims
from primserve.graph.graph import Graph, sizes_in
from primserve.graph.ops.host import is_on_host
from primserve.graph.ops.layout import Broadcast
from primserve.graph.ops.stored_weights import StoredWeights
from primserve.graph.tensor import Tensor, constant
from primserve.native import Array

# Other types are how weights are stored. They must stay small, and their passes must find them.
_COMPUTED_TYPES = {"f32", "f64", "s64", "boolean"}

# A result may have this many more values than its inputs: a megabyte, such as a mask for windows.
_MOST_GROWTH = 2**18


def _can_precompute(tensor: Tensor, sizes: Mapping[Tensor, int]) -> bool:
    return (
        bool(tensor.inputs)
        and all(each in sizes for each in tensor.inputs)
        and not isinstance(tensor.op, StoredWeights)
        and not (
            is_on_host(tensor) or tensor.op.written_inputs or sizes_in((tensor.op, tensor.shape))
        )
        and dims.estimate(tensor.size) <= _MOST_GROWTH + sum(map(sizes.__getitem__, tensor.inputs))
    )


def _frontier(graph: Graph) -> list[Tensor]:
    """The last tensors that depend on no input."""
    # For each such tensor, the size of the largest constant that it is made from.
    sizes: dict[Tensor, int] = {}
    needed = dict.fromkeys(graph.roots)
    for tensor in graph.tensors():
        if tensor.dtype in _COMPUTED_TYPES and tensor.is_constant:
            sizes[tensor] = dims.estimate(tensor.size)
        elif tensor.dtype in _COMPUTED_TYPES and _can_precompute(tensor, sizes):
            sizes[tensor] = max(map(sizes.__getitem__, tensor.inputs))
        else:
            needed |= dict.fromkeys(tensor.inputs)
    # A broadcast costs nothing in a run.
    sources = (t.inputs[0] if isinstance(t.op, Broadcast) else t for t in needed if t in sizes)
    return [*dict.fromkeys(each for each in sources if not each.is_constant)]


def precompute(graph: Graph, run: Callable[[Graph], Mapping[str, Array]]) -> None:
    """`run` computes the outputs of a graph without inputs. Such a graph is left as it is."""
    for body in graph.with_bodies():
        if not body.inputs or not (tensors := _frontier(body)):
            continue
        body.constraints = body.all_constraints()
        # A failure belongs to the runs that get as far as its op.
        with suppress(InputError):
            values = run(Graph([], {str(index): each for index, each in enumerate(tensors)}))
            known = dict(zip(tensors, map(constant, values.values()), strict=True))
            body.rewrite(lambda tensor, uses, known=known: known.get(tensor))  # type: ignore[misc]
