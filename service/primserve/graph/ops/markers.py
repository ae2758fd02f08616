"""Ops that describe a graph, and compute nothing."""

from primserve.errors import UnsupportedError
from primserve.graph.op import Op, register


class WildcardError(UnsupportedError):
    """An output depends on a `Wildcard`."""


@register
class End(Op):
    """Has no result. It makes its input an output of the model"""


@register
class Wildcard(Op):
    """Stands for an op that no one here knows. A model that needs its result cannot be loaded"""

    arity = (0, 4096)
