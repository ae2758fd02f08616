"""An ONNX graph or function, with its nodes in an order in which they can be converted."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from primserve.errors import ModelError
from primserve.formats.onnx.file import OnnxFile
from primserve.formats.onnx.schema import messages
from primserve.formats.onnx.sparse import sparse_initializers
from primserve.formats.ordering import Wiring, contributing, dependency_order
from primserve.graph.graph import blame
from primserve.graph.tensor import Tensor

STANDARD_DOMAINS = ("", "ai.onnx")


def operator_of(node: messages.NodeProto) -> str:
    return str(node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}")


def all_nodes(nodes: Iterable[messages.NodeProto]) -> Iterator[messages.NodeProto]:
    """These, and the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == messages.AttributeProto.GRAPH:
                yield from all_nodes(attribute.g.node)


class Step(NamedTuple):
    proto: messages.NodeProto
    # Its inputs include the names that its subgraphs take from around them.
    wiring: Wiring
    bodies: dict[str, "Body"]


@dataclass
class Body:
    inputs: list[str]
    constants: dict[str, Tensor]
    # Only those that an output needs.
    steps: list[Step]
    outputs: list[str]
    # The names that it takes from the graphs around it.
    outer_names: list[str]


def _step(node: messages.NodeProto, file: OnnxFile) -> Step:
    label = f"{node.op_type} {node.name or ', '.join(map(str, node.output))!r}"
    with blame(label):
        if not node.output:
            raise ModelError("the node has no outputs")
        graphs = (each for each in node.attribute if each.type == messages.AttributeProto.GRAPH)
        bodies = {each.name: subgraph(each.g, file) for each in graphs}
    inputs = [*filter(None, node.input), *(n for b in bodies.values() for n in b.outer_names)]
    return Step(node, Wiring(label, inputs, [*filter(None, node.output)]), bodies)


def body(
    inputs: Sequence[str],
    constants: Mapping[str, Tensor],
    nodes: Iterable[messages.NodeProto],
    outputs: Sequence[str],
    file: OnnxFile,
    is_nested: bool = False,
) -> Body:
    steps = [_step(node, file) for node in nodes]
    given: Collection[str] = {*inputs, *constants}
    outer: dict[str, None] = {}
    if is_nested:
        own = {*given, *(name for each in steps for name in each.wiring.outputs)}
        read = (*(name for each in steps for name in each.wiring.inputs), *outputs)
        outer = {name: None for name in read if name not in own}
    order = dependency_order([each.wiring for each in steps], {*given, *outer}, outputs)
    steps = [steps[index] for index in order]
    needed = contributing([each.wiring for each in steps], outputs)
    steps = [each for each in steps if not needed.isdisjoint(each.wiring.outputs)]
    return Body([*inputs], dict(constants), steps, [*outputs], [n for n in outer if n in needed])


def subgraph(graph: messages.GraphProto, file: OnnxFile) -> Body:
    constants = sparse_initializers(graph, file)
    for proto in graph.initializer:
        with blame(f"initializer {proto.name!r}"):
            constants[proto.name] = file.tensor(proto)
    inputs = [each.name for each in graph.input if each.name not in constants]
    return body(inputs, constants, graph.node, [each.name for each in graph.output], file, True)
