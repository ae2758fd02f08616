"""What the converters of this domain share."""

from collections.abc import Callable
from typing import TypeVar

from primserve.errors import UnsupportedError
from primserve.formats.onnx.node import CONVERTERS, Converter, Node, converts
from primserve.graph.tensor import Tensor

_Converter = TypeVar("_Converter", bound=Converter)


def microsoft(*operators: str) -> Callable[[_Converter], _Converter]:
    return converts(*(f"com.microsoft.{each}" for each in operators))


def refuse_inputs(node: Node, **indices: int) -> None:
    """Refuses a node that has any of these optional inputs, by the input's name."""
    for name, index in indices.items():
        if node.optional(index):
            raise UnsupportedError(f"input {name!r} is not supported")


def as_standard(operator: str, node: Node, *inputs: Tensor | None) -> Tensor:
    """The first result of a standard operator with this node's attributes, on other inputs."""
    result = CONVERTERS[operator](node.with_inputs(inputs))
    return result if isinstance(result, Tensor) else result[0]
