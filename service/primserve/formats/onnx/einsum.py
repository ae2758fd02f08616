"""The converter for Einsum, which contracts two operands at a time with a batched matmul."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from primserve.errors import ModelError
from primserve.formats.onnx.casts import wrapping
from primserve.formats.onnx.maths import multiply
from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Shape
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import Broadcast, reshape, transpose
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.reduction import ReduceSum
from primserve.graph.tensor import Tensor, apply

# Labels for the axes of an ellipsis, which are aligned at the right as in broadcasting.
_UNNAMED = "ΑΒΓΔΕΖΗΘΙΚΛΜ"


class _Term(NamedTuple):
    tensor: Tensor
    labels: str

    def sizes(self, labels: Sequence[str]) -> Shape:
        return tuple(self.tensor.shape[self.labels.index(each)] for each in labels)

    def ordered(self, labels: Sequence[str]) -> Tensor:
        return transpose(self.tensor, map(self.labels.index, labels))

    def summed(self, kept: Collection[str]) -> "_Term":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        return _Term(
            apply(ReduceSum(axes), self.tensor),
            "".join(each for each in self.labels if each in kept),
        )


def _term(text: str, tensor: Tensor) -> _Term:
    """Labels the axes of an operand, and takes the diagonal where a label repeats."""
    unnamed = tensor.rank - len(text.replace("...", ""))
    labels = text.replace("...", _UNNAMED[len(_UNNAMED) - max(unnamed, 0) :])
    if len(labels) != tensor.rank:
        raise ModelError(f"the term {text!r} does not suit {tensor}")
    while label := next((each for each in labels if labels.count(each) > 1), ""):
        pair = [axis for axis, each in enumerate(labels) if each == label][:2]
        rest = [axis for axis in range(len(labels)) if axis not in pair]
        square = transpose(tensor, rest + pair)
        side = square.shape[-1]
        tensor = apply(
            Slice(-1, step=1 + dims.static([side])[0]),
            reshape(square, (*square.shape[:-2], side * side)),
        )
        labels = "".join(labels[axis] for axis in rest) + label
    return _Term(tensor, labels)


def _contract(check: Checks, a: _Term, b: _Term, kept: Collection[str]) -> _Term:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    batch = [each for each in a.labels if each in b.labels and each in kept]
    inner = [each for each in a.labels if each not in kept]
    rows = [each for each in a.labels if each not in b.labels]
    cols = [each for each in b.labels if each not in a.labels]
    inner_sizes = check.broadcast(a.sizes(inner), b.sizes(inner))
    height, width = dims.product(a.sizes(rows)), dims.product(b.sizes(cols))
    left = apply(Broadcast(a.sizes(batch + rows) + inner_sizes), a.ordered(batch + rows + inner))
    right = apply(
        Broadcast(b.sizes(batch) + inner_sizes + b.sizes(cols)), b.ordered(batch + inner + cols)
    )
    left = reshape(left, (*a.sizes(batch), height, dims.product(inner_sizes)))
    right = reshape(right, (*b.sizes(batch), dims.product(inner_sizes), width))
    y = apply(MatMul(), left, right) if inner else multiply(left, right)
    return _Term(
        reshape(y, y.shape[:-2] + a.sizes(rows) + b.sizes(cols)), "".join(batch + rows + cols)
    )


def _evaluate(check: Checks, equation: str, *inputs: Tensor) -> Tensor:
    given, arrow, wanted = equation.partition("->")
    texts = given.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", each) for each in (*texts, wanted))
    check.that(is_valid and len(texts) == len(inputs), f"{equation!r} does not suit the inputs")
    terms = [*map(_term, texts, inputs)]
    used = "".join(term.labels for term in terms)
    if not arrow:
        wanted = "..." + "".join(
            sorted(each for each in given if each.isalpha() and given.count(each) == 1)
        )
    wanted = wanted.replace("...", "".join(each for each in _UNNAMED if each in used))
    check.that(len({*wanted} & {*used}) == len(wanted), f"the result of {equation!r} is not valid")
    result, *rest = terms
    while rest:
        term = rest.pop(0)
        result = _contract(check, result, term, wanted + "".join(each.labels for each in rest))
    return result.summed(wanted).ordered(wanted)


@converts("Einsum")
def _einsum(node: Node) -> Tensor:
    equation = node.attribute("equation", "").replace(" ", "")
    return wrapping(partial(_evaluate, node.check, equation), *node.inputs)
