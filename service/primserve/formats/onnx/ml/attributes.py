"""Reads the inputs and the long attributes that the domain's operators have in common."""

from collections.abc import Callable
from typing import Any

import numpy as np

from primserve.errors import ModelError
from primserve.formats.onnx.node import Node, converts
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.layout import reshape
from primserve.graph.tensor import Tensor, apply
from primserve.native import Array

_TYPES: dict[str, Any] = {"INTS": np.int64, "FLOATS": np.float32, "STRINGS": object}


def converts_ml(operator: str) -> Callable[[Any], Any]:
    return converts(f"ai.onnx.ml.{operator}")


def listed(node: Node, name: str, kind: str = "FLOATS") -> Array:
    """An attribute that is a list, which is empty if it is absent."""
    return np.array(node.attribute(name, (), kind), _TYPES[kind])


def tensor_attribute(node: Node, name: str) -> Array | None:
    proto = node.attribute(name, None, "TENSOR")
    return None if proto is None else node.file.tensor(proto).value.ravel()


def check_lengths(**lists: Array) -> None:
    (first, expected), *others = lists.items()
    for name, values in others:
        if len(values) != len(expected):
            raise ModelError(f"{first} has {len(expected)} values, but {name} has {len(values)}")


def matrix(name: str, values: Array, rows: int) -> Array:
    if rows < 1 or not values.size or values.size % rows:
        raise ModelError(f"expected {name} in {rows} rows, got {values.size} values")
    return values.reshape(rows, -1)


def as_floats(node: Node, x: Tensor) -> Tensor:
    """Doubles stay, and integers become f32."""
    node.check.that(x.dtype != "string", f"expected numbers, got {x}")
    return x if x.dtype == "f64" else apply(TypeCast("f32"), x)


def as_f32(x: Tensor) -> Tensor:
    return apply(TypeCast("f32"), x)


def feature_rows(node: Node) -> Tensor:
    """The first input, with a row for each sample. A vector is one sample."""
    x = as_floats(node, node.ranked(0, 1, 2))
    return reshape(x, (1, *x.shape)) if x.rank == 1 else x
